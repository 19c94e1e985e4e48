package worker

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/gro"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/internal/wire/relay"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// UDMemory is what an interface's datagram QP takes at most.
const UDMemory = ud.RecvDepth * ud.BufferSize

// Team is the links of one interface, as the control loop sees them. Its methods belong on
// that loop, unless they say otherwise. They post an order to the workers, and do not wait.
type Team struct {
	links   []*Link
	control *loop.Loop
	handle  Handler
	failed  func(error)
	pins    pins
}

// NewTeam gives an interface's datagram QP to the first worker. handle takes the interface's events,
// and failed the failure of its TAP. NewTeam is for any goroutine that is no loop.
func NewTeam(first *Worker, qp UD, handle Handler, failed func(error)) (*Team, error) {
	t := &Team{control: first.config.Control, handle: handle, failed: failed}
	var buffers datagramBuffers
	err := first.Setup(func() (err error) {
		buffers, err = first.allocDatagramBuffers()
		return err
	})
	if err != nil {
		return nil, err
	}
	return t, first.Do(func() {
		l := t.addLink(first, bridge.AgentOf(qp.Address))
		l.datagrams = newDatagrams(l, qp, buffers)
	})
}

func (t *Team) addLink(w *Worker, agent bridge.Agent) *Link {
	l := &Link{worker: w, index: w.config.Index, handle: t.handle, failed: t.failed, account: w.pool.NewAccount()}
	l.account.Reserve()
	l.host = host{agent: agent, drops: &l.account.Drops, samples: new(samples)}
	l.peers = peers{byMAC: map[packet.MAC]*peer{}}
	w.links, w.fds = append(w.links, l), append(w.fds, unix.PollFd{Fd: -1})
	t.links = append(t.links, l)
	l.team = t.links
	return l
}

// Grow gives each of the workers a link, and a part of the receive queue unless that is nil. It is for
// any goroutine that is no loop, before the control loop uses the team. If it fails, the team must be closed.
func (t *Team) Grow(workers []*Worker, receive *srq.Config) error {
	for _, w := range workers[1:] {
		if err := w.Do(func() { t.addLink(w, t.links[0].host.agent) }); err != nil {
			return err
		}
	}
	if receive == nil {
		return nil
	}
	for n, c := range receive.Split(len(workers)) {
		if err := t.links[n].makeSRQ(c); err != nil {
			return err
		}
	}
	return nil
}

func (l *Link) makeSRQ(c srq.Config) error {
	w := l.worker
	c.Setup, c.Budget = w.setup, w.memory.Member
	c.LoopbackKey = func() (verbs.PKey, bool) { return l.settings.LoopbackKey, l.settings.LoopbackKey != 0 }
	var queue *srq.Queue
	err := w.Setup(func() (err error) {
		queue, err = srq.New(w.Now(), w.config.Queue, c)
		return err
	})
	if err != nil {
		return err
	}
	var refused error
	err = w.Do(func() {
		l.srq = &receiveQueue{Queue: queue, users: map[*Conn]struct{}{}}
		refused = queue.Start(w.Now())
		queue.Fit(w.Now())
	})
	return cmp.Or(err, refused)
}

// Links returns the links, by worker.
func (t *Team) Links() []*Link { return t.links }

// WorkerOf returns the worker that has the connections of a class.
func (t *Team) WorkerOf(class int) int { return class & (len(t.links) - 1) }

// order has a link's worker call f, unless the link is closing by then.
func (l *Link) order(f func(now time.Time)) {
	l.worker.Post(func() {
		if !l.closing {
			f(l.worker.Now())
		}
	})
}

func (t *Team) orderAll(f func(*Link)) {
	for _, l := range t.links {
		l.order(func(time.Time) { f(l) })
	}
}

// Serve gives each link its queue of the TAP. pin is called by jobs, to steer a peer's frames to the first queue or not.
func (t *Team) Serve(queues []TAP, pin func(packet.MAC, bool) error) {
	t.pins = pins{steer: pin, wanted: map[packet.MAC]bool{}}
	links := t.links
	t.orderAll(func(l *Link) { l.host.tap, l.team = queues[l.index], links })
}

// Stop has the links read no more frames, and keep their leftovers.
func (t *Team) Stop() {
	for _, l := range t.links {
		l.order(l.stop)
	}
}

// Set gives the links new settings.
func (t *Team) Set(s Settings) {
	t.orderAll(func(l *Link) {
		l.settings = s
		if l.datagrams != nil {
			l.datagrams.set(s)
		}
	})
}

// Coalesce has the links join the TCP segments that arrive together, before they write them to the TAP.
func (t *Team) Coalesce() { t.orderAll(func(l *Link) { l.host.gro = gro.New(l.host.writeCoalesced) }) }

// SetShared says whether there are other stations behind the TAP than the host.
func (t *Team) SetShared(shared bool) { t.orderAll(func(l *Link) { l.host.SetShared(shared) }) }

// ForgetStation drops the routes by a MAC.
func (t *Team) ForgetStation(mac packet.MAC) { t.orderAll(func(l *Link) { l.host.Forget(mac) }) }

// SetGuest says where a guest is.
func (t *Team) SetGuest(ip netip.Addr, e bridge.Entry) {
	t.orderAll(func(l *Link) { l.host.Set(ip, e) })
}

