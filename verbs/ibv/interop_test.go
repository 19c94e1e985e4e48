//go:build interop

// With this tag the package's tests move into a Soft-RoCE guest, which they reconfigure:
//
//	go test -tags interop ./verbs/ibv

package ibv

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/test/conformance"
	"github.com/ipoibd/ipoibd/verbs"
)

const patience = 60 * time.Second

func TestMain(m *testing.M) {
	if os.Getenv("RXE_VM_SHARE") == "" {
		const rig = "../../test/rigs/rxe-vm"
		err := syscall.Exec(rig, append([]string{rig, "--timeout", "900", "--", "env", "CI=" + os.Getenv("CI")}, os.Args...), os.Environ())
		fmt.Fprintln(os.Stderr, rig+":", err)
		os.Exit(1)
	}
	if job, ok := childJobs[os.Getenv(childVariable)]; ok {
		fmt.Print(job())
		return
	}
	m.Run()
}

func run(t *testing.T, command string) string {
	t.Helper()
	out, err := exec.Command("sh", "-ec", command).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", command, err, out)
	}
	return strings.TrimSpace(string(out))
}

// owner drives a device as the daemon would, sleeping whenever it may.
type owner struct {
	*device
	t      *testing.T
	memory verbs.Buffer
	out    [16]verbs.Completion
}

func open(t *testing.T) *owner {
	t.Helper()
	d, err := Open(Config{Device: "rxe0"})
	check(t, err)
	t.Cleanup(func() { check(t, d.Close()) })
	region, err := d.Alloc(1 << 16)
	check(t, err)
	return &owner{device: d.(*device), t: t, memory: region.Buffer()}
}

func (o *owner) turn(deadline time.Time) []verbs.Completion {
	o.Flush(time.Now())
	check(o.t, o.Wait(nil, deadline))
	return o.out[:o.Poll(time.Now(), o.out[:])]
}

// until drives the device until it has reported n of a kind, and returns all that it said.
func (o *owner) until(kind verbs.Kind, n int) (all []verbs.Completion) {
	o.t.Helper()
	for deadline := time.Now().Add(patience); n > 0; {
		for _, c := range o.turn(deadline) {
			if all = append(all, c); c.Kind == kind {
				n--
			}
		}
		if time.Now().After(deadline) {
			o.t.Fatalf("%d completions of kind %d did not come; got %+v", n, kind, all)
		}
	}
	return all
}

func (o *owner) path() verbs.Path {
	return verbs.Path{DGID: o.port.GID, PKey: verbs.DefaultPKey, MTU: o.port.MTU}
}

func (o *owner) srq(depth int) verbs.SRQ {
	srq, err := o.CreateSRQ(depth, 0)
	check(o.t, err)
	return srq
}

// loopback makes a QP that is its own peer. Any goroutine may call it.
func (o *owner) loopback(srq verbs.SRQ, depth int) (verbs.RC, error) {
	qp, err := o.CreateRC(verbs.RCConfig{SRQ: srq, PKey: verbs.DefaultPKey, SendDepth: depth})
	if err != nil {
		return nil, err
	}
	return qp, qp.Connect(verbs.RCParams{
		Path: o.path(), RemoteQPN: qp.QPN(), RNRTimer: 20, RNRRetry: verbs.RetryForever, Retry: 6, AckTimeout: o.port.AckTimeout,
	})
}

func TestConformance(t *testing.T) {
	for name, index := range map[string]*int{"IPv4": nil, "IPv6": new(0)} {
		t.Run(name, func(t *testing.T) {
			conformance.Run(t, func(t *testing.T) (a, b verbs.Device) {
				a, err := Open(Config{Device: "rxe0", GIDIndex: index})
				check(t, err)
				b, err = Open(Config{Device: "rxe0/1", GIDIndex: index})
				check(t, err)
				if a.Port().GID.Addr().Is4() != (name == "IPv4") {
					t.Fatalf("opened %v", a.Port().GID)
				}
				return a, b
			})
		})
	}
}

func TestQueuesRunConcurrently(t *testing.T) {
	a, err := Open(Config{Device: "rxe0"})
	check(t, err)
	b, err := Open(Config{Device: "rxe0"})
	check(t, err)
	conformance.RunConcurrently(t, a, b)
}

