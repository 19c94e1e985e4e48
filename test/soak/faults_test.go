//go:build soak

package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
)

// faultRules act on what reaches a host while its UDP port is in one of the sets, from which the
// kernel removes it on time. The first byte after the UDP header is the opcode, and RC's are below 32.
const faultRules = `table netdev soak {
	set cut { type inet_service; flags timeout; }
	set lossy { type inet_service; flags timeout; }
	set noisy { type inet_service; flags timeout; }
	chain in {
		type filter hook ingress device eth0 priority 0;
		udp dport @cut @th,64,8 < 32 drop
		udp dport @lossy numgen random mod 100 < 3 drop
		udp dport @noisy udp length > 200 numgen random mod 100 < 3 @th,1280,16 set 0x5aa5
	}
}`

const cutEvery = 200 * time.Millisecond

func between(r *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(r.Int64N(int64(most-least)))
}

func (n *node) afflict(set string, d time.Duration) error {
	return n.nft(fmt.Sprintf("add element netdev soak %s { 4791 timeout %dms }", set, d.Milliseconds()))
}

// fault is trouble for one host, which is over when it returns.
type fault struct {
	name  string
	fatal bool
	do    func(*node, *rand.Rand)
}

func spell(set string) func(*node, *rand.Rand) {
	return func(n *node, r *rand.Rand) {
		d := between(r, 500*time.Millisecond, 3*time.Second)
		lab.Check(n.t, n.afflict(set, d))
		time.Sleep(d)
	}
}

func restartBy(signal syscall.Signal) func(*node, *rand.Rand) {
	return func(n *node, r *rand.Rand) {
		n.count()
		if err := n.daemon.Stop(signal); signal == syscall.SIGTERM {
			lab.Check(n.t, err)
		}
		n.breaks.last, n.rnrBreaks.last, n.damaged.last = 0, 0, 0
		time.Sleep(between(r, 0, time.Second))
		n.start()
	}
}

func (n *node) signal(s syscall.Signal) { lab.Check(n.t, n.daemon.Cmd.Process.Signal(s)) }

func (n *node) reload() {
	n.count()
	n.reloads++
	n.configure()
	seen := len(n.daemon.Output())
	n.signal(syscall.SIGHUP)
	lab.Eventually(n.t, time.Minute, func() error {
		if log := n.daemon.Output()[seen:]; !strings.Contains(log, "msg=reloaded") {
			return fmt.Errorf("%s has not reloaded:\n%s", n.name, log)
		}
		return nil
	})
	n.count()
}

var faults = []fault{
	{"kill", true, restartBy(syscall.SIGKILL)},
	{"restart", true, restartBy(syscall.SIGTERM)},
	{"freeze", false, func(n *node, r *rand.Rand) {
		n.signal(syscall.SIGSTOP)
		time.Sleep(between(r, 100*time.Millisecond, 3*time.Second))
		n.signal(syscall.SIGCONT)
	}},
	{"reload", false, func(n *node, _ *rand.Rand) { n.reload() }},
	{"loss", false, spell("lossy")},
	{"damage", false, spell("noisy")},
}

// harass cuts the RC packets of one host after another, for a moment each, and meanwhile deals
// out the other faults. It ends after d, or once the traffic is not sound, and returns their counts.
func (s *site) harass(seed uint64, d time.Duration, sound func() bool) string {
	ctx, cancel := context.WithTimeout(s.t.Context(), d)
	var cutting sync.WaitGroup
	defer cutting.Wait()
	defer cancel()
	cuts := 0
	cutting.Go(func() {
		r, tick := rand.New(rand.NewPCG(seed, 1)), time.Tick(cutEvery)
		for ; ctx.Err() == nil; <-tick {
			if err := s.nodes[r.IntN(len(s.nodes))].afflict("cut", between(r, 40*time.Millisecond, cutEvery)); err != nil {
				s.t.Error(err)
				return
			}
			cuts++
		}
	})

	r, counts := rand.New(rand.NewPCG(seed, 2)), make([]int, len(faults))
	var deck []int // so that even a short run has each kind
	for ; ctx.Err() == nil && sound(); deck = deck[1:] {
		if len(deck) == 0 {
			deck = r.Perm(len(faults))
		}
		f := faults[deck[0]]
		victims := slices.DeleteFunc(slices.Clone(s.nodes), func(n *node) bool { return f.fatal && n.profile.steady })
		f.do(victims[r.IntN(len(victims))], r)
		counts[deck[0]]++
		time.Sleep(between(r, 500*time.Millisecond, 2*time.Second))
		for _, n := range s.nodes {
			if n.daemon.Ended() {
				s.t.Fatalf("the daemon of %s has ended by itself: %v", n.name, n.daemon.Wait())
			}
		}
	}
	cancel()
	cutting.Wait()
	time.Sleep(cutEvery)
	for _, n := range s.nodes {
		if n.reloads%2 == 1 {
			n.reload()
		}
	}
	text := fmt.Sprintf("cut %d", cuts)
	for i, f := range faults {
		text += fmt.Sprintf(", %s %d", f.name, counts[i])
	}
	return text
}
