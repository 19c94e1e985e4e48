//go:build soak

package soak

import (
	"fmt"
	"strings"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/test/lab"
)

// check is one thing that the soak requires.
type check string

const (
	breaks      check = "QPs"
	data        check = "data"
	progress    check = "progress"
	pausing     check = "pauses"
	reasons     check = "reasons"
	resets      check = "resets"
	buffers     check = "buffers"
	descriptors check = "descriptors"
	goroutines  check = "goroutines"
	memory      check = "memory"
)

var checks = []check{breaks, data, progress, pausing, reasons, resets, buffers, descriptors, goroutines, memory}

const (
	// keptMemory is what Go's heap and the buffers that have now been touched may add to an idle daemon of two workers.
	// Each further one has buffers of its own, and adds a third.
	keptMemory = 48 * units.MiB
	// peakMemory adds the limits of the receive buffers and the send slots.
	peakMemory = keptMemory + (256+128)*units.MiB
)

// terms are what a soak is held to.
type terms struct {
	patience   time.Duration // for each thing that should follow the last fault
	pause      time.Duration // of TCP, once the faults of its hosts have ended
	breaks     int
	kept, peak int // resident bytes above those of the start
}

// verdict has a line of figures for each check, and what is wrong.
type verdict struct {
	figures  map[check]string
	failures map[check][]error
}

func (v *verdict) require(c check, ok bool, format string, args ...any) {
	if !ok {
		v.failures[c] = append(v.failures[c], fmt.Errorf(format, args...))
	}
}

// await reports whether done comes true by a deadline.
func await(deadline time.Time, done func() bool) bool {
	for !done() {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(50 * time.Millisecond)
	}
	return true
}

// judge follows the last fault. It ends the load.
func (s *site) judge(l *load, want terms) verdict {
	v := verdict{map[check]string{}, map[check][]error{}}
	v.judgeProgress(l, want.patience)
	v.judgePauses(l, want.pause)
	v.judgeReasons(l, want.patience)
	v.judgeResets(s) // before the sockets close, which may send some
	l.mu.Lock()
	for c, failures := range l.failures {
		v.failures[c] = append(v.failures[c], failures...)
	}
	l.mu.Unlock()
	l.close()
	for _, n := range s.nodes {
		if n.second || n.lateName != "" { // back to the config that it began with
			n.count()
			n.second, n.lateName = false, ""
			n.reload()
		}
	}
	v.judgeUsage(s, want)

	var broken, rnr, damaged uint64
	for _, n := range s.nodes {
		broken, rnr, damaged = broken+n.breaks.sum, rnr+n.rnrBreaks.sum, damaged+n.damaged.sum
	}
	v.figures[breaks] = fmt.Sprintf("%d broken in mid-transfer (%d wanted), and %d more by RNR", broken, want.breaks, rnr)
	v.require(breaks, broken >= uint64(want.breaks), "only %d were broken", broken)
	v.figures[data] += fmt.Sprintf("; %d damaged packets refused", damaged)
	return v
}

// judgeProgress requires that each flow delivers something sent from now on, and then that TCP delivers all.
func (v *verdict) judgeProgress(l *load, patience time.Duration) {
	began := time.Now()
	stuck, _ := l.awaitProgress(patience)
	took := time.Since(began)
	for _, f := range stuck {
		v.require(progress, false, "%s has not moved since the last fault", f.name)
	}

	l.noteSilences()
	l.stop()
	deadline, totals := time.Now().Add(patience), map[kind]int64{}
	for _, f := range l.flows {
		if f.overTCP() {
			drained := await(deadline, func() bool { return f.received.Load() == f.sent.Load() })
			v.require(progress, drained, "%s delivered %d bytes of %d", f.name, f.received.Load(), f.sent.Load())
		}
		totals[f.kind] += f.received.Load()
	}
	v.figures[data] = fmt.Sprintf("checked %s of streams, %s of replies, %d datagrams and %d multicast",
		units.BytesSize(float64(totals[bulk])), units.BytesSize(float64(totals[request])), totals[unicast], totals[multicast])
	v.figures[progress] = fmt.Sprintf("%d flows of %d moved within %.1f s of the last fault", len(l.flows)-len(stuck), len(l.flows), took.Seconds())
}