// NoteSource passes one worker's [Sent] sample on to the others, which may get the packets that answer it.
func (t *Team) NoteSource(e Event) {
	for _, l := range t.links {
		if l.index != int(e.Worker) {
			l.order(func(now time.Time) { l.host.NoteSource(now, e.Src, e.Header.Src, e.Forwarded) })
		}
	}
}

// SetPeer gives one worker a snapshot.
func (t *Team) SetPeer(worker int, p *Peer) {
	l := t.links[worker]
	l.order(func(now time.Time) { l.setPeer(now, p) })
}

// ForgetPeer has one worker drop its record of a peer, and count what waits for it.
func (t *Team) ForgetPeer(worker int, mac packet.MAC, why drop.Reason) {
	l := t.links[worker]
	l.order(func(time.Time) { l.forgetPeer(mac, why) })
}

// Send sends a copy of ARP or NDP, in its IPoIB form, from a station to a peer or a group.
func (t *Team) Send(eth packet.Ethernet, body []byte) {
	l, wire := t.links[0], tx.Append(nil, eth.Type, body)
	l.order(func(now time.Time) {
		if m, ok := l.account.Copy(now, wire); ok {
			m.Control, m.From = true, eth.Src
			l.enqueue(now, eth.Dst, m)
		}
	})
}

// Deliver gives a copy of an IP packet from the fabric to the station that it is for.
func (t *Team) Deliver(eth packet.Ethernet, ip packet.IP) {
	l, a := t.links[0], arrival{IP: slices.Clone(ip)}
	l.order(func(now time.Time) { l.deliverIP(now, l.peers.find(eth.Src), eth, a) })
}

// SendMAD sends a copy of m in-band, as [ud.QP.SendMAD] does.
func (t *Team) SendMAD(m *mad.MAD, to ud.Destination, final bool) {
	l, wire := t.links[0], tx.Append(nil, packet.InBandCM, m[:])
	l.order(func(now time.Time) { l.datagrams.qp.SendMAD(now, wire, to, final) })
}

// SendProbe sends a message in-band, in a datagram that is padded to size bytes and shares its fate with no other.
func (t *Team) SendProbe(message []byte, size int, to ud.Destination) {
	l, wire := t.links[0], tx.Append(nil, packet.InBandCM, message)
	wire, to.Alone = append(wire, make([]byte, max(size-len(wire), 0))...), true
	l.order(func(now time.Time) {
		to.Path = l.settings.QoS.Apply(to.Path)
		if m, ok := l.account.Copy(now, wire); ok {
			l.datagrams.qp.Send(now, m, to)
		}
	})
}

// SetNarrowest gives the least that the path to any peer carries.
func (t *Team) SetNarrowest(mtu verbs.MTU) {
	l := t.links[0]
	l.order(func(time.Time) { l.datagrams.narrowest = mtu })
}

// Datagrams has the first worker call f with the state of the interface's datagram QP.
func (t *Team) Datagrams(f func(now time.Time, b *ud.Binding, rs *ud.Routes)) {
	l := t.links[0]
	l.order(func(now time.Time) { f(now, l.datagrams.binding, l.datagrams.routes) })
}

// SetGate has the embedded engine take packets from the hosts that admits passes, and copy its multicast to peers.
func (t *Team) SetGate(admits func(verbs.GID) bool, peers []verbs.GID) {
	for _, l := range t.links {
		l.order(func(time.Time) { l.admits = admits })
	}
	l := t.links[0]
	l.order(func(time.Time) {
		if qp, ok := l.datagrams.config.QP.(verbs.GatedUD); ok {
			qp.SetGate(gate{l})
			qp.SetPeers(peers)
		}
	})
}

// SetRelay has the interface exchange copies of its multicast with c's hosts, if it has any.
func (t *Team) SetRelay(c relay.Config) {
	l := t.links[0]
	l.order(func(time.Time) {
		d := l.datagrams
		d.relay, c.Drops, c.Class = nil, &l.account.Drops, d.class
		if len(c.Hosts) > 0 {
			d.relay = relay.New(c)
		}
	})
}

// ReceiveRelayed takes a packet from the socket of the relays. It belongs on the first worker.
func (w *Worker) ReceiveRelayed(from netip.AddrPort, packet []byte) {
	now, pkey := w.Now(), relay.Partition(packet)
	for _, l := range w.links {
		if d := l.datagrams; d.relay != nil && l.settings.PKey.Full() == pkey.Full() {
			if source, wire := d.relay.Receive(now, from, packet); wire != nil {
				d.receive(now, source, wire)
			}
			return
		}
	}
	w.account.Drops[drop.BadPKey]++
}

// ApplyCensus passes on a census of the host's sockets, of which ours says whether they use the interface. Each is
// the business of the worker that it hashes to, unless the first has it for a pinned peer. It is for any goroutine that is no loop.
func (t *Team) ApplyCensus(began time.Time, sockets []srq.Socket, ours func(srq.Socket) bool) error {
	for _, l := range t.links {
		owner := func(s srq.Socket) (srq.Peer, bool) {
			return srq.UnknownPeer, t.WorkerOf(int(packet.FlowHash(s.Local, s.Remote))) == l.index && ours(s)
		}
		err := l.worker.Do(func() {
			if l.srq != nil && !l.closing {
				sockets = l.srq.ApplyCensus(l.worker.Now(), began, sockets, owner)
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Close gives back all that the links have of their workers, and then calls done on the control loop. By then nothing uses the TAP.
func (t *Team) Close(done func()) {
	t.pins.close(func() { t.onEach(t.links, (*Link).close, done) })
}
