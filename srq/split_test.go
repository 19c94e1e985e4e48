package srq

import (
	"cmp"
	"net/netip"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func newParts(t fataler, slow bool, cfg Config, n int) (parts []*rig) {
	for _, c := range cfg.Split(n) {
		parts = append(parts, newRig(t, oldestFirst, slow, c))
	}
	return parts
}

func sumOf(parts []*rig) Stats {
	var all []Stats
	for _, p := range parts {
		all = append(all, p.Stats())
	}
	return Sum(all)
}

func TestSizesAreThoseOfAllPartsTogether(t *testing.T) {
	for _, c := range []struct {
		Config
		parts, posted int
	}{
		{Config{}, 1, DefaultSize},
		{Config{}, 2, 2 * DefaultSize},
		{Config{}, 16, 8 * DefaultSize},
		{Config{Size: 10}, 4, 40},
		{Config{Size: 3000}, 4, 3000},
		{Config{Policy: Fixed}, 4, DefaultSize},
		{Config{Policy: Fixed, Size: 4}, 4, 4},
		{Config{MemoryLimit: 1 << 20}, 16, 16},
	} {
		s := sumOf(newParts(t, false, c.Config, c.parts))
		if s.Posted != c.posted || s.Target != c.posted || s.Floor != c.posted || s.MemoryLimitBytes != cmp.Or(c.MemoryLimit, DefaultMemoryLimit) {
			t.Errorf("%+v gives %+v", c, s)
		}
	}
}

func TestPartsKeepToTheLimitAndGiveBackWhatTheyBorrow(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		cfg := Config{
			Policy:      rapid.SampledFrom([]Policy{Windows, Credits, Clamp, Fixed}).Draw(t, "policy"),
			MemoryLimit: int64(rapid.IntRange(1, 2048).Draw(t, "slots")) * SlotSize,
		}
		cfg.Size = rapid.IntRange(0, min(cfg.limit(), 300)).Draw(t, "size")
		parts := newParts(t, rapid.Bool().Draw(t, "slow"), cfg, min(1<<rapid.IntRange(0, 4).Draw(t, "log of parts"), cfg.MaxParts()))
		anyPart := func(t *rapid.T) *rig { return parts[rapid.IntRange(0, len(parts)-1).Draw(t, "part")] }
		rest, flows := sumOf(parts), 0
		t.Repeat(map[string]func(*rapid.T){
			"open a window": func(t *rapid.T) {
				p := anyPart(t)
				p.settle()
				flows++
				p.conn(flows).accept().announce(rapid.Uint16().Draw(t, "KiB"))
			},
			"forget": func(t *rapid.T) { anyPart(t).ForgetPeer(1) },
			"wait": func(t *rapid.T) {
				anyPart(t).wait(rapid.SampledFrom([]time.Duration{0, 4 * time.Second}).Draw(t, "for"))
			},
			"fail or recover": func(t *rapid.T) {
				d := anyPart(t).dev
				d.failAlloc = !d.failAlloc
			},
			"": func(t *rapid.T) {
				var memory int64
				for _, p := range parts {
					memory += p.dev.memory
				}
				if s := sumOf(parts); memory > cfg.MemoryLimit || s.MemoryBytes != memory || s.Target > cfg.limit() {
					t.Fatalf("%d bytes are allocated: %+v", memory, s)
				}
			},
		})
		for _, p := range parts {
			p.dev.failAlloc = false
			p.ForgetPeer(1)
			p.wait(2 * time.Minute)
		}
		if s := sumOf(parts); s.Posted != rest.Posted || s.Flows != 0 {
			t.Fatalf("it began with %+v, and ends with %+v", rest, s)
		}
		if c := parts[0].cfg; c.shared != nil && int(c.shared.Load()) != cfg.limit()-len(parts)*c.own {
			t.Fatalf("%d slots are to be had, beside %d for each", c.shared.Load(), c.own)
		}
	})
}

