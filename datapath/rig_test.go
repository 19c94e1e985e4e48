package datapath

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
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

// rig runs whole ports on a simulated network and a stepped clock.
type rig struct {
	*netsim.Network
	now    time.Time
	random *rand.Rand
	nodes  []*node
	subnet *simSubnet // where new hosts are plugged in, or nil for RoCE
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
	frozen bool // its process gets no CPU
}

type settings struct {
	Config
	cm   Carrier
	mtu  int
	slow bool // set-up calls end in a later turn, as a card's do

	portAckTimeout verbs.Timeout // in place of the card's own
}

// add starts host n, at 198.51.100.n.
func (r *rig) add(adjust ...func(*settings)) *node {
	id := byte(len(r.nodes) + 1)
	n := &node{rig: r, underlay: netip.AddrFrom4([4]byte{192, 0, 2, id})}
	n.settings = settings{Config: Config{Mode: Connected, PKey: verbs.DefaultPKey, RNRTimer: 18, RNRRetry: 6, Retry: 6}, cm: QP1, mtu: MaxMTU}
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
	n.card = &card{slow: n.slow, ackTimeout: n.portAckTimeout}
	var device verbs.Device = n.card
	if n.plug == nil {
		n.card.engine = must(soft.New(r.Attach(n.underlay, 9000), nil, r.random.Uint64()))
	} else {
		n.card.engine = n.plug.open(r.random.Uint64())
		device = subnetCard{n.card, n.plug.card}
	}
	n.noCarrier = false
	for range earlier {
		if n.plug != nil {
			must(n.plug.card.ReserveUD(1, 1))
		} else {
			must(n.card.CreateUD(verbs.UDConfig{PKey: n.PKey, QKey: qkey, SendDepth: 1, RecvDepth: 1}))
		}
	}
	n.port = must(NewPort(device, PortConfig{
		CM: n.cm, clock: func() time.Time { return r.now }, random: rand.NewPCG(r.random.Uint64(), 0), inline: true,
	}))
	n.ifc = must(n.port.AddInterface(n.Config))
	n.mac = n.ifc.Address().MAC()
	n.ifc.Serve(&n.stack, tuntap.Link{Name: "ibcm0", MAC: n.mac, MTU: n.mtu, Up: n.Record != "", Carrier: true})
}

// kill ends the daemon without a word to its peers.
func (n *node) kill() {
	n.port.jobs.close()
	must(0, n.card.Close())
}

func (r *rig) close() {
	for _, n := range r.nodes {
		n.kill()
	}
}

// run lets d pass. It panics if a loop would spin without the time moving on.
func (r *rig) run(d time.Duration) {
	for end, turns := r.now.Add(d), 0; ; turns++ {
		if turns > 100_000 {
			panic("a loop spins")
		}
		var next time.Time
		for _, n := range r.nodes {
			next = timer.Earliest(next, n.turn())
		}
		for _, n := range r.nodes {
			if n.plug != nil { // a later node's turn may have sent it something
				next = timer.Earliest(next, n.card.Deadline())
			}
		}
		switch next = timer.Earliest(next, r.Deadline()); {
		case next.IsZero() || next.After(end):
			r.now = end
			return
		case next.After(r.now):
			r.now, turns = next, 0
		}
	}
}

// turn is one round of Port.Run, and returns when the next is due.
func (n *node) turn() time.Time {
	p, now := n.port, n.rig.now
	if n.frozen {
		n.card.hold(now)
		return n.card.Deadline()
	}
	ready := func(b bool) int16 {
		if b {
			return 1
		}
		return 0
	}
	readable := func(i *Interface) bool { return i.stage == serving && p.hasSpare && len(n.stackOf(i).outbox) > 0 }
	p.fds[0].Revents = ready(len(p.jobs.posted) > 0)
	for at, i := range p.interfaces {
		p.fds[1+at].Revents = ready(readable(i))
	}
	p.turn()
	must(0, p.fatal)
	must(0, n.ifc.cause)
	if len(p.jobs.posted) > 0 || slices.ContainsFunc(p.interfaces, readable) || len(n.card.held) > 0 {
		return now
	}
	return timer.Earliest(p.deadline(), n.card.Deadline())
}

// stackOf returns the host's side of one of the interfaces of n's port.
func (n *node) stackOf(i *Interface) *stack {
	if i == n.ifc {
		return &n.stack
	}
	return i.tap.(*stack)
}

func (n *node) peer(other *node) PeerStatus {
	peers := n.ifc.Status().Peers
	return peers[slices.IndexFunc(peers, func(p PeerStatus) bool { return p.MAC == other.mac })]
}

func (n *node) dropped(why drop.Reason) uint64 { return n.ifc.Status().Drops[why.String()] }

// slotsOut counts the send buffers that are not back in the pool.
func (n *node) slotsOut() int {
	if n.port.hasSpare {
		return n.port.pool.InUse() - 1
	}
	return n.port.pool.InUse()
}

type engine interface {
	verbs.Device
	Deadline() time.Time
}

// card is the embedded engine with a card's habits and faults.
type card struct {
	engine
	slow       bool
	ackTimeout verbs.Timeout
	exhausted  bool
	qps        int // RC QPs that have not closed
	held       []verbs.Completion
}

func (c *card) Port() verbs.Port {
	p := c.engine.Port()
	p.SlowSetup, p.AckTimeout = c.slow, cmp.Or(c.ackTimeout, p.AckTimeout)
	return p
}

