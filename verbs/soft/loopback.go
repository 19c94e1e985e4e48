package soft

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/internal/ring"
	"github.com/ipoibd/ipoibd/internal/roce"
	"github.com/ipoibd/ipoibd/internal/underlay"
)

// loopLink keeps packets for the engine's own address off the network, as a card
// does, so they arrive even where `lo` is down. Congestion windows and send
// queues bound what it holds.
type loopLink struct {
	underlay.Link
	self    netip.Addr
	data    []byte
	lengths ring.Ring[int]
	read    int // offset in data of the first packet not yet received
}

func (l *loopLink) pending() bool { return l.lengths.Len() > 0 }

func (l *loopLink) Send(dst netip.Addr, h *roce.Header, payload []byte) {
	if dst != l.self {
		l.Link.Send(dst, h, payload)
		return
	}
	start := len(l.data)
	l.data = append(h.Append(l.data, len(payload)), payload...)
	l.data = append(l.data, "\x00\x00\x00"[:roce.Pad(len(payload))]...)
	l.lengths.Push(len(l.data) - start)
}

func (l *loopLink) Receive(now time.Time, p *underlay.Packet) bool {
	if l.read > len(l.data)/2 {
		l.data, l.read = append(l.data[:0], l.data[l.read:]...), 0
	}
	if !l.pending() {
		return l.Link.Receive(now, p)
	}
	n := l.lengths.Pop()
	*p = underlay.Packet{Src: l.self, Dst: l.self, Data: l.data[l.read:][:n]}
	l.read += n
	return true
}
