// Package soft is the embedded engine: a [verbs.Device] that needs no card. It
// implements the SEND operation of the RC and UD transports, as RoCEv2.
//
// The engine has no goroutine and no lock. It receives and runs its timers in
// Poll, transmits in Flush, and sleeps only in Wait.
package soft

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	maxQPs       = 1 << 16 //nolint:revive // queue pairs, not queries a second
	maxSendDepth = 8192
	maxSRQDepth  = 1 << 18

	// linkOverhead is what Linux reserves of an Ethernet's MTU for RoCE's headers.
	// Reserving the same makes both ends of a link agree on the path MTU.
	linkOverhead = 80

	// minAckTimeout, 4.2 ms, is about one turn of the kernel's scheduler. A peer
	// that is silent for less has more likely lost its CPU than a packet.
	minAckTimeout verbs.Timeout = 10

	// A Flush sends about flushBytes, in turns of turnBytes for each QP, before it
	// lets the owner look at what has arrived. No packet counts as less than minCost.
	flushBytes = 512 << 10
	turnBytes  = 64 << 10
	minCost    = 256
	// For sharedFor after two peers have taken turns, it sends only sharedFlushBytes.
	// That costs a bulk flow about 8%, and more than halves the wait of the others.
	sharedFor        = 2 * time.Second
	sharedFlushBytes = 128 << 10
)

// Config says where the engine runs.
type Config struct {
	// Device is a network interface's name, or an address of this host.
	Device string
	// Peers each get a unicast copy of all multicast, for underlays that carry none.
	// They are of the device's address family.
	Peers []netip.Addr
	// NoOffload sends and receives packets one by one, without UDP GSO and GRO.
	NoOffload bool
}

// Device is the embedded engine on one address. Each further queue is an engine too.
type Device struct {
	seed   uint64
	opened int // OpenQueue's count

	port   verbs.Port
	link   *loopLink
	random *rand.Rand
	hosts  *hosts // the same for all queues

	rcs     map[verbs.QPN]*rc
	lastRC  *rc // the last one looked up: packets come in runs
	nextQPN verbs.QPN
	uds     []*ud
	nextUD  int // the first to have a turn
	srqs    []*srq
	regions map[uint32]*region // by key
	lastKey uint32
	// unregistered stands for the residency of buffers outside all regions, such as empty ones.
	unregistered residency
	groups       groups
	// What LimitMemory has taken from maxHeld, and from the port's Burst.
	unheld, lostBurst int

	completions ring.Ring[verbs.Completion]
	// yield is set when a receive queue has run dry, so that the owner can repost
	// before the next packet is refused.
	yield   bool
	sending ring.Ring[*rc] // QPs that can transmit, in turn
	acking  []*rc          // QPs that owe an ACK
	timers  timer.Heap[*rc]
	paced   timer.Heap[*rc] // QPs that wait for their next packet's time
	trimAt  time.Time

	activeSenders activeSenders
	held          int           // out-of-order packets, of all QPs
	unblocked     *rc           // one whose next packet is among those
	lastSent      *transmission // within a Flush, the data packet that an ACK would follow

	lastPeer    netip.Addr // that had a turn
	sharedUntil time.Time

	// Scratch, kept here because what is passed to the link would escape to the heap.
	packet  underlay.Packet
	in, out roce.Header

	rnrNaksSent, rnrNaksReceived, retransmits, congestionMarks uint64
	drops                                                      drop.Counts
}

// Open starts the engine in the calling thread's network namespace.
func Open(c Config) (*Device, error) {
	endpoint, err := underlay.Find(c.Device)
	if err != nil {
		return nil, err
	}
	return OpenAt(endpoint, c)
}

// OpenAt is Open for an address that has been found, in the place of c's device.
func OpenAt(endpoint underlay.Endpoint, c Config) (*Device, error) {
	link, err := underlay.Listen(endpoint, !c.NoOffload)
	if err != nil {
		return nil, err
	}
	d, err := New(link, c.Peers, rand.Uint64())
	if err != nil {
		_ = link.Close()
		return nil, err
	}
	link.AnswerProbes(d.responder())
	return d, nil
}

