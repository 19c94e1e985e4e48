package datapath

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/relay"
	"github.com/ipoibd/ipoibd/internal/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// hopLimit is the TTL of RoCE packets.
	hopLimit = 64
	// qkey is the Q_Key of every link where no subnet manager gives one. It is OpenSM's default.
	qkey verbs.QKey = 0x0b1b
)

// roce is the subnet of a port on Ethernet, where a GID is all that a packet
// needs. The network interface beneath the port gives the carrier.
type roce struct{ port *Port }

func (r *roce) path(gid verbs.GID, pkey verbs.PKey) verbs.Path {
	return verbs.Path{DGID: gid, PKey: pkey, MTU: r.port.info.MTU, Global: true, HopLimit: hopLimit}
}

func (r *roce) open(i *Interface) (qp verbs.UD, err error) {
	p, pkey := r.port, i.config.PKey
	i.qkey, i.mtu, i.group = qkey, p.info.MTU, r.path(arp.UnderlayGroup(pkey, p.info.GID), pkey)
	i.share.aside(func() {
		if qp, err = p.device.CreateUD(verbs.UDConfig{PKey: pkey, QKey: qkey, SendDepth: udSendDepth, RecvDepth: udRecvDepth}); err != nil {
			qp = nil
		} else if !p.info.NoMulticast {
			err = qp.Attach(i.group.DGID, i.group.DLID)
		}
	})
	if err != nil && qp != nil {
		qp.Close()
	}
	return qp, err
}

func (*roce) serve(i *Interface) {
	i.ud.receive = func(now time.Time, from verbs.Source, message []byte) {
		if i.relay == nil || !i.relay.Repeats(now, from, message) {
			i.receiveDatagram(now, from, message)
		}
	}
	i.ud.resume()
}

func (*roce) unicast(now time.Time, to *peer, m message) {
	to.ifc.ud.send(now, m, to.path, to.address.QPN, qkey)
}

func (*roce) multicast(now time.Time, i *Interface, m message) {
	if i.relay != nil {
		i.relay.Send(now, i.port.wire(m).Data)
	}
	if i.port.info.NoMulticast {
		i.ud.traffic.Sent.add(m.size)
		i.port.pool.Put(m.slot)
		return
	}
	i.ud.send(now, m, i.group, verbs.MulticastQPN, qkey)
}

// SetRelay has an interface on RoCE exchange copies of its multicast with hosts,
// where it or they are on a card. The socket's packets belong to [Port.ReceiveRelayed].
func (i *Interface) SetRelay(socket relay.Socket, hosts []netip.Addr) {
	i.relay = nil
	if len(hosts) > 0 {
		_, engine := i.ud.provided().(verbs.GatedUD)
		i.relay = relay.New(relay.Config{Socket: socket, Card: !engine, QPN: i.address.QPN, PKey: i.pkey, QKey: qkey, Hosts: hosts, Drops: &i.drops})
	}
}

// ReceiveRelayed takes a packet from the socket of SetRelay. It belongs on the loop.
func (p *Port) ReceiveRelayed(from netip.AddrPort, packet []byte) {
	now, pkey := p.config.clock(), relay.Partition(packet)
	for _, i := range p.interfaces {
		if i.relay != nil && i.stage == serving && i.pkey.Full() == pkey.Full() {
			if source, message := i.relay.Receive(now, from, packet); message != nil {
				i.receiveDatagram(now, source, message)
			}
			return
		}
	}
	p.drops[drop.BadPKey]++
}

func (r *roce) back(from verbs.Source, pkey verbs.PKey) verbs.Path { return r.path(from.GID, pkey) }

func (r *roce) add(p *peer) { p.path = r.path(p.address.GID, p.ifc.config.PKey) }

func (*roce) route(_ time.Time, p *peer) bool {
	return p.ifc.stage == serving && p.ifc.gate.Admits(p.address.GID)
}

// settle stops a request that came by way of a partition which does admit its sender.
func (*roce) settle(now time.Time, c *conn, done func(time.Time, error)) {
	if g, gid := c.peer.ifc.gate, c.params.Path.DGID; !g.Admits(gid) {
		g.Refused(now, gid)
		done(now, errNotAllowed)
		return
	}
	done(now, nil)
}

func (r *roce) turn(now time.Time) {
	for _, i := range r.port.interfaces {
		for i.mend(now) {
		}
	}
}

func (r *roce) deadline() (next time.Time) {
	for _, i := range r.port.interfaces {
		next = timer.Earliest(next, i.repair.at)
	}
	return next
}

func (*roce) shut(_ time.Time, i *Interface) bool   { return !i.repair.busy }
func (*roce) linkChanged(*Interface)                {}
func (*roce) describe(*Interface, *Status)          {}
func (*roce) remove(*peer)                          {}
func (*roce) heardAt(time.Time, *peer, verbs.LID)   {}
func (*roce) doubt(time.Time, *peer)                {}
func (*roce) complete(time.Time, *verbs.Completion) {}
func (*roce) close(time.Time)                       {}
func (*roce) flushMADs(time.Time) int               { return 0 }

func (*roce) fullKey(partition verbs.PKey) (verbs.PKey, bool) { return partition.Full(), true }
