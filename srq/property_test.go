package srq

import (
	"testing"
	"time"

	"pgregory.net/rapid"
)

func drawRig(t *rapid.T, policies ...Policy) *rig {
	slots := rapid.SampledFrom([]int{1, 33, 300, 1000, 4096}).Draw(t, "limit")
	return newRig(t, rapid.SampledFrom(orders).Draw(t, "order"), rapid.Bool().Draw(t, "slow"), Config{
		Policy:      rapid.SampledFrom(policies).Draw(t, "policy"),
		Size:        min(rapid.SampledFrom([]int{1, 2, 16, 100, 256}).Draw(t, "size"), slots),
		MemoryLimit: int64(slots) * SlotSize,
	})
}

// audit checks the running totals against a count from scratch, and the Queue against the device.
func (r *rig) audit() {
	r.t.Helper()
	var open int64
	var slots [stages]int64
	var lengths [stages]int
	var totals [stages]share
	for key, f := range r.ledger.flows {
		s := f.shareAt(f.stage)
		if f.key != key || s.open < 0 || s.slots < 0 {
			r.t.Fatalf("bad flow %+v", f)
		}
		open += s.open
		slots[f.stage] += s.slots
		lengths[f.stage]++
		totals[f.stage].add(s, 1)
	}
	for st, list := range r.ledger.lists {
		if list.total != totals[st] {
			r.t.Fatalf("list %d has a total of %+v, and its flows %+v", st, list.total, totals[st])
		}
		for f := list.oldest; f != nil; f = f.newer {
			lengths[st]--
			if f.newer != nil && f.newer.since.Before(f.since) {
				r.t.Fatalf("list %d is out of order", st)
			}
		}
	}
	owned := 0
	for _, f := range r.ledger.peers {
		for ; f != nil; f = f.nextPeer {
			owned++
		}
	}
	if lengths != [stages]int{} || owned != len(r.ledger.flows) {
		r.t.Fatalf("the lists differ from the table: %v; peers own %d of %d", lengths, owned, len(r.ledger.flows))
	}

	s := r.Stats()
	target := min(int64(s.Floor)+slots[active]+slots[idle]+min(slots[tentative], tentativeSlots), s.MemoryLimitBytes/SlotSize)
	if s.Policy == Fixed {
		target = int64(r.cfg.Size)
	}
	if int64(s.Target) != target || s.OpenWindowBytes != open || s.UncoveredBytes > open {
		r.t.Fatalf("got %+v, want target %d and %d bytes open", s, target, open)
	}
	if s.MemoryBytes != r.dev.memory || s.MemoryBytes > s.MemoryLimitBytes || r.pool.InUse() != s.Posted {
		r.t.Fatalf("got %+v, with %d bytes on the device and %d slots out", s, r.dev.memory, r.pool.InUse())
	}
}

// finish lets everything expire, and checks that every slot has come back.
func (r *rig) finish() {
	r.t.Helper()
	r.wait(lifetime[active] + lifetime[idle] + time.Minute)
	r.audit()
	if r.dev.order != newestFirst {
		r.expectRest()
	}
	if len(r.dev.buffers) != r.cfg.Size || len(r.ledger.flows)+len(r.ledger.peers) > 0 || !r.Deadline().IsZero() {
		r.t.Fatalf("in the end: %+v, with deadline %v", r.Stats(), r.Deadline())
	}
}

var pauses = rapid.SampledFrom([]time.Duration{time.Millisecond, 700 * time.Millisecond, 2 * time.Second, 6 * time.Second})

