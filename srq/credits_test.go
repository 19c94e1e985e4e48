package srq

import (
	"encoding/binary"
	"errors"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

// creditRig is two hosts' queues, and connections with credits from the first to the second.
type creditRig struct {
	t        fataler
	from, to *rig
	now      time.Time
	links    map[verbs.QPN]*creditLink
	lastQPN  verbs.QPN
}

// creditLink is one connection. What is on its way arrives in order, and only when the test says.
type creditLink struct {
	qpn     verbs.QPN
	sender  credit.Sender
	promise *Promise
	grantor *Grantor

	// Each way: the messages on the wire, and those that are in a buffer and not polled.
	wire, arrived [2][][]byte
	delivered     int
}

const forth, back = 0, 1

func countMessage(n int) []byte {
	return binary.BigEndian.AppendUint32([]byte{0x88, 0xb6, 0, 0}, uint32(n))
}

func newCreditRig(t fataler, o order, slow bool, cfg Config) *creditRig {
	cfg.Policy = Credits
	return &creditRig{t: t, from: newRig(t, o, slow, cfg), to: newRig(t, o, slow, cfg), now: epoch, links: map[verbs.QPN]*creditLink{}, lastQPN: 1 << 20}
}

func (r *creditRig) end(way int) *rig { return [...]*rig{forth: r.to, back: r.from}[way] }

func (r *creditRig) connect() *creditLink {
	r.lastQPN++
	l := &creditLink{qpn: r.lastQPN, sender: credit.NewSender(), promise: r.from.ExpectGrants(r.now), grantor: r.to.Grant(r.now, 1)}
	r.links[l.qpn] = l
	for _, end := range []*rig{r.from, r.to} {
		for end.Growing() {
			end.dev.finishJobs()
		}
	}
	return l
}

// lose ends a connection, with all that is on its wire.
func (r *creditRig) lose(l *creditLink) {
	r.poll(forth)
	r.poll(back)
	l.promise.Close()
	l.grantor.Close()
	delete(r.links, l.qpn)
}

// send sends as many of count messages as the credits allow.
func (r *creditRig) send(l *creditLink, count, size int, sparse bool) (sent int) {
	for ; sent < count && l.sender.May(sparse); sent++ {
		l.sender.Spend()
		l.promise.Wake(r.now)
		l.wire[forth] = append(l.wire[forth], arena[:size])
	}
	return sent
}

// carry lets messages take their buffers. One that finds none stays on the wire, as it does after an RNR NAK.
func (r *creditRig) carry(l *creditLink, way, count int) {
	for ; count > 0 && len(l.wire[way]) > 0 && r.end(way).dev.arrive(l.qpn, len(l.wire[way][0])); count-- {
		l.arrived[way], l.wire[way] = append(l.arrived[way], l.wire[way][0]), l.wire[way][1:]
	}
}

// poll is one host's turn.
func (r *creditRig) poll(way int) {
	end := r.end(way)
	var heard []*creditLink
	for len(end.dev.completions) > 0 {
		c := end.dev.completions[0]
		end.dev.completions = end.dev.completions[1:]
		l := r.links[c.QPN]
		if l == nil {
			end.Handle(r.now, c)
			continue
		}
		slot, _ := end.Take(c)
		message := l.arrived[way][0]
		l.arrived[way] = l.arrived[way][1:]
		var data bool
		var err error
		if way == forth {
			data, err = l.grantor.Received(r.now, message)
			heard = append(heard, l)
		} else {
			err = l.sender.Granted(r.now, message)
		}
		if err != nil {
			r.t.Fatalf("%v", err)
		}
		if data {
			l.delivered++
		}
		end.Release(r.now, slot)
	}
	for _, l := range heard {
		r.grant(l)
	}
	if at := end.Deadline(); !at.IsZero() && !at.After(r.now) {
		end.Tick(r.now)
	}
	end.dev.Flush(r.now)
}

func (r *creditRig) grant(l *creditLink) {
	if n := l.grantor.Next(r.now); n > 0 {
		l.wire[back] = append(l.wire[back], countMessage(n))
	}
}

func (r *creditRig) review(l *creditLink) {
	if n, send := l.sender.Review(r.now, true); send {
		l.wire[forth] = append(l.wire[forth], countMessage(n))
	}
}

// trip is one round trip of every connection.
func (r *creditRig) trip(took time.Duration) {
	for _, way := range []int{forth, back} {
		r.now = r.now.Add(took / 2)
		r.end(way).dev.finishJobs()
		for qpn := verbs.QPN(1 << 20); qpn <= r.lastQPN; qpn++ {
			if l := r.links[qpn]; l != nil {
				r.review(l)
				r.carry(l, way, 2*credit.Max)
			}
		}
		r.poll(way)
	}
}

// However the hosts stall, and whatever they send or lose: no message finds the queue empty while the first
// credits fit the memory, no sender waits for ever even if they do not, and all buffers come back.
func TestCreditsNeitherOverrunNorDeadlock(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var links [5]*creditLink
		const exact = len(links)*credit.Initial + spareSlots
		slots := rapid.SampledFrom([]int{1, 3, exact, 33, 100, 4096}).Draw(t, "limit")
		r := newCreditRig(t, rapid.SampledFrom(orders).Draw(t, "order"), rapid.Bool().Draw(t, "slow"), Config{Size: min(exact, slots), MemoryLimit: int64(slots) * SlotSize})
		for n := range links {
			links[n] = r.connect()
		}
		anyLink, anyWay, counts := rapid.IntRange(0, len(links)-1), rapid.IntRange(forth, back), rapid.SampledFrom([]int{1, 2, 7, 1000})
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				r.send(links[anyLink.Draw(t, "link")], counts.Draw(t, "count"), rapid.SampledFrom([]int{40, SlotSize}).Draw(t, "size"), rapid.Bool().Draw(t, "sparse"))
			},
			"carry": func(t *rapid.T) {
				r.carry(links[anyLink.Draw(t, "link")], anyWay.Draw(t, "way"), counts.Draw(t, "count"))
			},
			"poll": func(t *rapid.T) { r.poll(anyWay.Draw(t, "way")) },
			"speed up": func(t *rapid.T) {
				l := links[anyLink.Draw(t, "link")]
				for range rapid.IntRange(1, 12).Draw(t, "trips") {
					r.send(l, credit.Max, SlotSize, false)
					r.trip(10 * time.Microsecond)
				}
			},
			"open a window": func(t *rapid.T) {
				if l := links[anyLink.Draw(t, "link")]; l.grantor.Opened(r.now, counts.Draw(t, "window")) {
					r.grant(l)
				}
			},
			"time a grant": func(t *rapid.T) {
				links[anyLink.Draw(t, "link")].grantor.Acknowledged(r.now, r.now.Add(-pauses.Draw(t, "took")))
			},
			"return":        func(t *rapid.T) { r.review(links[anyLink.Draw(t, "link")]) },
			"wait":          func(t *rapid.T) { r.now = r.now.Add(pauses.Draw(t, "for")) },
			"finish set-up": func(t *rapid.T) { r.end(anyWay.Draw(t, "way")).dev.finishJobs() },
			"lose a QP": func(t *rapid.T) {
				n := anyLink.Draw(t, "link")
				r.lose(links[n])
				links[n] = r.connect()
			},
			"": func(t *rapid.T) {
				// All that the credits allow may arrive before either host has another turn.
				var may [2]int
				for _, l := range links {
					may[forth] += l.grantor.balance.Credits() - len(l.arrived[forth])
					may[back] += len(l.wire[back])
				}
				for way := range may {
					if d := r.end(way).dev; slots >= exact && (d.rnr > 0 || len(d.buffers) < may[way]) {
						t.Fatalf("way %d: %d RNR NAKs, and %d buffers for %d messages", way, d.rnr, len(d.buffers), may[way])
					}
				}
			},
		})

		for _, l := range links {
			want := l.delivered + 50
			for trips := 0; l.delivered < want; trips++ {
				if trips > 4*credit.Max*len(links) {
					t.Fatalf("a sender is stuck: %+v, %+v", l.sender, l.grantor)
				}
				r.send(l, 1, SlotSize, false)
				r.trip(100 * time.Microsecond)
			}
		}
		for range 4 * credit.Max {
			r.trip(20 * time.Millisecond)
		}
		if s := r.to.Stats(); slots >= exact && (s.Granted != 0 || s.Posted != exact) {
			t.Fatalf("idle connections hold %+v", s)
		}
		for _, l := range links {
			r.lose(l)
		}
		for _, end := range []*rig{r.from, r.to} {
			end.now = r.now
			end.wait(time.Minute)
			if s := end.Stats(); s.Posted != min(spareSlots, slots) || !end.Deadline().IsZero() {
				t.Fatalf("in the end: %+v, with deadline %v", s, end.Deadline())
			}
		}
	})
}