func (v *verdict) judgePauses(l *load, bound time.Duration) {
	p := &l.pauses
	p.mu.Lock()
	defer p.mu.Unlock()
	v.require(pausing, p.longest.Duration <= bound, "TCP paused for %v", p.longest)
	v.figures[pausing] = fmt.Sprintf("TCP's longest after a fault was %v, and with the fault %.1f s", p.longest, p.longestInAll.Seconds())
}

// judgeReasons requires that no daemon goes on complaining of what has ended. The spells have looked at the logs.
func (v *verdict) judgeReasons(l *load, patience time.Duration) {
	deadline := time.Now().Add(patience)
	for _, n := range l.nodes {
		var left string
		await(deadline, func() bool {
			s := n.status()
			left = s.CarrierReason + s.Loop
			for _, p := range s.UnresolvedPeers {
				left += p.Error
			}
			return left == ""
		})
		v.require(reasons, left == "", "the status of %s still says: %s", n.name, left)
	}
	v.figures[reasons] = fmt.Sprintf("looked for one line in the log after each of %d faults", l.reasons)
}

func (v *verdict) judgeResets(s *site) {
	totals := map[string]int{}
	for _, st := range s.stations {
		text := lab.Run(s.t, st.Host, "nstat --ignore --noupdate --zeros")
		for _, name := range []string{"TcpOutRsts", "TcpEstabResets"} {
			n := figure(s.t, text, name)
			v.require(resets, n == 0, "%s of %s is %d", name, st.name, n)
			totals[name] += n
		}
		// Where the daemons leave TCP's checksum to the hosts, it would hide their mistakes from the streams.
		n := figure(s.t, text, "TcpInCsumErrors")
		v.require(data, n == 0, "TcpInCsumErrors of %s is %d", st.name, n)
	}
	v.figures[resets] = fmt.Sprintf("%d sent, %d connections lost", totals["TcpOutRsts"], totals["TcpEstabResets"])
}

// judgeUsage requires that every daemon comes back to what the host's first one held. The figures are of the steady ones.
func (v *verdict) judgeUsage(s *site, want terms) {
	deadline, lines := time.Now().Add(want.patience), map[check][]string{}
	for _, n := range s.nodes {
		var own verdict
		var now usage
		was := n.began
		await(deadline, func() bool {
			own, now = verdict{failures: map[check][]error{}}, n.usage()
			own.require(buffers, now.sendBuffers == 0, "%s holds %d send buffers", n.name, now.sendBuffers)
			own.require(buffers, now.posted == was.posted && now.srqMemory <= was.srqMemory+now.idleMemory,
				"%s had %d receive buffers in %d bytes, and has %d in %d", n.name, was.posted, was.srqMemory, now.posted, now.srqMemory)
			own.require(descriptors, now.descriptors <= was.descriptors, "%s had %d and has %d", n.name, was.descriptors, now.descriptors)
			// The first port runs on the main goroutine, and one that replaces it on its own.
			own.require(goroutines, now.goroutines <= was.goroutines+1, "%s had %d and has %d", n.name, was.goroutines, now.goroutines)
			own.require(memory, now.resident <= was.resident+want.kept*(max(now.workers, 2)+1)/3, "%s had %d bytes resident and has %d", n.name, was.resident, now.resident)
			return len(own.failures) == 0
		})
		for c, failures := range own.failures {
			v.failures[c] = append(v.failures[c], failures...)
		}
		v.require(memory, now.peak <= was.resident+want.peak, "%s had %d bytes resident at its peak", n.name, now.peak)
		if !n.profile.steady {
			continue
		}
		for c, line := range map[check]string{
			buffers:     fmt.Sprintf("%d then %d posted, %d sending", was.posted, now.posted, now.sendBuffers),
			descriptors: fmt.Sprintf("%d then %d", was.descriptors, now.descriptors),
			goroutines:  fmt.Sprintf("%d then %d", was.goroutines, now.goroutines),
			memory:      fmt.Sprintf("%d then %d MiB, at most %d", was.resident/units.MiB, now.resident/units.MiB, now.peak/units.MiB),
		} {
			lines[c] = append(lines[c], n.name+": "+line)
		}
	}
	for c, parts := range lines {
		v.figures[c] = strings.Join(parts, "; ")
	}
}
