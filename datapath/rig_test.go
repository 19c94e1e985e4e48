package datapath

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/subnet"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

// must is for set-up that cannot fail unless the test itself is wrong.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// rig runs whole ports on a simulated network and a stepped clock, all on one
// goroutine. A loop gets a turn only when something has happened that would wake it.
type rig struct {
	*netsim.Network
	now       time.Time
	random    *rand.Rand
	nodes     []*node
	tapQueues []*tapQueue
	subnet    *simSubnet                        // where new hosts are plugged in, or nil for RoCE
	wrap      func(underlay.Link) underlay.Link // if set, stands between new hosts and the network
	// lag, unless 0, has the loops take their turns in any order, and each wait up to so long for a CPU after one.
	lag time.Duration
}

func newRig(seed uint64) *rig {
	r := &rig{Network: netsim.New(seed), now: time.Unix(1000, 0), random: rand.New(rand.NewPCG(seed, 1))}
	r.Delay = 20 * time.Microsecond
	return r
}

// node is a host with a daemon, which can be replaced under it.
type node struct {
	rig      *rig
	underlay netip.Addr
	plug     *simPort // on InfiniBand
	settings
	stack

	card   *card
	port   *Port
	ifc    *Interface
	tap    *simTAP
	master string // of its TAP
	known  Known  // for its next interface
	frozen bool   // its process gets no CPU
	// loops are the control loop and then the workers.
	loops [1 + verbs.MaxQueues]struct {
		called bool // by the test, which stands in for the loop and so does not wake it
		runsAt time.Time
	}
}

type settings struct {
	Config
	lacks     packet.Offloads // what its kernel is too old for
	cm        CMTransport
	mtu       int
	slow      bool // set-up calls end in a later turn, as a card's do
	classless bool // it has one worker, and takes one connection, as Linux does

	backpressure   bool          // its TAP has that
	portAckTimeout verbs.Timeout // in place of the card's own
}

// add starts host n, at 198.51.100.n.
func (r *rig) add(adjust ...func(*settings)) *node {
	id := byte(len(r.nodes) + 1)
	n := &node{rig: r, underlay: netip.AddrFrom4([4]byte{192, 0, 2, id})}
	n.Config = Config{Mode: Connected, PKey: verbs.DefaultPKey, Tuning: Tuning{RNRTimer: 18, RNRRetry: 6, Retry: 6}}
	n.cm, n.mtu = QP1, MaxMTU
	for _, f := range adjust {
		f(&n.settings)
	}
	n.stack = stack{ip: netip.AddrFrom4([4]byte{198, 51, 100, id}), neighbors: map[netip.Addr]packet.MAC{}}
	if r.subnet != nil {
		n.plug = r.subnet.add(id)
	}
	r.nodes = append(r.nodes, n)
	n.start(0)
	return n
}

// start runs a daemon. As on a card, its QPN depends on how many QPs came before.
func (n *node) start(earlier int) {
	r := n.rig
	var device verbs.Device
	if n.plug == nil {
		link := underlay.Link(r.Attach(n.underlay, 9000))
		if r.wrap != nil {
			link = r.wrap(link)
		}
		n.card = newCard(must(soft.New(link, nil, r.random.Uint64())))
		device = n.card
	} else {
		n.card = newCard(n.plug.open(r.random.Uint64()))
		device = subnetCard{n.card, n.plug.card}
	}
	n.card.slow, n.card.ackTimeout, n.card.classless, n.noCarrier = n.slow, n.portAckTimeout, n.classless, false
	for range earlier {
		if n.plug != nil {
			must(n.plug.card.ReserveUD(1, 1))
		} else {
			must(n.card.CreateUD(verbs.UDConfig{PKey: n.PKey, QKey: subnet.QKey, SendDepth: 1, RecvDepth: 1}))
		}
	}
	n.port = must(NewPort(device, PortConfig{
		CM: n.cm, loop: loop.Config{Clock: func() time.Time { return r.now }, Inline: true}, random: rand.NewPCG(r.random.Uint64(), 0),
	}))
	must(0, n.serve("ibcm0"))
}

