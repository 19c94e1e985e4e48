package worker

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// SampleEvery is how often a worker tells of the packets of one peer or guest.
const SampleEvery = 100 * time.Millisecond

// Kind says what an [Event] reports, and which fields it has.
type Kind uint8

// These are packets that only the control loop can deal with. One that finds no room is dropped and counted.
const (
	// Frame is ARP or NDP from the TAP, with its Header.
	Frame Kind = iota + 1
	// Resolution is ARP or NDP from the fabric. Header has its type and the MAC of its sender, which is From.
	Resolution
	// Wanted asks for a snapshot of the peer Header.Dst, for which the worker has a packet.
	Wanted
	// TooBig says that the host has been told of the MTU of the way to the peer Header.Dst.
	TooBig
	// MAD is a management datagram or a probe, From a port. If it came in-band, Header has the MAC of its sender.
	MAD

	// The others are samples, which are left out while the control loop is behind.

	// Report is IGMP or MLD from the TAP.
	Report
	// Unsupported is the Header of a frame that IPoIB cannot carry, or that another interface's agent sent.
	Unsupported
	// Sent is the Header, Src and Dst of an IP packet from the TAP. ToPeer says that it is for one, and Forwarded that a router has passed it on.
	Sent
	// Heard says that a packet, or an ACK, has come from the peer Header.Src.
	Heard
	// Delivered is the Header, Src and Dst of a packet for a station. If that is no guest, the packet comes with it.
	Delivered
	// Large says that a datagram which some paths would lose has left for the peer or the group Header.Dst.
	Large
	// Dial says that packets wait for the connection of Class to the peer Header.Dst.
	Dial
	// Route asks for the way to the port or the group From.GID.
	Route
	// Refused says that the gate has kept out From.GID.
	Refused
	// Looped says that a packet of the network beneath, for Dst, has come out of the TAP.
	Looped
	// Used says that a connection has carried a message. Took, unless 0, is how long one took that had no other before it.
	Used
)

// Event is news for the control loop.
type Event struct {
	Kind              Kind
	Worker            uint8
	Class             uint8
	ToPeer, Forwarded bool
	// Foreign says of a frame from the TAP that another station than the host has sent it.
	Foreign  bool
	Header   tuntap.Header
	Src, Dst netip.Addr
	From     verbs.Source
	Took     time.Duration
	MTU      uint16

	to Handler
}

// Handler takes an event on the control loop. The packet is its own until it returns.
type Handler func(now time.Time, e *Event, packet []byte)

// newEvents gives the first worker room for a burst of ARP and MADs from a large subnet.
func newEvents(control *loop.Loop, index int) *loop.Pipe[Event] {
	if index == 0 {
		return loop.NewPipe[Event](control, 4096, 2<<20)
	}
	return loop.NewPipe[Event](control, 512, 512<<10)
}

// DeliverEvents hands the worker's events to their handlers. It belongs on the control loop.
func (w *Worker) DeliverEvents(now time.Time) {
	w.events.Drain(func(e *Event, packet []byte) bool {
		e.to(now, e, packet)
		return true
	})
}

// Events counts those that wait.
func (w *Worker) Events() int { return w.events.Len() }

// report sends an event, and reports whether there was room.
func (w *Worker) report(to Handler, e Event, packet []byte) bool {
	e.to, e.Worker = to, uint8(w.config.Index)
	return (e.Kind <= MAD || !w.events.Crowded()) && w.events.Push(e, packet)
}

// sample says when the next sample of something is due.
type sample struct{ at time.Time }

func (s *sample) due(now time.Time, every time.Duration) bool {
	if now.Sub(s.at) < every {
		return false
	}
	s.at = now
	return true
}

// samples is a sample for each of many things, by their digests. Two that collide take turns.
type samples [1024]struct {
	sample
	digest uint64
}

func (s *samples) due(now time.Time, digest uint64) bool {
	e, every := &s[digest%uint64(len(s))], SampleEvery
	if e.digest != digest {
		every /= 10
	}
	if !e.due(now, every) {
		return false
	}
	e.digest = digest
	return true
}

func toPeer(mac packet.MAC) tuntap.Header { return tuntap.Header{Ethernet: packet.Ethernet{Dst: mac}} }
func fromPeer(mac packet.MAC) tuntap.Header {
	return tuntap.Header{Ethernet: packet.Ethernet{Src: mac}}
}
