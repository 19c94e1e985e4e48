package soft

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

// loopLink keeps packets for the engine's own QPs off the network, as a card
// does, so they arrive even where `lo` is down. Congestion windows and send
// queues bound what it holds.
type loopLink struct {
	underlay.Link
	self    netip.Addr
	index   int // of the queue
	data    []byte
	lengths ring.Ring[int]
	read    int // offset in data of the first packet not yet received

	// singly has the hosts that segmented sends do not reach, and when each is next due a trial.
	singly map[netip.Addr]time.Time
}

func (l *loopLink) pending() bool { return l.lengths.Len() > 0 }

// Send reports whether the packet shares a segmented send with the one before.
func (l *loopLink) Send(dst netip.Addr, h *roce.Header, payload []byte) (bundled bool) {
	if dst != l.self && !l.sendsSingly(dst) {
		l.Link.Send(dst, h, payload)
		return l.Bundled()
	}
	l.SendAlone(dst, h, payload)
	return false
}

func (l *loopLink) SendAlone(dst netip.Addr, h *roce.Header, payload []byte) {
	if dst != l.self || roce.QueueOf(h.DestQPN) != l.index {
		l.Link.SendAlone(dst, h, payload)
		return
	}
	start := len(l.data)
	l.data = append(h.Append(l.data, len(payload)), payload...)
	l.data = append(l.data, "\x00\x00\x00"[:roce.Pad(len(payload))]...)
	l.lengths.Push(len(l.data) - start)
}

func (l *loopLink) sendsSingly(dst netip.Addr) bool {
	return len(l.singly) > 0 && !l.singly[dst].IsZero()
}

// unbundle has packets for dst sent one by one, and puts off its next trial.
func (l *loopLink) unbundle(now time.Time, dst netip.Addr) {
	if l.singly == nil || len(l.singly) == maxQPs {
		l.singly = map[netip.Addr]time.Time{}
	}
	l.singly[dst] = now.Add(trialEvery)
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