func TestAPartBorrowsAllButTheOthersOwn(t *testing.T) {
	const limit = 128 << 20
	parts := newParts(t, false, Config{Size: 128, MemoryLimit: limit}, 4)
	greedy, late := parts[0], parts[1]
	greedy.conn(0).accept().announce(65535)
	late.conn(1).accept().announce(65535)
	if a, b := greedy.Stats(), late.Stats(); a.MemoryBytes != limit/8*5 || b.MemoryBytes != limit/8 || b.UncoveredBytes == 0 || late.Growing() {
		t.Fatalf("the first has %+v, and the second %+v", a, b)
	}
	greedy.ForgetPeer(1)
	greedy.wait(10 * time.Second)
	late.wait(time.Second)
	if s := late.Stats(); s.MemoryBytes != limit/8*5 {
		t.Errorf("once the first needs no more, the second has %+v", s)
	}
}

func everyFlow(_, _ netip.AddrPort) bool { return true }

func TestExportedFlowsGoOnInAnotherPart(t *testing.T) {
	parts := newParts(t, false, Config{}, 2)
	from, to := parts[0], parts[1]
	var conns []*conn
	for n := range 6 {
		conns = append(conns, from.conn(n).accept())
		conns[n].announce(1024)
	}
	before, stays := sumOf(parts), conns[0]
	if flows := from.Export(2, everyFlow); len(flows) > 0 {
		t.Fatalf("another peer has %d flows", len(flows))
	}
	to.Import(to.now, 1, from.Export(1, func(local, remote netip.AddrPort) bool { return local != stays.local || remote != stays.remote }))
	after, each := sumOf(parts), slotsFor(1<<20, halfMSS)
	from.expect(1<<20, each)
	to.expect(5<<20, 5*each)
	if s := to.Stats(); s.Posted != s.Target || after.Target != before.Target || after.Flows != 6 || to.ledger.all.Load() != 6 {
		t.Fatalf("%+v has become %+v", before, after)
	}

	moved := conns[1]
	moved.r = to
	moved.announce(2048)
	to.expect(6<<20, 4*each+slotsFor(2<<20, halfMSS))
	to.ForgetPeer(1)
	to.expect(0, 0)
}

func TestImportGivesItsScaleToAFlowThatCameFirst(t *testing.T) {
	parts := newParts(t, false, Config{}, 2)
	from, to := parts[0], parts[1]
	c := from.conn(0).accept()
	c.announce(1024)
	c.r = to
	c.announce(4096)
	to.Import(to.now, 1, from.Export(1, everyFlow))
	if s := sumOf(parts); s.Flows != 1 || s.OpenWindowBytes != 4<<20 || s.UncoveredBytes != 0 {
		t.Errorf("got %+v", s)
	}
}

func TestCloseGivesAllBackAtAnyMoment(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := newRig(t, rapid.SampledFrom(orders).Draw(t, "order"), rapid.Bool().Draw(t, "slow"), Config{})
		r.conn(0).accept().announce(rapid.Uint16().Draw(t, "KiB"))
		if rapid.Bool().Draw(t, "shrinking") {
			r.settle()
			r.ForgetPeer(1)
		}
		for range rapid.IntRange(0, 30).Draw(t, "steps") {
			switch rapid.IntRange(0, 2).Draw(t, "step") {
			case 0:
				r.now = r.now.Add(reviewPeriod)
				r.Tick(r.now)
			case 1:
				r.dev.Flush(r.now)
				r.poll()
			default:
				r.dev.finishJobs()
			}
		}
		closed := 0
		r.Close(func() { closed++ })
		r.settle()
		open := slices.ContainsFunc(r.dev.qps, func(qp *fakeRC) bool { return !qp.closed })
		if closed != 1 || r.dev.memory != 0 || len(r.dev.buffers) > 0 || open || !r.Deadline().IsZero() {
			t.Fatalf("closed %d times, with %d bytes and %d buffers; a QP is open: %t", closed, r.dev.memory, len(r.dev.buffers), open)
		}
	})
}
