// Package loop is how the goroutines of a port, its control loop and its workers,
// give each other work without sharing state: calls through a [Loop], and packets
// through a [Pipe]. Neither takes a lock on the side of a loop.
package loop

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ipoibd/ipoibd/internal/sys/poll"
)

// ErrClosed is what Do returns once the loop has ended.
var ErrClosed = errors.New("the port has stopped")

// maxJobs is how many slow calls of one loop may be under way at once.
const maxJobs = 4

// Config is what a simulation replaces. The zero value is the real thing.
type Config struct {
	Clock func() time.Time
	// Inline has jobs run on the loop itself, in its next turn.
	Inline bool
}

// Loop is the mailbox of one goroutine, and runs its slow work elsewhere.
type Loop struct {
	config  Config
	bell    *poll.Bell
	calls   atomic.Pointer[call] // the latest
	backlog atomic.Int32

	slots chan struct{}
	jobs  sync.WaitGroup
	ended chan struct{}
	end   func()

	state    sync.Mutex // guards running, and stands for the loop while that is false
	running  bool
	stopping bool
}

type call struct {
	f    func()
	next *call
}

// New returns a loop that is not running yet.
func New(c Config) (*Loop, error) {
	bell, err := poll.NewBell()
	if err != nil {
		return nil, err
	}
	if c.Clock == nil {
		c.Clock = time.Now
	}
	l := &Loop{config: c, bell: bell, slots: make(chan struct{}, maxJobs), ended: make(chan struct{})}
	l.end = sync.OnceFunc(func() { close(l.ended) })
	return l, nil
}

// Now returns the time.
func (l *Loop) Now() time.Time { return l.config.Clock() }

// Due reports whether a deadline has come. The zero one never does.
func Due(deadline, now time.Time) bool { return !deadline.IsZero() && !deadline.After(now) }

// Backoff returns the wait after so many failures, which doubles from first to limit.
func Backoff(failures int, first, limit time.Duration) time.Duration {
	return min(first<<min(failures, 20), limit)
}

// FD is readable when the loop has been given work.
func (l *Loop) FD() int32 { return l.bell.FD() }

// Post has the loop call f. One goroutine's calls are made in order. It is for the port's loops and jobs.
func (l *Loop) Post(f func()) {
	l.backlog.Add(1)
	c := &call{f, l.calls.Load()}
	for !l.calls.CompareAndSwap(c.next, c) {
		c.next = l.calls.Load()
	}
	l.bell.Ring()
}

// Backlog counts the calls that have been posted and not made.
func (l *Loop) Backlog() int { return int(l.backlog.Load()) }

// Deliver makes the calls that wait. woken says that FD was readable.
func (l *Loop) Deliver(woken bool) {
	if woken {
		l.bell.Answer()
	}
	if l.calls.Load() == nil {
		return
	}
	var first *call
	for c := l.calls.Swap(nil); c != nil; {
		c.next, first, c = first, c, c.next
	}
	for ; first != nil; first = first.next {
		l.backlog.Add(-1)
		first.f()
	}
}

// Start runs work on another goroutine, and then done in a later turn of the loop.
// Each peer, handle and pool has at most a few jobs, which bounds them.
func (l *Loop) Start(work, done func()) {
	if l.config.Inline {
		l.Post(func() { work(); done() })
		return
	}
	l.jobs.Go(func() {
		select {
		case l.slots <- struct{}{}:
			work()
			<-l.slots
			l.Post(done)
		case <-l.ended:
		}
	})
}

// Do runs f on the loop, and waits for it. It is for any goroutine that is no loop.
// Before Run, the caller stands in for the loop.
func (l *Loop) Do(f func()) error {
	done, err := l.begin(f)
	if done == nil {
		return err
	}
	select {
	case <-done:
		return nil
	case <-l.ended:
		return ErrClosed
	}
}

func (l *Loop) begin(f func()) (done chan struct{}, _ error) {
	l.state.Lock()
	defer l.state.Unlock()
	select {
	case <-l.ended:
		return nil, ErrClosed
	default:
	}
	if !l.running {
		f()
		return nil, nil
	}
	done = make(chan struct{})
	l.Post(func() { f(); close(done) })
	return done, nil
}

// Run calls turn until Stop or an error. Then it waits for the jobs that have begun, and forgets the rest.
func (l *Loop) Run(turn func() error) (err error) {
	l.state.Lock()
	l.running = true
	l.state.Unlock()
	for err == nil && !l.stopping {
		err = turn()
	}
	l.end()
	l.jobs.Wait()
	return err
}

// Stop ends Run after its present turn.
func (l *Loop) Stop() {
	l.Post(func() {
		l.stopping = true
		l.bell.Ring() // so that the turn does not end in sleep
	})
}

// End refuses further calls of Do on a loop that does not run, and waits for its jobs.
func (l *Loop) End() {
	l.state.Lock()
	defer l.state.Unlock()
	l.end()
	l.jobs.Wait()
}

// Close releases the loop. All loops of the port must have ended, since they can wake each other.
func (l *Loop) Close() {
	l.End()
	l.bell.Close()
}
