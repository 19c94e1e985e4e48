package sa

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// Whatever befalls the subnet, the client keeps its bounds and its promises, and once
// the subnet is calm it comes to agree with the SA, with no event to help it.
func TestConvergesAfterAnything(t *testing.T) {
	const peers, groups, maxPaths = 24, 4, 20
	rapid.Check(t, func(t *rapid.T) {
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		r := newRig(t, Config{Rand: random, Notices: true, maxPaths: maxPaths})
		if rapid.Bool().Draw(t, "source") {
			r.UseSource(&fakeSource{takes: true})
		}
		links, wanted := []*Link{r.Open(r.now, broadcast), r.Open(r.now, broadcast)}, make([][]verbs.GID, 2)
		aLink, aPeer := rapid.IntRange(0, 1), rapid.Map(rapid.IntRange(0, peers-1), peer)
		aGroup := rapid.Map(rapid.IntRange(0, groups-1), mgid)
		anyGroup := rapid.OneOf(aGroup, rapid.Just(broadcast))

		t.Repeat(map[string]func(*rapid.T){
			"wait": func(t *rapid.T) {
				r.run(rapid.SampledFrom([]time.Duration{time.Millisecond, moment, time.Second, 11 * time.Second}).Draw(t, "time"))
			},
			"network": func(t *rapid.T) {
				loss := rapid.SampledFrom([]float64{0, 0.3, 1}).Draw(t, "loss")
				slowest := rapid.SampledFrom([]time.Duration{time.Millisecond, time.Second, 5 * time.Second}).Draw(t, "delay")
				r.delay = func() time.Duration {
					if random.Float64() < loss {
						return -1
					}
					return time.Duration(random.Int64N(int64(slowest)))
				}
			},
			"paths": func(t *rapid.T) {
				for n := range rapid.IntRange(1, peers).Draw(t, "peers") {
					_, _ = r.path(peer(n))
				}
			},
			"stale":  func(t *rapid.T) { r.Stale(r.now, aPeer.Draw(t, "peer")) },
			"supply": func(t *rapid.T) { key := aPeer.Draw(t, "peer"); r.Supply(r.now, key, r.sa.record(key)) },
			"move": func(t *rapid.T) {
				r.sa.lids[aPeer.Draw(t, "peer").DGID] = verbs.LID(rapid.IntRange(0, 3).Draw(t, "lid"))
			},
			"send": func(t *rapid.T) { _, _ = links[aLink.Draw(t, "link")].Group(r.now, anyGroup.Draw(t, "group")) },
			"listen": func(t *rapid.T) {
				i := aLink.Draw(t, "link")
				wanted[i] = rapid.SliceOfN(anyGroup, 0, groups).Draw(t, "groups")
				_ = links[i].SetGroups(r.now, wanted[i])
			},
			"reopen": func(t *rapid.T) {
				i := aLink.Draw(t, "link")
				links[i].Close(r.now)
				links[i], wanted[i] = r.Open(r.now, broadcast), nil
			},
			"kernel": func(t *rapid.T) {
				g := anyGroup.Draw(t, "group")
				r.kernel.Complete = rapid.Bool().Draw(t, "complete")
				if r.kernel.Groups[g] {
					r.kernelLeaves(g)
				} else {
					r.kernelJoins(g)
				}
			},
			"delete":     func(t *rapid.T) { delete(r.sa.groups, anyGroup.Draw(t, "group")) },
			"create":     func(t *rapid.T) { r.sa.create(anyGroup.Draw(t, "group"), verbs.MTU2048) },
			"restart":    func(*rapid.T) { r.sa.restart() },
			"reregister": func(*rapid.T) { r.Reregister(r.now) },
			"port": func(t *rapid.T) {
				r.sa.port.Active, r.sa.port.LID = rapid.IntRange(0, 3).Draw(t, "active") < 3, verbs.LID(rapid.IntRange(7, 8).Draw(t, "lid"))
				r.sa.port.PKeys = []verbs.PKey{rapid.SampledFrom([]verbs.PKey{0xffff, 0x7fff, 0x8001}).Draw(t, "pkey")}
				r.SetPort(r.now, r.sa.port)
			},
			"notice": func(t *rapid.T) {
				r.report(rapid.SampledFrom([]samad.Notice{
					samad.GIDNotice(samad.TrapOutOfService, aPeer.Draw(t, "peer").DGID),
					samad.GIDNotice(samad.TrapGroupCreated, anyGroup.Draw(t, "created")),
					samad.GIDNotice(samad.TrapGroupDeleted, anyGroup.Draw(t, "deleted")),
					samad.UnPath{Mask: samad.UnPathMask(rapid.IntRange(0, 3).Draw(t, "mask")), SLID: 7, DLID: 1}.Notice(),
				}).Draw(t, "notice"))
			},
			"": func(*rapid.T) { r.checkBounds() },
		})

		r.delay = prompt
		r.sa.port.Active, r.sa.port.PKeys = true, []verbs.PKey{0xffff}
		r.SetPort(r.now, r.sa.port)
		if r.sa.groups[broadcast] == nil {
			r.sa.create(broadcast, verbs.MTU2048)
		}
		r.run(time.Minute)

		equal(t, "waiters that were never told", len(r.waiting), 0)
		for trap := samad.TrapInService; trap <= samad.TrapUnPath; trap++ {
			equal(t, "subscribed", r.sa.subscribed[trap], r.source == nil || trap == samad.TrapUnPath)
		}
		for i, l := range links {
			for _, g := range []verbs.GID{broadcast, mgid(0), mgid(1), mgid(2), mgid(3)} {
				var mlid verbs.LID
				if g == broadcast || slices.Contains(wanted[i], g) {
					r.wantGroup(l, g, nil)
					equal(t, "membership", r.sa.state(g)&samad.FullMember, samad.FullMember)
					mlid = r.sa.groups[g].MLID
				}
				equal(t, "attached", r.attached[attachment{l, g}], mlid)
			}
		}
		for n := range peers {
			_, _ = r.path(peer(n))
			r.run(sourceTimeout + moment)
			p, _ := r.path(peer(n))
			equal(t, "LID", p.DLID, r.sa.lids[peer(n).DGID])
		}

		r.kernel.Complete = true
		r.Close(r.now)
		r.listKernel()
		r.run(time.Minute)
		equal(t, "what is left", [3]int{len(r.attached), len(r.inFlight), len(r.leaving)}, [3]int{})
		equal(t, "deadline", r.Deadline(), time.Time{})
	})
}

