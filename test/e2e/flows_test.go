package e2e

import (
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/test/lab"
)

// flows is bulk TCP connections, over IPv4 and IPv6 in turn, that can be paused.
type flows struct {
	t              *testing.T
	senders        []net.Conn
	sending        sync.WaitGroup
	paused         atomic.Bool
	sent, received atomic.Int64
	failure        atomic.Pointer[error]
}

// startFlows returns n connections that are paused.
func startFlows(from, to *node, n int) *flows {
	from.t.Helper()
	f := &flows{t: from.t}
	for i := range n {
		tx, rx := connect(from, to, []string{to.v4, to.v6}[i%2])
		f.senders = append(f.senders, tx)
		go func() {
			f.pump(rx.Read, &f.received, new(atomic.Bool))
			_ = rx.Close()
		}()
	}
	return f
}

func (f *flows) pump(move func([]byte) (int, error), total *atomic.Int64, stop *atomic.Bool) {
	for block := make([]byte, 256*units.KiB); !stop.Load(); {
		n, err := move(block)
		total.Add(int64(n))
		if err != nil {
			f.failure.CompareAndSwap(nil, &err)
			return
		}
	}
}

// resume returns once the flows have moved some way.
func (f *flows) resume() {
	f.t.Helper()
	f.paused.Store(false)
	for _, tx := range f.senders {
		f.sending.Go(func() { f.pump(tx.Write, &f.sent, &f.paused) })
	}
	f.awaitReceived(f.received.Load() + int64(len(f.senders))*16*units.MiB)
}

// pause returns once all that was sent has been read.
func (f *flows) pause() {
	f.t.Helper()
	f.paused.Store(true)
	stuck := time.AfterFunc(2*patience, f.close)
	defer stuck.Stop()
	f.sending.Wait()
	f.awaitReceived(f.sent.Load())
}

func (f *flows) awaitReceived(bytes int64) {
	f.t.Helper()
	lab.Eventually(f.t, 2*patience, func() error {
		if err := f.failure.Load(); err != nil {
			f.t.Fatalf("a connection was lost: %v", *err)
		}
		if got := f.received.Load(); got < bytes {
			return fmt.Errorf("%d bytes of %d have arrived", got, bytes)
		}
		return nil
	})
}

func (f *flows) close() {
	for _, tx := range f.senders {
		_ = tx.Close()
	}
}
