package soft

import (
	"sort"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// send is a message with its PSNs.
type send struct {
	id      uint64
	data    []byte
	first   verbs.PSN
	packets int
}

func (s *send) end() verbs.PSN { return s.first.Add(s.packets) }

// rnrPhase is where a requester stands after an RNR NAK.
type rnrPhase uint8

const (
	flowing rnrPhase = iota
	waiting          // the timer is the RNR timer, and nothing is sent
	probing          // one packet asks again, since all behind a refused one are lost
)

// backlogBytes wait behind a full window, for when it opens before a message has completed.
const backlogBytes = 64 << 10

// requester is the sending half of an RC QP. It sends what the completer has
// marked as lost, oldest first, and then what is new.
type requester struct {
	sends ring.Ring[send]
	depth int

	unacked verbs.PSN // the oldest not acknowledged
	high    verbs.PSN // the first never transmitted
	tail    verbs.PSN // the first of the next message posted
	cursor  int       // index in sends of the message that holds high
	flight  flight    // from unacked to high
	unasked int       // packets transmitted since the last that asked for an ACK
	inTurn  bool      // is in Device.sending

	retries, rnrRetries verbs.Retries // left before the QP fails
	rnr                 rnrPhase
	probeOwed           bool
	timeoutAt           time.Time // while there is a flight, timer is set for this, an early probe or the end of an RNR wait
	timer, pacer        timer.Timer[*rc]
	window              window
	epoch               time.Time // the first transmission, from which the QP's clock counts
	rtt                 rttEstimator
	watch               watch
}

func (q *rc) PostSend(id uint64, b verbs.Buffer) error {
	switch {
	case q.state == created || q.state == closed:
		return verbs.ErrNotReady
	case q.state == failed:
		q.report(verbs.Sent, id, verbs.Flushed)
		return nil
	case q.sends.Len() == q.depth:
		return verbs.ErrQueueFull
	}
	s := send{id: id, data: b.Data, first: q.tail, packets: max(1, (len(b.Data)+q.mtu-1)/q.mtu)}
	q.sends.Push(s)
	q.tail = s.end()
	q.schedule()
	return nil
}

// Backlogged implements [advice.Source].
func (q *rc) Backlogged() bool {
	enough := q.window.size + backlogBytes/q.mtu
	if q.window.loss > 0 {
		enough += q.window.size // nothing completes while a gap is being filled
	}
	return q.state == connected && q.tail.Sub(q.unacked)-q.flight.count[held] >= enough
}

// room returns how many more packets may be in flight.
func (q *rc) room() int {
	switch q.rnr {
	case waiting:
		return 0
	case probing:
		return 1 - q.flight.count[outstanding]
	default:
		return q.window.size - q.flight.count[outstanding]
	}
}

func (q *rc) canTransmit() bool {
	hasNew := q.high != q.tail && q.flight.Len() < maxAhead
	return (hasNew || q.flight.count[lost] > 0) && q.room() > 0
}

// schedule gives the QP a turn in Flush, if it can use one.
func (q *rc) schedule() {
	if !q.inTurn && q.state == connected && (q.probeOwed || q.canTransmit() && !q.pacer.Running()) {
		q.inTurn = true
		q.device.sending.Push(q)
	}
}

// transmit sends for one turn, and returns its cost in bytes.
func (q *rc) transmit(now time.Time) (cost int) {
	if q.state != connected {
		return 0
	}
	if q.epoch.IsZero() {
		q.epoch = now
	}
	at, w := now.Sub(q.epoch), &q.window
	if q.flight.Len() == 0 && at-q.flight.newest.at > restartAfter+q.rtt.smoothed {
		w.restart()
		q.rtt.minRTT = 0
	}
	if q.probeOwed {
		// The wait for an answer starts when the probe leaves, which on a busy host can be much later.
		cost = q.probe(at)
		if cost > 0 && q.rtt.backoffs > 0 {
			q.await(now)
		}
	}
	w.wake(at, q.rtt.minRTT)
	cost += q.tryOffload(now, at)
	for cost < turnBytes && q.canTransmit() {
		if w.due > at {
			q.device.paced.Set(&q.pacer, q.epoch.Add(w.due+paceStep))
			break
		}
		w.due += w.gap(q.rtt.minRTT)
		cost += max(q.emit(at, q.flight.next(), false), minCost)
	}
	w.waiting = q.canTransmit()
	if cost > 0 && !q.timer.Running() {
		q.await(now)
	}
	return cost
}

// emit transmits packet i of the flight, and returns the size of its payload.
func (q *rc) emit(at time.Duration, i int, probe bool) int {
	psn, place := q.unacked.Add(i), q.cursor
	if psn != q.high {
		place = sort.Search(q.cursor, func(n int) bool { return q.sends.At(n).end().Sub(psn) > 0 })
	}
	s := q.sends.At(place)
	index := psn.Sub(s.first)
	last, payload := index == s.packets-1, s.data[index*q.mtu:min((index+1)*q.mtu, len(s.data))]
	if psn != q.high {
		q.device.retransmits++
	} else {
		q.high = psn.Add(1)
		if last {
			q.cursor++
		}
	}
	t := q.flight.sent(i, at, len(payload))

	h := q.header(roce.SendOpcode(index == 0, last), psn)
	h.Class = h.Class.With(q.ecn.forData(t.resent))
	q.unasked++
	h.AckReq = last || probe || !q.canTransmit() || q.unasked >= q.window.askEvery(q.rtt.minRTT >= paceBurst)
	if h.AckReq {
		q.unasked = 0
	}
	if probe {
		q.device.link.SendAlone(q.peer, h, payload)
		q.device.lastSent = nil
	} else {
		t.bundled = q.device.link.Send(q.peer, h, payload)
		q.device.lastSent = t
	}
	return len(payload)
}

// probe follows silence. It sends the oldest packet and the newest again, which
// any responder must answer: the first fills the gap that it may have reported
// already, and the second draws an ACK or shows the next gap. Nothing is taken
// for lost until then, so a peer that was only slow costs two packets.
func (q *rc) probe(at time.Duration) (cost int) {
	q.probeOwed = false
	if q.flight.Len() == 0 || q.rnr == waiting {
		return 0
	}
	last := q.flight.lastFlying()
	if q.rtt.backoffs > 0 { // an early probe is too often needless to be evidence
		q.watch.missed(q.flight.At(0))
		q.watch.missed(q.flight.At(last))
	}
	q.emit(at, 0, true)
	if last > 0 {
		q.emit(at, last, true)
	}
	q.echo()
	if q.rtt.smoothed == 0 && q.rtt.backoffs == 0 {
		q.window.blind = q.flight.serial // the path may be long after all
	}
	return 2 * q.mtu
}

// await starts the ACK timeout.
func (q *rc) await(now time.Time) {
	wait := q.rtt.timeout()
	if q.rtt.backoffs >= initialWindowBackoffs && !q.watch.heard && q.flight.Len() >= q.window.size {
		wait = max(wait, initialWindowTimeout)
	}
	wait = max(wait, min(wait<<q.waits, maxQueuedWait))
	q.timeoutAt = now.Add(wait)
	q.arm(now)
}

// arm sets the timer. Where packets have been lost of late, silence more likely
// means another loss than a slow peer, so probes that cost no retry come first.
// They do too while only the handshake speaks for a long timeout, since that may have met a host that stood still.
func (q *rc) arm(now time.Time) {
	at := q.timeoutAt
	if q.rtt.backoffs == 0 && (q.window.loss > 0 || q.rtt.smoothed == 0) {
		wait := q.rtt.probeWait()
		if q.flight.Len() == 1 && q.sends.At(0).packets == 1 {
			wait += ackDelay
		}
		at = timer.Earliest(at, now.Add(wait))
	}
	q.device.timers.Set(&q.timer, at)
}
