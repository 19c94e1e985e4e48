package rmpp

import (
	"encoding/binary"
	"math/rand/v2"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/base/timer"
)

type packet struct {
	to    int
	mad   mad.MAD
	timer timer.Timer[*packet]
}

// link joins two endpoints by a network that loses, repeats and delays MADs.
type link struct {
	ends         [2]*Endpoint[int]
	rand         *rand.Rand
	loss, repeat float64
	jitter       time.Duration

	now       time.Time
	inFlight  timer.Heap[*packet]
	sent      int
	delivered map[uint32][][]byte // by TID
}

func (l *link) carry(from int, m mad.MAD) {
	l.sent++
	if m[3]&responseBit == 0 {
		binary.BigEndian.PutUint32(m[8:], uint32(from+1)) // as the kernel does
	}
	for again := true; again; again = l.rand.Float64() < l.repeat {
		if l.rand.Float64() >= l.loss {
			p := &packet{to: 1 - from, mad: m}
			p.timer.Owner = p
			l.inFlight.Set(&p.timer, l.now.Add(time.Duration(l.sent)+time.Duration(l.rand.Int64N(int64(l.jitter)+1))))
		}
	}
}

// run goes on until nothing is left to happen.
func (l *link) run(t *rapid.T) {
	l.delivered = map[uint32][][]byte{}
	for !l.now.IsZero() {
		if l.now.Sub(start) > 2*lifetime+linger {
			t.Fatalf("still busy after %v", l.now.Sub(start))
		}
		if p, ok := l.inFlight.Expired(l.now); ok {
			if got, _ := l.ends[p.to].Receive(l.now, 1-p.to, p.mad[:]); got != nil {
				tid := binary.BigEndian.Uint32(got[12:])
				l.delivered[tid] = append(l.delivered[tid], got)
			}
		}
		var next time.Time
		for i, e := range l.ends {
			e.Tick(l.now)
			for _, m := range drain(e) {
				l.carry(i, m)
			}
			audit(t, e)
			next = timer.Earliest(next, e.Deadline())
		}
		l.now = timer.Earliest(next, l.inFlight.Deadline())
	}
}

// traffic starts a few messages each way, and returns them by TID.
func traffic(t *rapid.T, limits Limits) (*link, map[uint32][]byte) {
	l := &link{ends: [2]*Endpoint[int]{New[int](limits), New[int](limits)}, now: start}
	l.rand = rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
	sizes := rapid.OneOf(rapid.IntRange(0, 64000), rapid.SampledFrom([]int{0, 200, 216, 217, 65 * 200, 65 * 216, 65*216 + 1}))
	messages := map[uint32][]byte{}
	for tid := range rapid.Uint32Range(1, 4).Draw(t, "messages") {
		from := rapid.IntRange(0, 1).Draw(t, "from")
		m := message(rapid.SampledFrom([]mad.Class{classSA, classVendor}).Draw(t, "class"),
			rapid.SampledFrom([]mad.Method{getTable, tableResp}).Draw(t, "method"), uint64(tid), sizes.Draw(t, "size"))
		if m[3] == tableResp {
			binary.BigEndian.PutUint32(m[8:], uint32(2-from)) // as the request had it
		}
		if l.ends[from].Send(start, 1-from, m) == nil {
			messages[tid] = m
		}
	}
	return l, messages
}

func TestEveryMessageArrivesOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		l, messages := traffic(t, roomy)
		l.loss, l.repeat = rapid.Float64Range(0, 0.05).Draw(t, "loss"), rapid.Float64Range(0, 0.3).Draw(t, "repeat")
		l.jitter = time.Duration(rapid.Int64Range(0, int64(ackWait)).Draw(t, "jitter"))
		l.run(t)
		for tid, m := range messages {
			if got := l.delivered[tid]; len(got) != 1 || !same(got[0], m) {
				t.Fatalf("message %d arrived %d times, or changed", tid, len(got))
			}
		}
		if sent := l.ends[0].Stats().Sent + l.ends[1].Stats().Sent; sent != uint64(len(messages)) {
			t.Fatalf("%d of %d were acknowledged", sent, len(messages))
		}
	})
}

func TestFailureIsClean(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		l, messages := traffic(t, Limits{Message: 40000, Transfers: 3, Bytes: 70000})
		l.loss, l.repeat = rapid.Float64Range(0, 1).Draw(t, "loss"), rapid.Float64Range(0, 0.5).Draw(t, "repeat")
		l.jitter = time.Duration(rapid.Int64Range(0, int64(2*time.Second)).Draw(t, "jitter"))
		l.run(t)
		for tid, got := range l.delivered {
			if len(got) != 1 || !same(got[0], messages[tid]) {
				t.Fatalf("message %d arrived %d times, or changed", tid, len(got))
			}
		}
		if sent := l.ends[0].Stats().Sent + l.ends[1].Stats().Sent; sent > uint64(len(l.delivered)) {
			t.Fatalf("%d were acknowledged, but %d arrived", sent, len(l.delivered))
		}
		if n := len(l.ends[0].transfers) + len(l.ends[1].transfers); n != 0 {
			t.Fatalf("%d transfers are left", n)
		}
	})
}

func TestNothingIsRepeatedWithoutLoss(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		l, messages := traffic(t, roomy)
		most := 0
		for _, m := range messages {
			segments := len(m)/(mad.Len-dataAt(m)) + 1
			most += segments + segments/window + 3 // the first ACK, the last, and the one that answers that
		}
		if l.run(t); l.sent > most {
			t.Fatalf("sent %d MADs, want at most %d", l.sent, most)
		}
	})
}