// PathMTU returns the largest path MTU that an Ethernet of that MTU carries. It is not valid if there is none.
func PathMTU(linkMTU int) verbs.MTU {
	mtu := verbs.MTU4096
	for mtu.Valid() && mtu.Bytes()+linkOverhead > linkMTU {
		mtu--
	}
	return mtu
}

// LinkMTU returns the least MTU of an Ethernet that carries a path MTU.
func LinkMTU(path verbs.MTU) int { return path.Bytes() + linkOverhead }

// New starts the engine on any link. Its GUID, RC QPNs and first PSNs follow from seed.
func New(link underlay.Link, peers []netip.Addr, seed uint64) (*Device, error) {
	e := link.Endpoint()
	mtu := PathMTU(e.MTU)
	if !mtu.Valid() {
		return nil, fmt.Errorf("the MTU of %s is %d, too small for RoCEv2: raise it to at least %d",
			e.Name, e.MTU, verbs.MTU256.Bytes()+linkOverhead)
	}
	d := newEngine(link, seed, 0)
	const localBit, groupBit = 0x02 << 56, 0x01 << 56
	d.groups.peers, d.hosts = peers, &hosts{byAddr: map[netip.Addr]*remote{}}
	d.port = verbs.Port{
		Provider:  verbs.Soft,
		Name:      e.Name,
		LinkLayer: verbs.Ethernet,
		GID:       verbs.GIDFromAddr(e.Addr),
		// A new GUID at each start tells peers that old connections are void.
		GUID:         verbs.GUID(d.random.Uint64()&^groupBit | localBit),
		MTU:          mtu,
		NetDevice:    e.Index,
		MaxQPs:       maxQPs,
		MaxSendDepth: maxSendDepth,
		MaxSRQDepth:  maxSRQDepth,
		AckTimeout:   minAckTimeout,
		Burst:        link.Burst(),
		ECN:          true,
	}
	return d, nil
}

func newEngine(link underlay.Link, seed uint64, index int) *Device {
	random := rand.New(rand.NewPCG(seed, uint64(index)))
	return &Device{
		seed: seed, link: &loopLink{Link: link, self: link.Endpoint().Addr, index: index}, random: random,
		rcs: map[verbs.QPN]*rc{}, nextQPN: verbs.QPN(random.Uint32()), regions: map[uint32]*region{},
	}
}

// OpenQueue implements [verbs.Device].
func (d *Device) OpenQueue() (verbs.Queue, error) {
	if d.opened+1 == verbs.MaxQueues {
		return nil, verbs.ErrNoQueue
	}
	link, err := d.link.OpenQueue(d.opened + 1)
	if err != nil {
		return nil, err
	}
	d.opened++
	queue := newEngine(link, d.seed, d.opened)
	queue.port, queue.hosts = d.port, d.hosts
	return queue, nil
}

// PortCounters implements [verbs.Device].
func (*Device) PortCounters() verbs.Counters { return verbs.Counters{} }

// Port implements [verbs.Device].
func (d *Device) Port() verbs.Port { return d.port }

// Deadline returns when the engine next has work even if no packet comes, or the zero time.
func (d *Device) Deadline() time.Time {
	if d.completions.Len() > 0 || d.sending.Len() > 0 || d.unblocked != nil || d.link.pending() {
		return poll.Now
	}
	for _, q := range d.uds {
		if q.mayTransmit() {
			return poll.Now
		}
	}
	next := timer.Earliest(d.timers.Deadline(), d.paced.Deadline(), d.trimAt)
	for _, q := range d.acking {
		next = timer.Earliest(next, q.ackAt)
	}
	return next
}

// Wait implements [verbs.Device].
func (d *Device) Wait(fds []unix.PollFd, deadline time.Time) error {
	return d.link.Wait(fds, timer.Earliest(deadline, d.Deadline()))
}

