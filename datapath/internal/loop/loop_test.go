package loop

import (
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/poll"
)

func newLoop(t *testing.T, c Config) *Loop {
	l, err := New(c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(l.Close)
	return l
}

// run runs l on another goroutine, which calls turn and then sleeps until it is woken. The channel is closed as Run returns.
func run(t *testing.T, l *Loop, turn func()) <-chan struct{} {
	ended, running := make(chan struct{}), make(chan struct{})
	l.Post(func() { close(running) })
	go func() {
		defer close(ended)
		fds := []unix.PollFd{{Fd: l.FD(), Events: unix.POLLIN}}
		err := l.Run(func() error {
			l.Deliver(fds[0].Revents != 0)
			turn()
			limit := time.Now().Add(30 * time.Second)
			err := poll.Wait(fds, limit)
			if time.Now().After(limit) {
				return errors.New("the loop was never woken")
			}
			return err
		})
		if err != nil {
			t.Error(err)
		}
	}()
	<-running
	return ended
}

func TestEachGoroutinesCallsAreMadeInOrder(t *testing.T) {
	l := newLoop(t, Config{})
	ended := run(t, l, func() {})
	var made [4]int
	var callers sync.WaitGroup
	for caller := range made {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(uint64(caller), 0))
			for n := range 5000 {
				f := func() {
					if made[caller] != n {
						t.Errorf("call %d was made after %d others", n, made[caller])
					}
					made[caller]++
				}
				if random.IntN(10) > 0 {
					l.Post(f)
					continue
				}
				err := l.Do(f)
				if err != nil || made[caller] != n+1 {
					t.Errorf("Do returned %v before its call", err)
				}
			}
		})
	}
	callers.Wait()
	l.Stop()
	<-ended
	if made != [4]int{5000, 5000, 5000, 5000} || l.Backlog() != 0 {
		t.Errorf("%v calls were made, and %d wait", made, l.Backlog())
	}
}

// The race detector finds two calls that overlap.
func TestCallersTakeTurnsBeforeAndDuringRun(t *testing.T) {
	l, calls := newLoop(t, Config{}), 0
	callMany := func(callers *sync.WaitGroup) {
		for range 4 {
			callers.Go(func() {
				for range 100 {
					_ = l.Do(func() { // a call that is refused is missed in the count
						before := calls
						runtime.Gosched()
						calls = before + 1
					})
				}
			})
		}
	}
	var callers sync.WaitGroup
	callMany(&callers)
	callers.Wait()
	callMany(&callers)
	ended := run(t, l, func() {})
	callers.Wait()
	l.Stop()
	<-ended
	if calls != 800 {
		t.Errorf("%d calls were made", calls)
	}
}

func TestDoFailsOnceTheLoopHasEnded(t *testing.T) {
	l, fault := newLoop(t, Config{}), errors.New("a fault")
	waiting := make(chan error)
	err := l.Run(func() error {
		go func() { waiting <- l.Do(func() { t.Error("a call was made") }) }()
		for l.Backlog() == 0 {
			runtime.Gosched()
		}
		return fault
	})
	never := newLoop(t, Config{})
	never.End()
	for _, refusal := range []error{<-waiting, l.Do(t.Fail), never.Do(t.Fail)} {
		if !errors.Is(err, fault) || !errors.Is(refusal, ErrClosed) {
			t.Errorf("Run returned %v, and Do %v", err, refusal)
		}
	}
}

func TestFewJobsRunAtOnceAndRunWaitsForThem(t *testing.T) {
	l := newLoop(t, Config{})
	ended, entered, leave := run(t, l, func() {}), make(chan struct{}, 3*maxJobs), make(chan struct{})
	done := make(chan struct{}, 3*maxJobs)
	l.Post(func() {
		for range 3 * maxJobs {
			l.Start(func() { entered <- struct{}{}; <-leave }, func() { done <- struct{}{} })
		}
	})
	for range maxJobs {
		<-entered
	}
	leave <- struct{}{}
	<-done
	<-entered
	l.Stop()
	select {
	case <-entered:
		t.Error("one job too many has begun")
	case <-ended:
		t.Error("Run has returned during a job")
	case <-time.After(50 * time.Millisecond):
	}
	close(leave)
	<-ended
	if len(done) > 0 {
		t.Error("a job was finished on a loop that had ended")
	}
}

func TestJobsCloseWhenNoWorkIsUnderWay(t *testing.T) {
	l := newLoop(t, Config{Inline: true})
	for underWay := range 3 {
		j, worked, finished, closed := l.NewJobs(), 0, 0, 0
		start := func() { j.Start(func() { worked++ }, func(time.Time) { finished++ }) }
		start()
		l.Deliver(false)
		for range underWay {
			start()
		}
		j.Close(func() {
			closed++
			if worked != 1+underWay {
				t.Errorf("closed after %d of %d", worked, 1+underWay)
			}
		})
		start()
		l.Deliver(false)
		if worked != 1+underWay || finished != 1 || closed != 1 {
			t.Errorf("with %d under way, %d worked and %d finished; closed %d times", underWay, worked, finished, closed)
		}
	}
}

func TestBackoffDoublesToItsLimit(t *testing.T) {
	for failures, want := range map[int]time.Duration{0: time.Second, 3: 8 * time.Second, 6: time.Minute, 1000: time.Minute} {
		if got := Backoff(failures, time.Second, time.Minute); got != want {
			t.Errorf("%v after %d failures", got, failures)
		}
	}
}
