package worker

import (
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/dhcp4"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/internal/wire/relay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// lingerFor is how long an interface that is ending waits for its last datagrams to be sent.
const lingerFor = 2 * time.Second

// UD describes an interface's datagram QP.
type UD struct {
	QP      verbs.ReservedUD
	Address arp.Address
	// Keys are those that the QP has, if any.
	Keys ud.Keys
	// Broadcast is the group that takes all multicast on RoCE. On InfiniBand, that of each IP group follows from it.
	Broadcast verbs.GID
	// Path gives the way to a port or a group on RoCE. On InfiniBand it is nil, and the control loop is asked.
	Path func(verbs.GID) verbs.Path
	// Changed and Failed are called on the control loop, as for [ud.Bind].
	Changed func(ud.State)
	Failed  func(error)
}

// datagrams is what the first worker has of an interface beyond the others.
type datagrams struct {
	link    *Link
	config  UD
	address arp.Address
	buffers datagramBuffers
	qp      *ud.QP
	binding *ud.Binding
	routes  *ud.Routes
	relay   *relay.Relay // on RoCE, if the interface has a list of peers

	senders  map[sender]*peer
	dhcp     dhcp4.Translator
	received tx.Volume

	narrowest verbs.MTU // of the paths to all peers
	large     sample    // of multicast

	// While it is ending: when its last datagrams are given up, and what follows its QP's end.
	lingerUntil time.Time
	done        func()
	qpClosing   bool
	closed      bool
}

// sender is all that a datagram without a GRH tells of where it came from.
type sender struct {
	lid verbs.LID
	qpn verbs.QPN
}

func newDatagrams(l *Link, c UD, buffers datagramBuffers) *datagrams {
	w := l.worker
	d := &datagrams{link: l, config: c, address: c.Address, buffers: buffers, senders: map[sender]*peer{}, narrowest: verbs.MTU4096}
	d.qp = ud.NewQP(ud.Config{
		QP: c.QP, Buffers: buffers.Buffer().Slice(0, buffers.depth*ud.BufferSize), Depth: buffers.depth, SendDepth: ud.SendDepth, Handles: w.handles, Account: l.account,
		Receive: func(now time.Time, from verbs.Source, wire []byte) {
			if d.relay == nil || !d.relay.Repeats(now, from, wire) {
				d.receive(now, from, wire)
			}
		},
	})
	d.binding = ud.Bind(d.qp, c.Keys, c.Broadcast, w.Now,
		func(s ud.State) { w.tell(func(time.Time) { c.Changed(s) }) },
		func(err error) { w.tell(func(time.Time) { c.Failed(err) }) })
	d.routes = ud.NewRoutes(d.qp, func(gid verbs.GID) { l.report(Event{Kind: Route, From: verbs.Source{GID: gid}}, nil) })
	return d
}

// locate follows a peer from the LID of one snapshot to that of the next.
func (d *datagrams) locate(p *peer, was, now *Peer) {
	if old := (sender{was.LID, was.Address.QPN}); d.senders[old] == p {
		delete(d.senders, old)
	}
	if now.LID != 0 {
		d.senders[sender{now.LID, now.Address.QPN}] = p
	}
}

func (d *datagrams) set(s Settings) {
	d.routes.QKey, d.routes.QoS = s.QKey, s.QoS
	if qp, ok := d.config.QP.(verbs.GatedUD); ok {
		qp.SetQoS(s.QoS)
	}
}

// class is that of the relay's packets.
func (d *datagrams) class() roce.Class { return roce.ClassOf(d.link.settings.QoS.Apply(verbs.Path{})) }

func (d *datagrams) send(now time.Time, m tx.Message, gid verbs.GID, qpn verbs.QPN, ecn verbs.ECN) {
	if d.config.Path == nil {
		d.routes.Send(now, m, gid, qpn)
	} else {
		d.qp.Send(now, m, ud.Destination{Path: d.link.settings.QoS.Apply(d.config.Path(gid)), QPN: qpn, QKey: d.link.settings.QKey, ECN: ecn})
	}
}

// backlogged reports whether frames had better wait in the TAP. It is false on workers that have no datagram QP.
func (d *datagrams) backlogged() bool { return d != nil && d.qp.Backlogged() }

// unicast takes a packet that fits a datagram, or whose segments or fragments do. The peer may have been forgotten since another worker sent it here.
func (d *datagrams) unicast(now time.Time, to *peer, m tx.Message) {
	if to == nil || !to.Resolved() {
		m.Drop(drop.UnknownNeighbor)
		return
	}
	to.counts.Sent.Count(m.Size)
	// A datagram has no window to cut, so its marks are for the packet inside (RFC 6040).
	ecn := verbs.NotECT
	if to.PassesMarks && m.Type() != packet.ARP && now.Before(to.PathMTUUntil) {
		ecn = m.IP().ECN()
	}
	d.send(now, m, to.Address.GID, to.Address.QPN, ecn)
}

// multicast splits what is too long whatever it says, since nobody may answer multicast with ICMP.
// Where paths differ it keeps to the base MTU: a host can listen without ever having been heard.
func (d *datagrams) multicast(now time.Time, m tx.Message) {
	group := d.config.Broadcast
	if d.config.Path == nil && m.Type() != packet.ARP {
		group = arp.MGID(group, m.IP().Dst()) // a MAC holds too few bits of it
	}
	mtu := d.link.settings.DatagramMTU
	if d.link.dependsOnPath(&m) {
		mtu = min(mtu, d.link.settings.BaseMTU, d.narrowest.Bytes()-tx.HeaderLen)
		d.link.noteLarge(now, &d.large, packet.Broadcast)
	}
	if d.relay == nil && !d.link.worker.port.NoMulticast {
		m.MTU = uint16(mtu)
		d.send(now, m, group, verbs.MulticastQPN, verbs.NotECT)
		return
	}
	m.Split(now, mtu, func(m tx.Message) {
		if d.relay != nil {
			d.relay.Send(now, m.Wire().Data)
		}
		if d.link.worker.port.NoMulticast {
			d.qp.Sent.Count(m.Size)
			m.Free()
			return
		}
		d.send(now, m, group, verbs.MulticastQPN, verbs.NotECT)
	})
}

// identify names the sender of a datagram. One that is not known and had no GRH gets
// a MAC made of its LID and QPN, which serves since hosts learn only from ARP and NDP.
func (d *datagrams) identify(from *verbs.Source) (packet.MAC, *peer) {
	if from.GID != (verbs.GID{}) {
		mac := arp.Address{QPN: from.QPN, GID: from.GID}.MAC()
		return mac, d.link.peers.find(mac)
	}
	if p := d.senders[sender{from.LID, from.QPN}]; p != nil {
		return p.MAC, p
	}
	return arp.Address{QPN: from.QPN, GID: verbs.GID{14: byte(from.LID >> 8), 15: byte(from.LID)}}.MAC(), nil
}

func (d *datagrams) receive(now time.Time, from verbs.Source, wire []byte) {
	l := d.link
	if l.closing || l.host.tap == nil || from.GID == d.address.GID && from.QPN == d.address.QPN { // the last is our own multicast
		return
	}
	src, p := d.identify(&from)
	if len(wire) >= tx.HeaderLen && tx.Type(wire) == packet.InBandCM && !from.Multicast {
		l.punt(Event{Kind: MAD, Header: fromPeer(src), From: from}, wire[tx.HeaderLen:])
		return
	}
	eth, ip, ok := l.open(now, p, src, &from, &d.received, wire)
	if ok && from.Congested {
		ip.MarkCongested()
	}
	switch {
	case !ok:
	case from.Multicast:
		if dhcp4.Concerns(ip) {
			ip, _ = d.dhcp.ToHost(ip)
		}
		eth.Dst = packet.MulticastMAC(ip.Dst())
		if l.host.Shared {
			eth.Src = l.host.agent.MAC // so that another interface on the same Ethernet does not send it back
		}
		l.writeIP(now, eth, arrival{IP: ip})
	case p != nil && len(l.team) > 1 && p.home(ip.FlowHash()) != 0:
		// Its flow's worker only hears of it. If that one wrote it, it would be overtaken should the peer be pinned.
		l.handOff(p.home(ip.FlowHash()), handoff{step: toLedger, eth: eth}, ip)
		fallthrough
	default:
		l.deliverIP(now, p, eth, arrival{IP: ip})
	}
}

// dhcpToFabric gives a DHCP message its IPoIB form, and reports whether it could. It may make dst the broadcast address.
func (d *datagrams) dhcpToFabric(dst *packet.MAC, m *tx.Message) bool {
	l := d.link
	if d.dhcp.AnswersBroadcast(m.IP()) {
		if p := l.peers.find(*dst); p == nil || !p.Resolved() {
			*dst = packet.Broadcast
		}
		return true
	}
	var err error
	m.Size, err = d.dhcp.ToFabric(dhcp4.Link{Address: d.address, PKey: l.settings.PKey, MAC: l.settings.MAC},
		packet.Ethernet{Dst: *dst, Src: m.From, Type: packet.IPv4}, m.Body(), m.Size)
	return err == nil
}

func (d *datagrams) turn(now time.Time) {
	d.routes.Tick(now)
	d.qp.Turn(now)
	if d.done == nil {
		d.binding.Turn(now)
		return
	}
	if loop.Due(d.lingerUntil, now) {
		d.lingerUntil = time.Time{}
	}
	if !d.qpClosing && !d.binding.Busy() && (d.qp.Unsent() == 0 || d.lingerUntil.IsZero()) {
		d.qpClosing = d.qp.Close()
	}
}

func (d *datagrams) deadline() time.Time {
	if d.done != nil {
		return d.lingerUntil
	}
	return timer.Earliest(d.routes.Deadline(), d.binding.Deadline(), d.qp.Deadline())
}

func (d *datagrams) close(now time.Time, done func()) {
	d.routes.Close()
	d.lingerUntil, d.done = now.Add(lingerFor), done
	d.turn(now)
}

func (d *datagrams) complete(now time.Time, c *verbs.Completion) {
	if c.Kind != verbs.Closed {
		d.qp.Complete(now, c)
		return
	}
	d.closed = true
	d.link.worker.setup(d.buffers.free, d.done)
}

// gate is an interface's [verbs.Gate].
type gate struct{ link *Link }

func (g gate) Admits(gid verbs.GID) bool { return g.link.admits(gid) }

func (g gate) Refused(now time.Time, from verbs.GID) {
	l := g.link
	l.account.Drops[drop.NotAllowed]++
	if l.host.samples.due(now, bridge.Digest(from.Addr(), packet.Broadcast)) {
		l.report(Event{Kind: Refused, From: verbs.Source{GID: from}}, nil)
	}
}