// The chains are longer than a batch, and of inline and registered messages.
func TestNoAllocation(t *testing.T) {
	const depth = 2*batch + 5
	o := open(t)
	srq := o.srq(depth)
	qp, err := o.loopback(srq, depth)
	check(t, err)
	allocs := testing.AllocsPerRun(20, func() {
		for i := range depth {
			check(t, srq.PostRecv(0, o.memory.Slice(1024, 2048)))
			check(t, qp.PostSend(0, o.memory.Slice(0, 2*i)))
		}
		for left, deadline := 2*depth, time.Now().Add(patience); left > 0; {
			for _, c := range o.turn(deadline) {
				if left--; c.Status != verbs.Success {
					t.Fatalf("got %+v", c)
				}
			}
			if time.Now().After(deadline) {
				t.Fatalf("%d completions did not come", left)
			}
		}
	})
	// Under the race detector, the sync.Pool in purego forgets on purpose.
	if t.Logf("%v allocations for %d messages", allocs, depth); allocs > 0 && !raceDetector() {
		t.Fail()
	}
}

func raceDetector() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// Other goroutines make every kind of set-up call, while the owner uses what they
// make and breaks each connection with messages on their way.
func TestChurnLeaksNothing(t *testing.T) {
	const connections, workers, buffers, sends = 1000, 4, 8, 3
	resources := func() string { return run(t, "rdma resource show rxe0; ls /proc/$PPID/fd | wc -l") }
	resources() // Go opens descriptors of its own for its first child
	beforeOpen := resources()
	o := open(t)
	srq := o.srq(buffers)
	for id := range uint64(buffers) {
		check(t, srq.PostRecv(id, o.memory.Slice(1024, 2048)))
	}
	before, entries := resources(), o.room.entries

	made := make(chan verbs.RC)
	var group sync.WaitGroup
	for range workers {
		group.Go(func() {
			for range connections / workers {
				qp, err := o.loopback(srq, sends)
				region, allocErr := o.Alloc(1)
				handle, ahErr := o.CreateAH(o.path())
				if err = errors.Join(err, allocErr, ahErr); err == nil {
					err = errors.Join(region.Free(), handle.Close())
				}
				if err != nil {
					t.Error(err)
					return
				}
				select {
				case made <- qp:
				case <-t.Context().Done():
					return
				}
			}
		})
	}

	seen := map[verbs.Kind]int{}
	closing := map[verbs.QPN]time.Time{}
	var slowest time.Duration
	for deadline := time.Now().Add(4 * patience); seen[verbs.Closed] < connections; {
		if t.Failed() || time.Now().After(deadline) {
			t.Fatalf("stopped at %v", seen)
		}
		select {
		case qp := <-made:
			for range sends {
				check(t, qp.PostSend(0, o.memory.Slice(0, 500)))
			}
			o.Flush(time.Now())
			qp.Close()
			closing[qp.QPN()] = time.Now()
		default:
		}
		for _, c := range o.turn(time.Now().Add(time.Millisecond)) {
			seen[c.Kind]++
			if c.Kind == verbs.Received {
				check(t, srq.PostRecv(c.ID, o.memory.Slice(1024, 2048)))
			}
			if c.Kind == verbs.Closed {
				slowest = max(slowest, time.Since(closing[c.QPN]))
			}
		}
	}
	group.Wait()
	o.turn(poll.Now)
	t.Logf("%d messages arrived; the slowest Close took %v", seen[verbs.Received], slowest)

	if seen[verbs.Sent] != connections*sends || seen[verbs.Failed] != 0 {
		t.Errorf("completions by kind: %v", seen)
	}
	if after := resources(); after != before {
		t.Errorf("before: %s\nafter: %s", before, after)
	}
	if o.room.entries != entries || len(o.rcs.objects)+len(o.senders)+len(o.ahs.objects) != 0 {
		t.Errorf("kept %d entries, %d QPs, %d send queues and %d handles", entries-o.room.entries, len(o.rcs.objects), len(o.senders), len(o.ahs.objects))
	}

	// Every buffer is still with the card.
	qp, err := o.loopback(srq, buffers)
	check(t, err)
	for range buffers {
		check(t, qp.PostSend(0, verbs.Buffer{}))
	}
	o.until(verbs.Received, buffers)

	qp.Close() // and the device closes in mid-drain
	check(t, o.Close())
	if after := resources(); after != beforeOpen {
		t.Errorf("before Open: %s\nafter Close: %s", beforeOpen, after)
	}
}

