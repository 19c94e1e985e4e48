package datapath

import (
	"encoding/binary"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// workers is how many slow calls may be under way at once.
const workers = 4

// jobs runs slow work off the loop, and brings its results and other goroutines'
// requests back. Each peer, handle and pool has at most a few jobs, which bounds them.
type jobs struct {
	inline  bool
	fd      int // an eventfd, readable while posted is not empty
	slots   chan struct{}
	running sync.WaitGroup
	ended   chan struct{} // closed when the loop takes no more
	end     func()

	mu     sync.Mutex
	posted []func()
}

func newJobs(inline bool) (*jobs, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	j := &jobs{inline: inline, fd: fd, slots: make(chan struct{}, workers), ended: make(chan struct{})}
	j.end = sync.OnceFunc(func() { close(j.ended) })
	return j, nil
}

// start runs work on another goroutine, and then done in a later turn of the loop.
func (j *jobs) start(work, done func()) {
	if j.stopped() {
		return
	}
	if j.inline {
		j.post(func() { work(); done() })
		return
	}
	j.running.Go(func() {
		select {
		case j.slots <- struct{}{}:
			work()
			<-j.slots
			j.post(done)
		case <-j.ended:
		}
	})
}

func (j *jobs) stopped() bool {
	select {
	case <-j.ended:
		return true
	default:
		return false
	}
}

// post has the loop call f. It is for any goroutine.
func (j *jobs) post(f func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.posted = append(j.posted, f)
	if len(j.posted) == 1 && j.fd >= 0 {
		_, _ = unix.Write(j.fd, binary.NativeEndian.AppendUint64(nil, 1)) // fails only at a count of 2^64
	}
}

// finish calls what was posted.
func (j *jobs) finish() {
	var count [8]byte
	j.mu.Lock()
	posted := j.posted
	j.posted = nil
	_, _ = unix.Read(j.fd, count[:]) // it may be empty
	j.mu.Unlock()
	for _, f := range posted {
		f()
	}
}

// stop waits for the work that has begun, and forgets the rest.
func (j *jobs) stop() {
	j.end()
	j.running.Wait()
}

func (j *jobs) close() {
	j.stop()
	j.mu.Lock()
	defer j.mu.Unlock()
	_ = unix.Close(j.fd)
	j.fd = -1
}