// serve adds the node's interface to its port.
func (n *node) serve(name string) (err error) {
	n.ifc, err = n.port.AddInterface(n.Config)
	if err != nil {
		return err
	}
	n.mac = n.ifc.Address().MAC()
	var queues []Queue
	n.tap, queues = n.rig.newTAP(&n.stack, n.UsableWorkers())
	return n.ifc.Serve(Attachment{
		TAP: n.tap, Queues: queues, Known: n.known, Offloads: allOffloads &^ n.lacks, Backpressure: n.backpressure,
		Link: tuntap.Link{Name: name, MAC: n.mac, MTU: n.mtu, Master: n.master, Up: n.Record != "", Carrier: true},
	})
}

// kill ends the daemon without a word to its peers.
func (n *node) kill() { must(0, n.port.Close()) }

func (r *rig) close() {
	for _, n := range r.nodes {
		n.kill()
	}
}

// run lets d pass. It panics if a loop would spin without the time moving on.
func (r *rig) run(d time.Duration) {
	r.wakeAll()
	for end, turns := r.now.Add(d), 0; ; turns++ {
		if turns > 100_000 {
			panic("a loop spins")
		}
		var next time.Time
		for _, n := range r.nodes {
			next = timer.Earliest(next, n.turn())
		}
		switch {
		case next.IsZero() || next.After(end):
			r.now = end
			return
		case next.After(r.now):
			r.now, turns = next, 0
		}
	}
}

func (r *rig) wakeAll() {
	for _, n := range r.nodes {
		for at := range n.loops {
			n.loops[at].called = true
		}
	}
}

// turn gives a turn to each loop of the port that is due, and returns when the next is: now, if any had one.
func (n *node) turn() (next time.Time) {
	r, p := n.rig, n.port
	if n.frozen {
		for at, q := range n.card.queues {
			due := timer.Earliest(q.Deadline(), n.arrival(at))
			if loop.Due(due, r.now) {
				q.hold(r.now)
			}
			next = timer.Earliest(next, due)
		}
		return next
	}
	bells := []unix.PollFd{{Fd: p.control.FD(), Events: unix.POLLIN}}
	for _, w := range p.workers {
		bells = append(bells, unix.PollFd{Fd: w.FD(), Events: unix.POLLIN})
	}
	must(0, poll.Wait(bells, poll.Now))
	for at, bell := range bells {
		state, due := &n.loops[at], n.due(at, bell.Revents)
		switch {
		case !loop.Due(due, r.now):
		case state.runsAt.After(r.now):
			due = state.runsAt
		case r.lag > 0 && r.random.IntN(2) == 0:
		case at == 0:
			p.control.turn(bell.Revents != 0)
			state.called, state.runsAt = false, r.nextCPU()
		default:
			must(0, p.workers[at-1].Step())
			state.called, state.runsAt = false, r.nextCPU()
		}
		next = timer.Earliest(next, due)
	}
	if p.failure.Err() != nil || n.ifc.cause != nil {
		panic(fmt.Sprint(p.failure, n.ifc.cause))
	}
	return next
}

// arrival returns when a queue next gets a packet from an Ethernet. A subnet's card has that in its deadline.
func (n *node) arrival(queue int) time.Time {
	if n.plug != nil {
		return time.Time{}
	}
	return n.rig.Link(n.underlay).Arrival(queue)
}

func (r *rig) nextCPU() time.Time {
	if r.lag == 0 || r.random.IntN(2) == 0 {
		return r.now
	}
	return r.now.Add(time.Duration(r.random.Int64N(int64(r.lag))))
}

// due returns when a loop's wait ends, and tells a worker which of its descriptors are ready.
func (n *node) due(at int, bell int16) time.Time {
	r, woken := n.rig, bell != 0 || n.loops[at].called
	var due time.Time
	if at == 0 {
		due = n.port.control.deadline()
	} else {
		q := n.card.queues[at-1]
		due = timer.Earliest(q.due(), n.arrival(at-1))
		for i := range q.fds {
			q.fds[i].Revents = 0
			if i == 0 && bell != 0 || i > 0 && r.readable(q.fds[i].Fd) {
				q.fds[i].Revents, woken = unix.POLLIN, true
			}
		}
	}
	if woken {
		return r.now
	}
	return due
}

