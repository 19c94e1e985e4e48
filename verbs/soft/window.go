package soft

import "github.com/ipoibd/ipoibd/verbs"

const (
	leastWindow      = 2
	firstWindowBytes = 128 << 10
	// leastPacketCost is what even a tiny packet takes of the receiver's burst.
	leastPacketCost = 1024
)

// window is a congestion window, in packets. RC expects a link that does not
// drop, and a UDP socket does, so the engine adds what TCP Reno has: slow start,
// one packet more each round trip, and halving on loss. It is the sender's own
// business, and nothing of it shows on the wire.
type window struct {
	size      int
	most      int // what the receiver's socket can hold
	threshold int // where slow start ends
	credit    int // packets acknowledged toward the next increase

	recovering bool
	recovery   verbs.PSN // losses before it belong to the last halving
}

func (w *window) init(burst, mtu int) {
	w.most = max(leastWindow, burst/max(mtu, leastPacketCost))
	w.size, w.threshold = min(w.most, firstWindowBytes/max(mtu, leastPacketCost)), w.most
}

// acknowledged takes note of n packets, of inFlight, which end before psn.
func (w *window) acknowledged(n, inFlight int, psn verbs.PSN) {
	w.recovering = w.recovering && psn.Sub(w.recovery) < 0
	switch {
	case 2*inFlight < w.size:
		// A window that is not used has not been tested.
	case w.size < w.threshold:
		w.size = min(w.size+n, w.threshold)
	default:
		w.credit += n
		if w.credit >= w.size {
			w.size, w.credit = min(w.size+1, w.most), 0
		}
	}
}

// lost halves the window, once for all the packets up to high.
func (w *window) lost(high verbs.PSN) {
	if w.recovering {
		return
	}
	w.recovering, w.recovery = true, high
	w.threshold = max(leastWindow, w.size/2)
	w.size, w.credit = w.threshold, 0
}

// timedOut starts again from the least. If only ACKs were lost or late, that
// spares resending what the next ACK will cover.
func (w *window) timedOut(high verbs.PSN) {
	w.lost(high)
	w.size = leastWindow
}