func TestGrantsGrowToFillALongPath(t *testing.T) {
	const trip = 40 * time.Millisecond
	r := newCreditRig(t, oldestFirst, true, Config{})
	l, sent := r.connect(), 0
	l.grantor.Acknowledged(r.now, r.now.Add(-trip))
	for range 25 {
		sent = r.send(l, 100, SlotSize, false)
		r.trip(trip)
	}
	if s := r.to.Stats(); sent != 100 || s.Target > 5*sent {
		t.Errorf("%d messages a round trip, with %+v", sent, s)
	}
}

func TestGrantsShareTheMemoryEqually(t *testing.T) {
	const slots, senders = 256, 4
	r := newCreditRig(t, oldestFirst, false, Config{Size: 32, MemoryLimit: slots * SlotSize})
	var links []*creditLink
	for range senders { // each finds the memory taken by those before it
		links = append(links, r.connect())
		links[len(links)-1].grantor.Acknowledged(r.now, r.now.Add(-time.Second))
		for range 50 {
			for _, l := range links {
				l.delivered = 0
				r.send(l, credit.Max, SlotSize, false)
			}
			r.trip(time.Millisecond)
		}
	}
	for n, l := range links {
		if l.delivered < slots/senders/2 || l.delivered > slots/senders {
			t.Errorf("sender %d has %d messages a round trip", n, l.delivered)
		}
	}
	if r.to.dev.rnr > 0 {
		t.Errorf("%d RNR NAKs", r.to.dev.rnr)
	}
}

