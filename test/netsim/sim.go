// Package netsim is a network in memory for tests of the embedded engine and all
// above it. It is handed the time, and its faults follow from a seed.
package netsim

import (
	"cmp"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// Faults says what the network does to each packet.
type Faults struct {
	Delay time.Duration
	// Loss, Duplicate and Reorder are probabilities. A reordered packet takes up
	// to Jitter longer.
	Loss, Duplicate, Reorder float64
	Jitter                   time.Duration
	// MTU, unless 0, is that of a hop that drops larger IP packets. With TellsMTU the sender's kernel knows it.
	MTU      int
	TellsMTU bool
	// Runs is what becomes of segmented sends.
	Runs Runs
}

// Runs is a way to treat the packets that a link sends as one.
type Runs uint8

// The ways.
const (
	RunsArrive    Runs = iota
	RunsVanish         // all of their packets
	RunsKeepFirst      // as when the others' IP IDs are not those in their ICRCs
)

// framing is what IPv4, UDP and the ICRC add to a packet.
const framing = 32

// Bottleneck is a queue that drains at a fixed rate, and drops what does not fit.
type Bottleneck struct {
	Rate  int // bytes a second, or 0 for no bottleneck
	Queue int // bytes
	// MarkAbove, unless 0, is the queue beyond which it marks the packets that are ECN-capable, and drops the others.
	MarkAbove int

	Dropped, Marked int
	emptyAt         time.Time
}

// pass returns when a packet that comes now has left the queue.
func (b *Bottleneck) pass(now time.Time, p *underlay.Packet) (_ time.Time, ok bool) {
	if b.Rate == 0 {
		return now, true
	}
	takes := func(bytes int) time.Duration { return time.Duration(bytes) * time.Second / time.Duration(b.Rate) }
	wait := max(0, b.emptyAt.Sub(now)) + takes(len(p.Data)+framing)
	congested := b.MarkAbove > 0 && b.emptyAt.Sub(now) > takes(b.MarkAbove)
	if wait > takes(b.Queue) || congested && p.ECN == verbs.NotECT {
		b.Dropped++
		return now, false
	}
	if congested {
		b.Marked++
		p.ECN = verbs.CE
	}
	b.emptyAt = now.Add(wait)
	return b.emptyAt, true
}

// Network joins links. One goroutine owns it and all of them.
type Network struct {
	Faults
	// Filter, if set, sees every packet as it is sent, and loses it by returning false.
	Filter func(underlay.Packet) bool

	random *rand.Rand
	links  []*Link
	byAddr map[netip.Addr]*Link
}

// New returns a faultless network.
func New(seed uint64) *Network {
	return &Network{random: rand.New(rand.NewPCG(seed, 0)), byAddr: map[netip.Addr]*Link{}}
}

// Link is an [underlay.Link] on a [Network].
type Link struct {
	// Ingress is shared by all that is sent to the link.
	Ingress Bottleneck

	network  *Network
	endpoint underlay.Endpoint
	queues   []*Link // of queue 0's link: itself and the others
	groups   []netip.Addr
	outgoing [][]underlay.Packet // in runs
	runOpen  bool
	tooLarge map[netip.Addr]int
	incoming []arrival // by time
}

type arrival struct {
	underlay.Packet
	at time.Time
}

// Attach adds a host with an Ethernet of the given MTU.
func (n *Network) Attach(addr netip.Addr, mtu int) *Link {
	l := &Link{network: n, endpoint: underlay.Endpoint{Addr: addr, Name: "sim0", MTU: mtu}, tooLarge: map[netip.Addr]int{}}
	l.queues = []*Link{l}
	n.links, n.byAddr[addr] = append(n.links, l), l
	return l
}

// OpenQueue implements [underlay.Link].
func (l *Link) OpenQueue(int) (underlay.Link, error) {
	queue := &Link{network: l.network, endpoint: l.endpoint, tooLarge: map[netip.Addr]int{}}
	l.queues, l.network.links = append(l.queues, queue), append(l.network.links, queue)
	return queue, nil
}

// Link returns the link that has an address.
func (n *Network) Link(addr netip.Addr) *Link { return n.byAddr[addr] }

// Deadline returns when the next packet arrives anywhere, or the zero time.
func (n *Network) Deadline() (next time.Time) {
	for _, l := range n.links {
		next = timer.Earliest(next, l.deadline())
	}
	return next
}

// Inject sends a packet that no link sent.
func (n *Network) Inject(now time.Time, p underlay.Packet) {
	if l := n.byAddr[p.Dst]; l != nil {
		n.carry(now, p, l)
		return
	}
	for _, l := range n.links {
		if slices.Contains(l.groups, p.Dst) {
			n.carry(now, p, l)
		}
	}
}

func (n *Network) tooLarge(p underlay.Packet) bool { return n.MTU > 0 && len(p.Data)+framing > n.MTU }

func (n *Network) carry(now time.Time, p underlay.Packet, to *Link) {
	if n.tooLarge(p) {
		return
	}
	queue, copies := to.queues[Steer(p.Data, len(to.queues))], 1
	if n.random.Float64() < n.Duplicate {
		copies = 2
	}
	for range copies {
		if n.random.Float64() < n.Loss {
			continue
		}
		at, ok := to.Ingress.pass(now, &p)
		if !ok {
			continue
		}
		at = at.Add(n.Delay)
		if n.random.Float64() < n.Reorder {
			at = at.Add(time.Duration(n.random.Float64() * float64(n.Jitter)))
		}
		i := len(queue.incoming)
		for i > 0 && queue.incoming[i-1].at.After(at) {
			i--
		}
		queue.incoming = slices.Insert(queue.incoming, i, arrival{p, at})
	}
}

// Steer returns which of so many queues receives a packet, as the UDP link has the kernel choose.
func Steer(packet []byte, queues int) int {
	if len(packet) < roce.BTHLen {
		return 0
	}
	if i := roce.QueueOf(verbs.QPN(binary.BigEndian.Uint32(packet[4:]) & (1<<24 - 1))); i < queues {
		return i
	}
	return 0
}

// Arrival returns when the next packet comes to one of the link's queues, or the zero time.
func (l *Link) Arrival(queue int) time.Time { return l.queues[queue].deadline() }

func (l *Link) deadline() time.Time {
	if len(l.incoming) == 0 {
		return time.Time{}
	}
	return l.incoming[0].at
}

// Endpoint implements [underlay.Link].
func (l *Link) Endpoint() underlay.Endpoint { return l.endpoint }

// Burst implements [underlay.Link].
func (*Link) Burst() int { return 1 << 20 }

// Send implements [underlay.Link]. It makes runs much as the UDP link does.
func (l *Link) Send(dst netip.Addr, h *roce.Header, payload []byte) {
	data := append(h.Append(nil, len(payload)), payload...)
	data = append(data, make([]byte, roce.Pad(len(payload)))...)
	p := underlay.Packet{Src: l.endpoint.Addr, Dst: dst, Data: data, ECN: verbs.ECNOf(h.Class.TrafficClass)}
	if l.network.TellsMTU && l.network.tooLarge(p) {
		l.tooLarge[dst] = min(cmp.Or(l.tooLarge[dst], len(payload)), len(payload))
	}
	if l.runOpen {
		run := &l.outgoing[len(l.outgoing)-1]
		if first := (*run)[0]; first.Dst == dst && first.ECN == p.ECN && Steer(first.Data, verbs.MaxQueues) == roce.QueueOf(h.DestQPN) && len(data) <= len(first.Data) && (len(*run)+1)*len(first.Data) < 1<<16 {
			*run, l.runOpen = append(*run, p), len(data) == len(first.Data)
			return
		}
	}
	l.outgoing, l.runOpen = append(l.outgoing, []underlay.Packet{p}), true
}

// Connect implements [underlay.Link].
func (*Link) Connect(verbs.QPN) error { return nil }

// Congested implements [underlay.Link]. The sending host has no queue.
func (*Link) Congested() bool { return false }

// Bundled implements [underlay.Link].
func (l *Link) Bundled() bool { return len(l.outgoing[len(l.outgoing)-1]) > 1 }

// SendAlone implements [underlay.Link].
func (l *Link) SendAlone(dst netip.Addr, h *roce.Header, payload []byte) {
	l.runOpen = false
	l.Send(dst, h, payload)
	l.runOpen = false
}

// Flush implements [underlay.Link].
func (l *Link) Flush(now time.Time) {
	n := l.network
	for _, run := range l.outgoing {
		for i, p := range run {
			broken := n.Runs == RunsVanish && len(run) > 1 || n.Runs == RunsKeepFirst && i > 0
			if (n.Filter == nil || n.Filter(p)) && !broken {
				n.Inject(now, p)
			}
		}
	}
	l.outgoing, l.runOpen = nil, false
}

// TooLarge implements [underlay.Link].
func (l *Link) TooLarge(dst netip.Addr) int {
	defer delete(l.tooLarge, dst)
	return l.tooLarge[dst]
}

// OffloadError implements [underlay.Link].
func (*Link) OffloadError() error { return nil }

// Receive implements [underlay.Link].
func (l *Link) Receive(now time.Time, p *underlay.Packet) bool {
	if len(l.incoming) == 0 || l.incoming[0].at.After(now) {
		return false
	}
	*p, l.incoming = l.incoming[0].Packet, l.incoming[1:]
	return true
}

// Wait implements [underlay.Link], for tests on the real clock.
func (l *Link) Wait(fds []unix.PollFd, deadline time.Time) error {
	return poll.Wait(fds, timer.Earliest(deadline, l.deadline()))
}

// Join implements [underlay.Link].
func (l *Link) Join(group netip.Addr) error {
	l.groups = append(l.groups, group)
	return nil
}

// Leave implements [underlay.Link].
func (l *Link) Leave(group netip.Addr) {
	l.groups = slices.DeleteFunc(l.groups, func(g netip.Addr) bool { return g == group })
}

// Drops implements [underlay.Link].
func (*Link) Drops() drop.Counts { return drop.Counts{} }

// Close implements [underlay.Link]. Packets for a closed link are lost.
func (l *Link) Close() error {
	l.network.links = slices.DeleteFunc(l.network.links, func(other *Link) bool { return other == l })
	if l.queues != nil {
		delete(l.network.byAddr, l.endpoint.Addr)
	}
	return nil
}
