// Package underlay carries the embedded engine's packets over the host's IP network.
package underlay

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// Link moves transport packets, and may lose, repeat or reorder them. It adds
// and checks the ICRC, which covers headers that only it knows. One goroutine owns it.
type Link interface {
	// Endpoint says where the link is attached.
	Endpoint() Endpoint
	// Burst is how many bytes of payload can safely arrive at once.
	Burst() int

	// Send queues a packet. It borrows payload until the next Flush.
	Send(dst netip.Addr, h *roce.Header, payload []byte)
	// Congested reports whether enough datagrams wait in the host's own queues, where more would
	// be dropped. Wait returns when that has passed.
	Congested() bool
	// Flush transmits what is queued.
	Flush(now time.Time)
	// Receive fills p with the next packet that has come, if there is one. Its
	// data is valid until the next call.
	Receive(now time.Time, p *Packet) bool
	// Wait is as for verbs.Queue.
	Wait(fds []unix.PollFd, deadline time.Time) error

	// Join starts to receive a multicast group that is not joined yet, and Leave stops.
	Join(group netip.Addr) error
	Leave(group netip.Addr)

	// OpenQueue returns the link of the next queue, whose index is given. That one then
	// receives the packets for the queue's QPs. It is for any goroutine, and for queue 0's link.
	OpenQueue(index int) (Link, error)

	// Drops counts what the link discarded.
	Drops() drop.Counts
	Close() error

	// The rest is for an IP network, where packets leave in segmented sends and routes differ in their MTU.

	// Connect readies the source port of the packets for a remote RC QP.
	Connect(remote verbs.QPN) error
	// Bundled reports whether the last packet queued shares a segmented send with the one before.
	Bundled() bool
	// SendAlone is Send for a packet that is to share with none.
	SendAlone(dst netip.Addr, h *roce.Header, payload []byte)
	// TooLarge returns the least payload that was refused as too large for the route
	// to dst since the last call, or 0.
	TooLarge(dst netip.Addr) int
	// OffloadError returns, once, why the link first had to do without segmented sends.
	OffloadError() error
}

// Packet is an intact packet, from its BTH to the end of its padding.
type Packet struct {
	Src, Dst netip.Addr
	Data     []byte
	// ECN is that field of its IP header. Multicast has none.
	ECN verbs.ECN
	// Foreign is set if the ICRC fits only an IP ID that [UDP] never sends with.
	// In a packet from an embedded engine, that is damage.
	Foreign bool
}