// A card may give a closed QP's number to the next one at once. rxe counts upward
// instead, so the closed QP is entered under the number that comes next.
func TestNumberIsNotReusedBeforeClosed(t *testing.T) {
	o := open(t)
	srq := o.srq(1)
	old, err := o.loopback(srq, 1)
	check(t, err)
	old.Close()
	if o.until(verbs.Closed, 1); o.rcs.get(old.QPN()) == nil {
		t.Fatal("the number was free while the owner was still reading its Closed event")
	}
	if o.turn(poll.Now); o.rcs.get(old.QPN()) != nil {
		t.Fatal("the number stays taken")
	}

	taken := old.QPN() + 1
	o.rcs.put(taken, old.(*rc))
	qp, err := o.loopback(srq, 1)
	check(t, err)
	if qp.QPN() != taken+1 {
		t.Errorf("got %v while %v was taken", qp.QPN(), taken)
	}
	if qps := run(t, "rdma resource show qp"); strings.Count(qps, "type RC") != 1 {
		t.Errorf("the kernel has:\n%s", qps)
	}
}

// A drain ends on the card's answers. Its time limit is for cards that give none.
func TestDrain(t *testing.T) {
	o := open(t)
	srq := o.srq(1)
	for _, answered := range []bool{true, false} {
		qp, err := o.loopback(srq, 1)
		check(t, err)
		q := qp.(*rc)
		check(t, q.PostSend(1, verbs.Buffer{}))
		o.Flush(time.Now())
		if !answered {
			q.lastWQE, q.drained = nil, nil
		}
		start := time.Now()
		q.Close()
		got := o.until(verbs.Closed, 1)
		if took := time.Since(start); answered != (took < drainLimit) || len(got) != 2 || got[0].Status != verbs.Flushed {
			t.Errorf("answered %t: after %v got %+v", answered, took, got)
		}
	}
}

// Twice the sends that the completion queue holds can be flushed at once, with nobody polling.
func TestCompletionQueueCannotOverflow(t *testing.T) {
	o := open(t)
	srq := o.srq(1)
	depth := o.port.MaxSendDepth
	var qps []verbs.RC
	for len(qps)*depth < 2*(o.room.entries+o.sendRoom) {
		qp, err := o.loopback(srq, depth)
		check(t, err)
		qps = append(qps, qp)
	}
	for _, qp := range qps {
		for range depth {
			check(t, qp.PostSend(0, verbs.Buffer{}))
		}
		o.Flush(time.Now())
		check(t, qp.(*rc).modify(cQPAttr{state: stateError}, 0))
	}
	time.Sleep(time.Second)
	o.until(verbs.Sent, len(qps)*depth)
	if o.lost {
		t.Fatal("the device was lost")
	}

	qps[0].Close()
	o.until(verbs.Closed, 1)
	_, err := o.loopback(srq, depth)
	check(t, err)
}

// rxe cannot be removed while it is open, so the event is played to the device.
func TestDeviceLost(t *testing.T) {
	o := open(t)
	qp, err := o.loopback(o.srq(1), 2)
	check(t, err)
	other := o.srq(1)
	check(t, other.PostRecv(3, o.memory))
	check(t, qp.PostSend(1, verbs.Buffer{}))
	o.Flush(time.Now())
	check(t, qp.PostSend(2, verbs.Buffer{}))

	o.handle(&cAsyncEvent{kind: eventDeviceFatal})
	qp.Close()
	want := []verbs.Completion{
		{Kind: verbs.Sent, Status: verbs.Flushed, QPN: qp.QPN(), ID: 1},
		{Kind: verbs.Sent, Status: verbs.Flushed, QPN: qp.QPN(), ID: 2},
		{Kind: verbs.Received, Status: verbs.Flushed, ID: 3},
		{Kind: verbs.DeviceLost},
		{Kind: verbs.Closed, QPN: qp.QPN()},
	}
	if got := o.until(verbs.Closed, 1); !slices.Equal(got, want) {
		t.Errorf("got %+v", got)
	}
	if err := other.PostRecv(4, o.memory); !errors.Is(err, verbs.ErrNotReady) {
		t.Errorf("a post to a lost device gives %v", err)
	}
}