func (c *card) CreateRC(config verbs.RCConfig) (verbs.RC, error) {
	if c.exhausted {
		return nil, errors.New("out of QPs")
	}
	qp, err := c.engine.CreateRC(config)
	if err == nil {
		c.qps++
	}
	return qp, err
}

// hold runs the transport alone.
func (c *card) hold(now time.Time) {
	var out [64]verbs.Completion
	c.held = append(c.held, out[:c.engine.Poll(now, out[:])]...)
	c.Flush(now)
}

func (c *card) Poll(now time.Time, out []verbs.Completion) int {
	c.held = append(c.held, out[:c.engine.Poll(now, out)]...)
	n := copy(out, c.held)
	c.held = c.held[n:]
	for _, w := range out[:n] {
		if w.Kind == verbs.Closed {
			c.qps--
		}
	}
	return n
}

// stack is as much of a host as the datapath can tell: it speaks ARP, and keeps what it is given.
type stack struct {
	ip            netip.Addr
	mac           packet.MAC
	neighbors     map[netip.Addr]packet.MAC
	outbox        []frame
	inbox         []packet.IP
	arpsHeard     int
	groups        []netip.Addr
	noCarrier     bool
	carrierLosses int
	mtus          []int // that it has been given
	lastSource    packet.MAC
}

type frame struct {
	packet.Ethernet
	payload []byte
}

func (*stack) FD() int { return -1 }

func (s *stack) Read(h *tuntap.Header, payload []byte) (int, error) {
	if len(s.outbox) == 0 {
		return 0, tuntap.ErrEmpty
	}
	f := s.outbox[0]
	h.Ethernet, s.outbox = f.Ethernet, s.outbox[1:]
	return copy(payload, f.payload), nil
}

func (s *stack) Write(h *tuntap.Header, payload []byte) error {
	if s.lastSource = h.Src; h.Type != packet.ARP {
		s.inbox = append(s.inbox, bytes.Clone(payload))
		return nil
	}
	s.arpsHeard++
	sender, target := netip.AddrFrom4([4]byte(payload[14:])), netip.AddrFrom4([4]byte(payload[24:]))
	if target == s.ip {
		s.neighbors[sender] = packet.MAC(payload[8:])
		if payload[7] == arpRequest {
			s.sendARP(arpReply, s.neighbors[sender], sender)
		}
	}
	return nil
}

func (s *stack) Neighbors(mac packet.MAC) (all []tuntap.Neighbor, _ error) {
	for ip, at := range s.neighbors {
		if at == mac {
			all = append(all, tuntap.Neighbor{IP: ip, Source: s.ip})
		}
	}
	return all, nil
}

func (s *stack) Groups() ([]netip.Addr, error) { return s.groups, nil }

func (s *stack) SetCarrier(on bool) error {
	if s.noCarrier = !on; !on {
		s.carrierLosses++
	}
	return nil
}

func (s *stack) SetMTU(mtu int) error {
	s.mtus = append(s.mtus, mtu)
	return nil
}

const arpRequest, arpReply = 1, 2

func (s *stack) sendARP(op byte, to packet.MAC, target netip.Addr) {
	body := slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, op}, s.mac[:], s.ip.AsSlice(), to[:], target.AsSlice())
	s.outbox = append(s.outbox, frame{packet.Ethernet{Dst: to, Src: s.mac, Type: packet.ARP}, body})
}

// meet has the hosts learn each other's MAC.
func (r *rig) meet(a, b *node) {
	a.sendARP(arpRequest, packet.Broadcast, b.ip)
	r.run(time.Millisecond)
}

const dontFragment = 0x4000

// datagram returns an IPv4 packet of size bytes, at least 24, whose contents follow from its serial number.
func (s *stack) datagram(to netip.Addr, serial uint32, size int, flags uint16) packet.IP {
	const experimental = 253
	p := make([]byte, size)
	p[0], p[8], p[9] = 0x45, 64, experimental
	binary.BigEndian.PutUint16(p[2:], uint16(size))
	binary.BigEndian.PutUint16(p[6:], flags)
	copy(p[12:], s.ip.AsSlice())
	copy(p[16:], to.AsSlice())
	binary.BigEndian.PutUint16(p[10:], packet.Checksum(p[:20]))
	for at := 20; at+4 <= size; at += 512 {
		binary.BigEndian.PutUint32(p[at:], serial+uint32(at-20))
	}
	return p
}

func serialOf(p packet.IP) uint32 { return binary.BigEndian.Uint32(p[20:]) }

func (s *stack) sendIP(to packet.MAC, p packet.IP) {
	s.outbox = append(s.outbox, frame{packet.Ethernet{Dst: to, Src: s.mac, Type: packet.IPv4}, p})
}

// send queues count packets that may not be fragmented, numbered from first.
func (s *stack) send(to *node, first, count, size int) {
	for n := range count {
		s.sendIP(s.neighbors[to.ip], s.datagram(to.ip, uint32(first+n), size, dontFragment))
	}
}

// take empties the inbox, and returns the serial numbers that were in it.
func (s *stack) take() (serials []int) {
	for _, p := range s.inbox {
		serials = append(serials, int(serialOf(p)))
	}
	s.inbox = nil
	return serials
}

func series(first, count int) (all []int) {
	for n := range count {
		all = append(all, first+n)
	}
	return all
}
