//go:build soak

package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	cutEvery = 200 * time.Millisecond
	// A spell has up to maxTogether faults, and lasts up to maxSpell. TCP doubles its wait at each loss, so over
	// any link it may go on waiting for as long as an outage has lasted. A longer spell would measure that.
	maxTogether = 4
	maxSpell    = 2 * time.Second
)

func between(r *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(r.Int64N(int64(most-least)))
}

// blow is a fault on a host.
type blow struct {
	fault
	*node
}

// timesTold returns how often a log has the most frequent reason, among the lines of the first interface that have a text.
func timesTold(log, text string) (most int) {
	times := map[string]int{}
	for line := range strings.Lines(log) {
		if _, reason, _ := strings.Cut(line, "reason="); strings.Contains(line, text) && !strings.Contains(line, "interface=second") {
			times[reason]++
			most = max(most, times[reason])
		}
	}
	return most
}

// spell deals blows together, and ends them after d. It returns when every flow has moved again, or patience is out.
func (l *load) spell(blows []blow, d time.Duration, r *rand.Rand, patience time.Duration) {
	var names []string
	logged := map[*node]int{}
	for _, b := range blows {
		b.count()
		names, logged[b.node] = append(names, b.name+" on "+b.node.name), len(b.daemon.Output())
	}
	// Another fault of the same host may keep its daemon from seeing this one, or be the better reason.
	telling := slices.DeleteFunc(slices.Clone(blows), func(b blow) bool {
		return b.says == "" || b.seldom && strings.Contains(b.daemon.Output(), b.says) ||
			slices.ContainsFunc(blows, func(o blow) bool { return o.node == b.node && o.part != b.part })
	})
	told := func(b blow) int { return timesTold(b.daemon.Output()[logged[b.node]:], b.says) }

	began, spell := time.Now(), strings.Join(names, ", ")
	l.excuse(blows, spell)
	var ends []func()
	for _, b := range blows {
		ends = append(ends, b.begin(b.node, r))
	}
	await(time.Now().Add(time.Duration(*slack)*maxPause), func() bool { return !slices.ContainsFunc(telling, func(b blow) bool { return told(b) == 0 }) })
	time.Sleep(time.Until(began.Add(d)))
	for _, end := range ends {
		end()
	}
	ended := l.endExcuses(blows)

	stuck, last := l.awaitProgress(patience)
	for _, f := range stuck {
		l.fail(progress, fmt.Errorf("%s has not moved since %s", f.name, spell))
	}
	for _, b := range telling {
		if lines := told(b); lines != 1 {
			l.fail(reasons, fmt.Errorf("after %s, %s has logged %q %d times", b.name, b.node.name, b.says, lines))
		}
		l.reasons++
	}
	l.t.Logf("%s for %.1f s; %s was the last to move, %.1f s later", spell, ended.Sub(began).Seconds(), last, time.Since(ended).Seconds())
}

// dealer hands out each kind of fault in turn, so that even a short run has many.
type dealer struct {
	*site
	random *rand.Rand
	deck   []fault
	counts map[string]int
}

func (d *dealer) deal() (blows []blow) {
	for range 1 + d.random.IntN(maxTogether) {
		if len(d.deck) == 0 {
			d.deck = slices.Clone(d.faults)
			d.random.Shuffle(len(d.deck), func(i, j int) { d.deck[i], d.deck[j] = d.deck[j], d.deck[i] })
		}
		f := d.deck[0]
		victims := slices.DeleteFunc(slices.Clone(d.nodes), func(n *node) bool {
			return f.fatal && n.profile.steady || slices.ContainsFunc(blows, func(b blow) bool { return b.node == n && b.part == f.part })
		})
		blows, d.deck = append(blows, blow{f, victims[d.random.IntN(len(victims))]}), d.deck[1:]
		d.counts[f.name]++
	}
	return blows
}

// cut drops the RC packets of one host after another, for a moment each, and returns how often. That excuses no pause.
func (s *site) cut(ctx context.Context, r *rand.Rand) (cuts int) {
	for tick := time.Tick(cutEvery); ctx.Err() == nil; <-tick {
		n, d := s.nodes[r.IntN(len(s.nodes))], between(r, 40*time.Millisecond, cutEvery)
		if err := n.nft(fmt.Sprintf("add element netdev soak cut { 4791 timeout %dms }", d.Milliseconds())); err != nil {
			s.t.Error(err)
			break
		}
		cuts++
	}
	return cuts
}

// harass has one spell follow another, amid cuts. It ends after d, or once the traffic is not sound, and returns the faults' counts.
func (l *load) harass(seed uint64, d, patience time.Duration) string {
	ctx, cancel := context.WithTimeout(l.t.Context(), d)
	var cutting sync.WaitGroup
	defer cutting.Wait()
	defer cancel()
	cuts := 0
	cutting.Go(func() { cuts = l.cut(ctx, rand.New(rand.NewPCG(seed, 1))) })

	r := rand.New(rand.NewPCG(seed, 2))
	dealer := dealer{site: l.site, random: r, counts: map[string]int{}}
	for ctx.Err() == nil && l.sound() {
		l.spell(dealer.deal(), between(r, 100*time.Millisecond, maxSpell), r, patience)
		time.Sleep(between(r, 0, time.Second))
	}
	cancel()
	cutting.Wait()
	time.Sleep(cutEvery)
	text := fmt.Sprintf("cut %d", cuts)
	for _, f := range l.faults {
		text += fmt.Sprintf(", %s %d", f.name, dealer.counts[f.name])
	}
	return text
}
