package poll

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// polls plays waits that are a millisecond apart, and returns how many of them polled.
func polls(e *BusyPoller, now *time.Time, waits int, yield time.Duration, found bool) (n int) {
	for range waits {
		if *now = now.Add(time.Millisecond); e.mayPoll(*now) {
			n++
			for total := yield; e.polled(*now, yield, total, found); {
				total += yield
			}
		}
	}
	return n
}

func TestBusyPollerPollsOnlyWhileThatPays(t *testing.T) {
	var e BusyPoller
	now := time.Unix(1e9, 0)
	for _, c := range []struct {
		what  string
		waits int
		yield time.Duration
		found bool
		want  int
	}{
		{"answers come at once", 100, time.Microsecond, true, 100},
		{"nothing comes", maxMisses + 10*restFor, time.Microsecond, false, maxMisses + 10},
		{"answers come again", restFor - 1 + 100, time.Microsecond, true, 100},
		{"another program has the CPU", 1000, 3 * time.Millisecond, true, int(time.Second / contendedFor)},
		{"it has ended", 100, time.Microsecond, true, 100},
	} {
		if got := polls(&e, &now, c.waits, c.yield, c.found); got != c.want {
			t.Errorf("%s: %d waits of %d polled, not %d", c.what, got, c.waits, c.want)
		}
	}
}

func TestBusyPollerKeepsTheDeadlineAndSeesTheBell(t *testing.T) {
	bell, err := NewBell()
	if err != nil {
		t.Fatal(err)
	}
	defer bell.Close()
	var e BusyPoller
	fds := []unix.PollFd{{Fd: bell.FD(), Events: unix.POLLIN, Revents: unix.POLLIN}}
	if err := e.Wait(fds, time.Now().Add(time.Millisecond)); err != nil || fds[0].Revents != 0 {
		t.Errorf("a silent bell gave %#x, %v", fds[0].Revents, err)
	}
	bell.Ring()
	if err := new(BusyPoller).Wait(fds, time.Time{}); err != nil || fds[0].Revents != unix.POLLIN {
		t.Errorf("a bell that was rung gave %#x, %v", fds[0].Revents, err)
	}
}
