package conformance

import (
	"os"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/verbs"
)

func testPort(t *testing.T, a, _ *host) {
	p := a.Port()
	if p.Provider == "" || p.Name == "" || p.LinkLayer == 0 || p.GID == (verbs.GID{}) || !p.MTU.Valid() {
		t.Errorf("the port's identity is incomplete: %+v", p)
	}
	if p.MaxQPs <= 0 || p.MaxSendDepth <= 0 || p.MaxSRQDepth <= 0 || p.AckTimeout == 0 || p.AckTimeout > verbs.MaxTimeout {
		t.Errorf("the port's limits are incomplete: %+v", p)
	}
	if _, err := a.CreateSRQ(p.MaxSRQDepth+1, 0); err == nil {
		t.Error("made an SRQ deeper than the port allows")
	}
	if _, err := a.CreateRC(verbs.RCConfig{SRQ: a.srq(1), PKey: verbs.DefaultPKey, SendDepth: p.MaxSendDepth + 1}); err == nil {
		t.Error("made a send queue deeper than the port allows")
	}
}

func testMemory(t *testing.T, a, _ *host) {
	for _, size := range []int{1, 4096, 3*maxMessage + 1} {
		region, err := a.Alloc(size)
		check(t, err)
		data := region.Buffer().Data
		if len(data) != size {
			t.Fatalf("asked for %d bytes and got %d", size, len(data))
		}
		if at := uintptr(unsafe.Pointer(&data[0])); at%uintptr(os.Getpagesize()) != 0 {
			t.Errorf("region at %#x is not page-aligned", at)
		}
		clear(data)
		check(t, region.Free())
	}
}

// A device with connections but no traffic lets its owner sleep.
func testWaitIdle(t *testing.T, a, b *host) {
	c := connect(a, b, 4, nil)
	c.transfer(100, maxMessage)
	b.offer(c.srq, 2, 100)
	a.none(verbs.Sent)

	for _, h := range []*host{a, b} {
		const allowed = 10 // signals, and timers that were set by the traffic
		turns := 0
		for deadline := time.Now().Add(2 * quiet); time.Now().Before(deadline); turns++ {
			h.turn(deadline, 1)
		}
		if turns > allowed {
			t.Errorf("an idle device woke %d times in %v", turns, 2*quiet)
		}
	}
}

func testWaitDescriptors(t *testing.T, a, _ *host) {
	var pipe [2]int
	check(t, unix.Pipe2(pipe[:], unix.O_CLOEXEC))
	r, w := os.NewFile(uintptr(pipe[0]), "pipe"), os.NewFile(uintptr(pipe[1]), "pipe")
	defer func() { check(t, r.Close()); check(t, w.Close()) }()

	fds := []unix.PollFd{
		{Fd: int32(pipe[0]), Events: unix.POLLIN, Revents: unix.POLLIN},
		{Fd: int32(pipe[1]), Events: unix.POLLOUT},
	}
	check(t, a.Wait(fds, poll.Now))
	if fds[0].Revents != 0 || fds[1].Revents != unix.POLLOUT {
		t.Fatalf("an empty pipe polls as %+v", fds)
	}

	written := make(chan error)
	time.AfterFunc(quiet/2, func() {
		_, err := w.Write([]byte{1})
		written <- err
	})
	deadline := time.Now().Add(patience)
	for fds[0].Revents == 0 && time.Now().Before(deadline) {
		check(t, a.Wait(fds[:1], deadline))
	}
	check(t, <-written)
	if fds[0].Revents != unix.POLLIN || time.Now().After(deadline) {
		t.Fatalf("Wait slept through a readable pipe: %+v", fds[0])
	}
}

// sleepFor drives h alone, sleeping as long as its device lets it and polling
// one completion a turn, until it has n of a kind.
func (h *host) sleepFor(kind verbs.Kind, n int) {
	h.t.Helper()
	for deadline := time.Now().Add(patience); len(h.results[kind]) < n; {
		h.turn(deadline, 1)
		if time.Now().After(deadline) {
			h.t.Fatalf("Wait slept through its work: %d of %d completions of kind %d", len(h.results[kind]), n, kind)
		}
	}
}

// Wait does not sleep on posts that are not flushed, on completions that the
// last Poll had no room for, or on a datagram that has come.
func testWaitWork(t *testing.T, a, b *host) {
	const rounds, burst = 20, 3
	from, to := a.ud(burst), b.ud(burst)
	dest := a.destination(b, to)
	for range rounds {
		b.offer(to, burst, datagramBuffer)
		for range burst {
			check(t, a.trySendTo(from, a.message(10), dest))
		}
		a.sleepFor(verbs.Sent, burst)
		b.sleepFor(verbs.Received, burst)
		a.sent(burst, verbs.Success)
		b.take(verbs.Received, burst)
	}
}

// Wait wakes for the device's own timers, and for the end of a Close.
func testWaitTimers(_ *testing.T, a, b *host) {
	qp := connectToSilence(a, b)
	a.send(qp, 10)
	a.sleepFor(verbs.Sent, 1)
	a.sent(1, verbs.RetryExceeded)
	qp.Close()
	a.sleepFor(verbs.Closed, 1)
}