// Poll implements [verbs.Device].
func (d *Device) Poll(now time.Time, out []verbs.Completion) int {
	d.yield = false
	for !d.yield && d.completions.Len() < len(out) && (d.unblocked != nil || d.link.Receive(now, &d.packet)) {
		if d.unblocked != nil {
			d.release(now)
		} else {
			d.receive(now, &d.packet)
		}
	}
	// Timers come second, so that an ACK that has arrived counts as in time.
	for q, ok := d.timers.Expired(now); ok; q, ok = d.timers.Expired(now) {
		q.expire(now)
	}
	for q, ok := d.paced.Expired(now); ok; q, ok = d.paced.Expired(now) {
		q.schedule()
	}
	if !d.trimAt.IsZero() && !now.Before(d.trimAt) {
		d.trim(now)
	}
	n := min(len(out), d.completions.Len())
	for i := range n {
		out[i] = d.completions.Pop()
	}
	return n
}

// receive makes the checks that come before any QP's state, and hands the packet on.
func (d *Device) receive(now time.Time, p *underlay.Packet) {
	h := &d.in
	if p.ECN == verbs.CE {
		d.congestionMarks++
	}
	payload, err := h.Parse(p.Data)
	switch {
	case err != nil && d.refuses(now, p.Src, 0):
		return
	case err == roce.ErrOpcode: //nolint:errorlint // never wrapped, and this is the hot path
		d.drops[drop.BadOpcode]++
		return
	case err != nil:
		d.drops[drop.Malformed]++
		return
	case h.Opcode.IsDatagram():
		d.receiveDatagram(now, p, h, payload)
		return
	}
	if d.lastRC == nil || d.lastRC.qpn != h.DestQPN {
		d.lastRC = d.rcs[h.DestQPN]
	}
	switch q := d.lastRC; {
	case (q == nil || p.Src != q.peer) && d.refuses(now, p.Src, h.PKey):
	case q == nil || q.state != connected || p.Dst != d.link.self:
		d.drops[drop.UnknownQP]++
	case p.Src != q.peer:
		d.drops[drop.WrongSource]++
	case !q.pkey.Admits(h.PKey):
		d.drops[drop.BadPKey]++
	case p.Foreign && q.toEngine():
		d.drops[drop.BadICRC]++
	case h.Opcode == roce.Acknowledge:
		q.complete(now, h, payload)
	default:
		if q.params.ECN {
			q.ecn.receive(p.ECN)
		}
		q.respond(now, h, payload)
	}
}

// Flush implements [verbs.Device].
func (d *Device) Flush(now time.Time) {
	d.transmitDatagrams()
	var last netip.Addr
	for sent, bound := 0, flushBytes; sent < bound && d.sending.Len() > 0; {
		q := d.sending.Pop()
		if q.peer != d.lastPeer && d.lastPeer.IsValid() {
			d.sharedUntil = now.Add(sharedFor)
		}
		d.lastPeer = q.peer
		if now.Before(d.sharedUntil) {
			bound = sharedFlushBytes
		}
		q.inTurn = false
		sent += q.transmit(now)
		q.schedule()
		last = q.peer
	}
	// ACKs go last: being short, one can end a run of data to the same host.
	waiting := d.acking[:0]
	for _, q := range d.acking {
		if q.ackAt.After(now) && q.peer != last {
			waiting = append(waiting, q)
			continue
		}
		q.sendAck(now)
		d.lastSent = nil
	}
	d.lastSent = nil
	clear(d.acking[len(waiting):])
	d.acking = waiting
	d.link.Flush(now)
}

// Counters implements [verbs.Device].
func (d *Device) Counters() verbs.Counters {
	drops := d.link.Drops()
	drops.Add(d.drops)
	return verbs.Counters{
		RNRNaksSent:     new(d.rnrNaksSent),
		RNRNaksReceived: new(d.rnrNaksReceived),
		Retransmits:     new(d.retransmits),
		CongestionMarks: new(d.congestionMarks),
		Drops:           drops,
	}
}

// Close implements [verbs.Device].
func (d *Device) Close() error {
	for _, r := range d.regions {
		_ = r.Free() // unmapping a mapping of our own cannot fail
	}
	return d.link.Close()
}
