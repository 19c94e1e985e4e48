//go:build soak

package soak

import (
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// pauses times the silences of TCP flows. Only the time during which one of a flow's own two hosts has a fault is left out.
type pauses struct {
	mu    sync.Mutex
	spell string              // the latest
	until map[*node]time.Time // when its last fault ended
	ill   map[*node]bool

	longest, longestInAll pause // with and without leaving that out
}

type pause struct {
	time.Duration
	flow, spell string
	sender      string // its state, late in the pause
}

func (p pause) String() string {
	return fmt.Sprintf("%.1f s (%s, after %s%s)", p.Seconds(), p.flow, p.spell, p.sender)
}

// describeSender tells a TCP that waits for its own timer from one whose packets do not pass.
func describeSender(c net.Conn) (text string) {
	raw, _ := c.(syscall.Conn).SyscallConn() // which fails only for nil
	_ = raw.Control(func(fd uintptr) {       // a closed one has no state
		if s, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			text = fmt.Sprintf("; the sender had a timeout of %d ms, had last sent %d ms and heard %d ms before, and had %d segments out, %d of them SACKed and %d sent again",
				s.Rto/1000, s.Last_data_sent, s.Last_ack_recv, s.Unacked, s.Sacked, s.Retrans)
		}
	})
	return text
}

// note takes the silence of a flow so far, which ends if it has moved.
func (p *pauses) note(f *flow, moved bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	since := slices.MaxFunc([]time.Time{f.last, p.until[f.from], p.until[f.to]}, time.Time.Compare)
	if d := now.Sub(since); d > p.longest.Duration && !p.ill[f.from] && !p.ill[f.to] {
		p.longest = pause{d, f.name, p.spell, f.state}
	}
	if d := now.Sub(f.last); d > p.longestInAll.Duration {
		p.longestInAll = pause{Duration: d}
	}
	if moved {
		f.last, f.state = now, ""
	} else if now.Sub(f.last) > time.Second && now.Sub(f.stateAt) > time.Second {
		f.state, f.stateAt = describeSender(f.sender), now
	}
}

// noteSilences takes those that have not ended.
func (l *load) noteSilences() {
	for _, f := range l.flows {
		if f.overTCP() {
			l.pauses.note(f, false)
		}
	}
}

func (l *load) excuse(blows []blow, spell string) {
	l.noteSilences()
	p := &l.pauses
	p.mu.Lock()
	defer p.mu.Unlock()
	p.spell = spell
	for _, b := range blows {
		p.ill[b.node] = true
	}
}

func (l *load) endExcuses(blows []blow) time.Time {
	p := &l.pauses
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	clear(p.ill)
	for _, b := range blows {
		p.until[b.node] = now
	}
	return now
}

// awaitProgress waits until each flow has delivered something that is sent from now on, and returns those that have not, and the last that has.
func (l *load) awaitProgress(patience time.Duration) (stuck []*flow, last string) {
	marks := map[*flow]int64{}
	for _, f := range l.flows {
		marks[f] = max(f.sent.Load(), f.received.Load())
	}
	await(time.Now().Add(patience), func() bool {
		for _, n := range l.nodes {
			if n.daemon.Ended() {
				l.t.Fatalf("the daemon of %s has ended by itself: %v", n.name, n.daemon.Wait())
			}
		}
		l.noteSilences()
		for f, mark := range marks {
			if f.received.Load() > mark {
				delete(marks, f)
				last = f.name
			}
		}
		return len(marks) == 0
	})
	return slices.Collect(maps.Keys(marks)), last
}