// Well-behaved connections: the ledger agrees with their ends, and covers each window before it is announced.
func TestWindowsAreCovered(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := drawRig(t, Windows, Windows, Fixed)
		var conns [6]*conn
		with := func(f func(*rapid.T, *conn) (over bool)) func(*rapid.T) {
			return func(t *rapid.T) {
				n := rapid.IntRange(0, len(conns)-1).Draw(t, "conn")
				if conns[n] == nil {
					c := r.conn(n)
					c.theirs, c.scale = -rapid.Uint32().Draw(t, "isn"), rapid.IntRange(0, 10).Draw(t, "scale")
					if conns[n] = c; rapid.Bool().Draw(t, "dial") {
						c.dial(rapid.IntRange(noScale, 2).Draw(t, "peer's scale"))
					} else {
						c.accept()
					}
				}
				if f(t, conns[n]) {
					conns[n] = nil
				}
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"announce": with(func(t *rapid.T, c *conn) bool {
				if !c.announce(rapid.Uint16().Draw(t, "window")) {
					for r.Growing() {
						r.dev.finishJob(0)
					}
				}
				if need := r.cfg.Size + slotsFor(c.open(), testMSS); c.open() > 0 && len(r.dev.buffers) < min(max(need, r.target), r.depth) {
					t.Fatalf("%d bytes announced with %d buffers posted: %+v", c.open(), len(r.dev.buffers), r.Stats())
				}
				return false
			}),
			"receive": with(func(t *rapid.T, c *conn) bool {
				for range rapid.IntRange(1, 5).Draw(t, "segments") {
					if n := min(c.open(), rapid.Int64Range(1, 65000).Draw(t, "length")); n > 0 {
						c.receive(int(n))
					}
				}
				return false
			}),
			"half-close": with(func(_ *rapid.T, c *conn) bool {
				if !c.peerClosed {
					c.peerFIN()
				}
				return false
			}),
			"close": with(func(t *rapid.T, c *conn) bool {
				if rapid.Bool().Draw(t, "reset") {
					c.peer(header{flags: flagRST})
				} else if c.hostFIN(100); !c.peerClosed {
					c.peerFIN()
				}
				return true
			}),
			"census": func(*rapid.T) {
				var live []*conn
				for _, c := range conns {
					if c != nil {
						live = append(live, c)
					}
				}
				r.census(live...)()
			},
			"wait": func(t *rapid.T) { r.wait(pauses.Draw(t, "pause")) },
			"": func(t *rapid.T) {
				r.audit()
				var open int64
				for _, c := range conns {
					if c != nil {
						open += c.open()
					}
				}
				if got := r.Stats().OpenWindowBytes; got != open {
					t.Fatalf("%d bytes open, but the connections have %d", got, open)
				}
			},
		})
		r.finish()
	})
}

// Any segments at all, on a device that stalls and fails: the books still balance.
func TestAnythingGoes(t *testing.T) {
	numbers := rapid.OneOf(rapid.Uint32Range(0, 3), rapid.Just[uint32](minusOne), rapid.Uint32())
	rapid.Check(t, func(t *rapid.T) {
		r := drawRig(t, Windows, Clamp, Fixed)
		d := r.dev
		faults := []*bool{&d.failAlloc, &d.failCreate, &d.failConnect, &d.failSend, &d.failPost}
		someConn := func(t *rapid.T) *conn { return r.conn(rapid.IntRange(0, 2).Draw(t, "conn")) }
		somePeer := func(t *rapid.T) Peer { return Peer(rapid.IntRange(-1, 2).Draw(t, "peer")) }
		someHeader := func(t *rapid.T) header {
			return header{
				flags: rapid.SampledFrom([]tcpFlags{flagACK, flagACK, flagSYN, flagSYN | flagACK, flagFIN | flagACK, flagRST, 0, 0xff}).Draw(t, "flags"),
				seq:   numbers.Draw(t, "seq"), ack: numbers.Draw(t, "ack"),
				window: rapid.Uint16().Draw(t, "window"), length: rapid.IntRange(0, 3).Draw(t, "length"),
				options: offer(rapid.Uint16().Draw(t, "mss"), rapid.IntRange(noScale, 15).Draw(t, "scale")),
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"out": func(t *rapid.T) { r.Outbound(r.now, somePeer(t), someConn(t).hostPacket(someHeader(t))) },
			"in":  func(t *rapid.T) { r.arrive(someConn(t).peerPacket(someHeader(t))); r.poll() },
			"flood": func(t *rapid.T) {
				for range rapid.IntRange(1, 500).Draw(t, "n") {
					r.arrive(udpPacket)
				}
			},
			"census": func(t *rapid.T) {
				s := someConn(t).socket()
				s.Edge, s.MSS, s.Scale = s.Edge+numbers.Draw(t, "window"), rapid.Uint16().Draw(t, "mss"), rapid.Uint8().Draw(t, "scale")
				r.ApplyCensus(r.now, r.now.Add(-pauses.Draw(t, "age")), []Socket{s}, allOurs)
			},
			"job": func(*rapid.T) {
				if len(d.jobs) > 0 {
					d.finishJob(d.rand.IntN(len(d.jobs)))
				}
			},
			"forget": func(t *rapid.T) { r.ForgetPeer(somePeer(t)) },
			"turn":   func(*rapid.T) { d.Flush(r.now); r.poll() },
			"tick":   func(t *rapid.T) { r.now = r.now.Add(pauses.Draw(t, "pause")); r.Tick(r.now) },
			"wait":   func(t *rapid.T) { r.wait(pauses.Draw(t, "pause")) },
			"fault":  func(t *rapid.T) { f := faults[rapid.IntRange(0, len(faults)-1).Draw(t, "fault")]; *f = !*f },
			"":       func(*rapid.T) { r.audit() },
		})
		for _, f := range faults {
			*f = false
		}
		r.finish()
	})
}