func (r *rig) checkBounds() {
	r.drain()
	equal(r.t, "requests in flight", len(r.inFlight), r.pathQueue.active+r.groupQueue.active)
	for _, l := range []*queue{&r.pathQueue, &r.groupQueue} {
		if l.active > maxInFlight || l.active < maxInFlight && l.waiting.Len() > 0 {
			r.t.Fatalf("a queue has %d in flight and %d waiting", l.active, l.waiting.Len())
		}
	}
	if n := len(r.paths.entries); n > r.cfg.maxPaths || n != r.paths.byUse.Len() {
		r.t.Fatalf("%d paths, %d in the order of use", n, r.paths.byUse.Len())
	}
}

// FuzzReceive changes the answers to a busy client's requests.
func FuzzReceive(f *testing.F) {
	busy := func(t failer) (*rig, *Link) {
		r := newRig(t, Config{Notices: true})
		l := r.up()
		r.subscriptions.renew(r.now)
		_ = l.SetGroups(r.now, []verbs.GID{mgid(1)})
		_, _ = l.Group(r.now, mgid(2))
		_, _ = r.path(peer(1))
		r.Stale(r.now, peer(2))
		r.drain()
		return r, l
	}
	r, _ := busy(f)
	for _, a := range r.answers {
		f.Add(a.mad[:])
	}
	for _, n := range []samad.Notice{samad.UnPath{}.Notice(), samad.GIDNotice(samad.TrapGroupDeleted, broadcast)} {
		m := samad.Request(mad.MethodReport, 0, n).MAD()
		f.Add(m[:])
	}
	f.Fuzz(func(t *testing.T, payload []byte) {
		r, l := busy(t)
		if err := r.fromSM(payload); err != nil && !errors.Is(err, ErrMalformed) && !errors.Is(err, ErrStray) {
			t.Fatal(err)
		}
		r.checkBounds()
		if p, err := r.path(peer(1)); err == nil && (!p.DLID.IsUnicast() || !p.MTU.Valid() || p.MTU > r.port.MTU) {
			t.Fatalf("took %+v", p)
		}
		r.run(time.Minute)
		r.wantGroup(l, mgid(1), nil)
		r.resolve(peer(1))
	})
}