func (n *node) status() Status { return must(n.ifc.Snapshot()) }

func (n *node) peer(other *node) PeerStatus {
	peers := n.status().Peers
	return peers[slices.IndexFunc(peers, func(p PeerStatus) bool { return p.MAC == other.mac })]
}

func (n *node) dropped(why drop.Reason) uint64 { return n.status().Drops[why.String()] }

// slotsOut counts the send buffers that are not back in the pools.
func (n *node) slotsOut() int { return n.status().SendBuffers }

// peers returns the control loop's table, which has those without an address too.
func (n *node) peers() *neigh.Table { return n.ifc.link.peers }

// connections returns the open QPs that n has dialled to a host, or accepted from it.
func (n *node) connections(to *node, dialled bool) []*cardRC {
	return slices.DeleteFunc(slices.Clone(n.card.rcs), func(qp *cardRC) bool {
		return qp.closed || qp.loopback || qp.dialled != dialled || qp.params.Path.DGID != to.ifc.address.GID
	})
}

// connection returns the first that n has dialled.
func (n *node) connection(to *node) *cardRC { return n.connections(to, true)[0] }

// sizeOf returns the length of a table that a part keeps to itself, by the fields that lead to it.
func sizeOf(part any, fields string) int {
	v := reflect.ValueOf(part)
	for name := range strings.SplitSeq(fields, ".") {
		v = reflect.Indirect(v).FieldByName(name)
	}
	return v.Len()
}

// holdings counts, by name, what a node has that an idle one has not.
func (n *node) holdings() map[string]int {
	s, l, first := n.status(), n.ifc.link, n.ifc.team.Links()[0]
	held := map[string]int{
		"slots": s.SendBuffers, "peers": len(n.peers().All()), "QPs": n.card.qps(), "loopback QPs": len(n.card.rcs) - len(s.Workers),
		"unposted buffers": s.SRQ.Target - s.SRQ.Posted, "flows": s.SRQ.Flows, "pins": len(n.tap.pins),
		"connections": sizeOf(n.port.control.conns, "conns"), "peers of connections": sizeOf(l.conns, "peers"),
		"handles": sizeOf(n.port.first, "handles.byPath"), "senders": sizeOf(first, "datagrams.senders"), "routes": sizeOf(first, "datagrams.routes.byGID"),
	}
	if n.plug != nil {
		held["handles"]-- // one leads to the SA
		held["paths"] = sizeOf(l.member, "paths.byGID")
	}
	for at, link := range n.ifc.team.Links() {
		held["workers' QPs"] += sizeOf(n.port.workers[at], "conns") + s.Workers[at].Connections
		held["workers' peers"] += sizeOf(link, "peers.byMAC")
	}
	if n.Mode != Datagram {
		const aboveFloor = 4 << 20 // the rest of a chunk, and one ahead
		held["SRQ memory"] = int(s.SRQ.MemoryBytes) - s.SRQ.Floor<<16 - len(s.Workers)*aboveFloor
	}
	maps.DeleteFunc(held, func(_ string, count int) bool { return count <= 0 })
	return held
}

// settle leaves the hosts alone until they have forgotten each other, and reports what they still hold.
func (r *rig) settle() error {
	r.Filter, r.lag = nil, 0
	for _, n := range r.nodes {
		n.frozen, n.card.exhausted = false, false
	}
	r.run(2 * neigh.PeerLife)
	for _, n := range r.nodes {
		if held := n.holdings(); len(held) > 0 {
			return fmt.Errorf("%v holds %v", n.ip, held)
		}
		if at := n.turn(); !at.IsZero() && n.plug == nil {
			return fmt.Errorf("%v is idle but wants to wake in %v", n.ip, at.Sub(r.now))
		}
	}
	return nil
}
