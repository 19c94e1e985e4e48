package soft

import (
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/advice"
)

const (
	// enoughEchoes must be answered, while a large packet never is, to blame its size.
	enoughEchoes = 3
	// enoughStrikes in a row blame segmented sends. Then trialBytes are sent so again every trialEvery.
	enoughStrikes = 6
	trialBytes    = 32 << 10
	trialEvery    = 10 * time.Second
)

// watch tells two faults of the underlay from plain loss, by which packets go missing.
type watch struct {
	heard bool // an ACK has come

	// A path that drops large packets never delivers one, and yet carries echoes.
	proven  uint16 // the largest payload that has arrived
	echoing bool   // an echo is out
	echoes  int    // answered since the last progress

	// A strike is a packet of a segmented send that went missing, and then one as
	// large that arrived by itself. Any such packet that arrives clears them all.
	suspect bool
	size    uint16
	strikes int
	passed  bool // a packet of a trial has cleared them

	finding *advice.Finding
}

var _ advice.Source = (*rc)(nil)

// Advice implements [advice.Source].
func (q *rc) Advice() *advice.Finding {
	if f := q.watch.finding; f != nil {
		q.watch.finding = nil
		return f
	}
	if err := q.device.link.OffloadError(); err != nil {
		return &advice.Finding{Text: fmt.Sprintf("the kernel refuses UDP segmentation on %s (%v), so packets are sent one by one, "+
			"which is slower: see whether `ethtool -k` shows tx-checksumming off, or IPsec is in the way", q.device.port.Name, err)}
	}
	return nil
}

func (w *watch) missed(t *transmission) {
	if t.bundled && !t.behind {
		w.suspect, w.size = true, t.size
	}
}

func (w *watch) arrived(t *transmission) {
	w.proven = max(w.proven, t.size)
	switch {
	case t.bundled:
		w.suspect, w.strikes = false, 0
		w.passed = w.passed || t.trial
	case w.suspect && t.size >= w.size:
		w.suspect = false
		w.strikes++
	}
}

func (w *watch) answered() {
	w.heard = true
	if w.echoing {
		w.echoing = false
		w.echoes++
	}
}

func (q *rc) checkOffload(now time.Time) {
	w, link := &q.watch, q.device.link
	if w.passed {
		w.passed = false
		delete(link.singly, q.peer)
	}
	if w.strikes < enoughStrikes {
		return
	}
	w.strikes = 0
	if link.sendsSingly(q.peer) {
		return // they were trials
	}
	link.unbundle(now, q.peer)
	q.watch.finding = &advice.Finding{Text: fmt.Sprintf("single packets reach the peer and segmented sends do not, so it gets them one by one, "+
		"which is slower: try `ethtool -K %s tx-udp-segmentation off`", q.device.port.Name)}
}

// tryOffload sends new packets in one segmented send, if a trial of those is due, and returns its cost. It may overfill the
// window. Single packets must be ready to follow, which show its loss within a round trip and without a timeout.
func (q *rc) tryOffload(now time.Time, at time.Duration) (cost int) {
	link, packets := q.device.link, trialBytes/q.mtu
	if !link.sendsSingly(q.peer) || !now.After(link.singly[q.peer]) || q.rnr != flowing || !q.canTransmit() || q.flight.count[lost] > 0 ||
		q.tail.Sub(q.high) < packets+reorderPackets || q.window.size < 2*packets || q.flight.Len()+2*packets > maxAhead {
		return 0
	}
	delete(link.singly, q.peer)
	for range packets {
		cost += q.emit(at, q.flight.Len(), false)
		q.device.lastSent.trial = true
	}
	link.unbundle(now, q.peer)
	return cost
}

// unproven reports whether the oldest packet may be too large for the path.
func (q *rc) unproven() bool {
	return int(q.flight.At(0).size) > max(int(q.watch.proven), verbs.MTU256.Bytes())
}

// echo follows a probe of unproven size with an empty duplicate, which a responder
// acknowledges and does not deliver. A peer that is frozen or gone answers neither.
func (q *rc) echo() {
	if q.toEngine() && q.rtt.backoffs > 0 && q.unproven() {
		h := q.header(roce.SendOnly, q.unacked.Add(-1))
		h.AckReq, q.watch.echoing = true, true
		q.device.link.SendAlone(q.peer, h, nil)
	}
}

// checkBlackHole is called when the retries have run out.
func (q *rc) checkBlackHole() {
	if q.watch.echoes >= enoughEchoes && q.unproven() {
		q.lowerPathMTU("small packets reach the peer, but the network silently drops those")
	}
}

// refusedByKernel is called at each timeout, and reports whether the oldest packet
// cannot leave this host. What the first timeout learns may be stale, and is not used.
func (q *rc) refusedByKernel() bool {
	refused, size := q.device.link.TooLarge(q.peer), int(q.flight.At(0).size)
	if refused == 0 || size < refused || size <= verbs.MTU256.Bytes() || q.rtt.backoffs == 0 && q.retries > 0 {
		return false
	}
	q.lowerPathMTU("the kernel knows the route to the peer to be too narrow for packets")
	return true
}

// lowerPathMTU advises a path MTU below the oldest packet. It skips 2048: a hop that
// takes no jumbo frames most often has an MTU of 1500, and each step costs a connection.
func (q *rc) lowerPathMTU(fault string) {
	size, mtu := int(q.flight.At(0).size), verbs.MTU1024
	for mtu.Bytes() >= size {
		mtu--
	}
	q.watch.finding = &advice.Finding{PathMTU: mtu, Text: fmt.Sprintf("%s with %d bytes of payload, so the path MTU is now %v: "+
		"give every hop an MTU of at least %d, or lower that of %s to the path's", fault, size, mtu, q.mtu+linkOverhead, q.device.port.Name)}
}