func TestIdleConnectionsShareTheFloor(t *testing.T) {
	r := newCreditRig(t, oldestFirst, false, Config{Size: 32})
	for range 500 {
		r.connect()
	}
	r.to.wait(10 * time.Second)
	if s := r.to.Stats(); s.Posted != 32+spareSlots || s.Floor != 32 || s.Granted != 0 {
		t.Errorf("got %+v", s)
	}
}

func TestASenderBeyondItsCreditsIsFoundOut(t *testing.T) {
	for name, messages := range map[string][][]byte{
		"one message too many":     {arena[:9], arena[:9], arena[:9], arena[:9], arena[:9]},
		"a return of too many":     {countMessage(credit.Initial)},
		"a return of four billion": {countMessage(-1)},
	} {
		g := newCreditRig(t, oldestFirst, false, Config{}).connect().grantor
		for n, m := range messages {
			if _, err := g.Received(epoch, m); errors.Is(err, credit.ErrOverdrawn) != (n == len(messages)-1) {
				t.Errorf("%s: message %d: %v", name, n, err)
			}
		}
	}
}

func TestGrantsAreScantBesideASparseFlow(t *testing.T) {
	const bulk, other, trip = 1 << 26, 2 << 26, 100 * time.Microsecond
	r := newCreditRig(t, oldestFirst, false, Config{})
	l := r.connect()
	// grantWith returns the grant after three seconds of bulk at 10 Gb/s, with small packets of a flow among it.
	grantWith := func(flow uint32) int {
		for range 3 * time.Second / trip {
			l.grantor.Acknowledged(r.now, r.now.Add(-trip))
			l.grantor.Carried(r.now, bulk, SlotSize)
			l.grantor.Carried(r.now, flow, 100)
			if r.send(l, 2, SlotSize, false) != 2 && l.delivered > 1000 {
				t.Fatal("credits hold the flow back")
			}
			r.trip(trip)
		}
		return l.grantor.wanted
	}
	if alone, beside, again := grantWith(bulk), grantWith(other), grantWith(bulk); beside > 16 || alone < 3*beside || again != alone {
		t.Errorf("%d credits alone, %d beside another flow, and then %d", alone, beside, again)
	}
}
