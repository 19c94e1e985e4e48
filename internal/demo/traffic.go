package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/host"
)

const (
	blockSize = 256 << 10
	// patience bounds connecting, and draining a connection whose sender has finished.
	patience = 20 * time.Second
)

// traffic is bulk TCP from one host to another.
type traffic struct {
	from       *host.Host
	listener   net.Listener
	congestion string

	flows          sync.WaitGroup
	open           atomic.Int32
	sent, received atomic.Int64
	failure        atomic.Pointer[error]
}

func newTraffic(from, to *host.Host, addr netip.Addr, congestion string) (*traffic, error) {
	t := &traffic{from: from, congestion: congestion}
	return t, to.Do(func() (err error) {
		t.listener, err = net.Listen("tcp", netip.AddrPortFrom(addr, 0).String())
		return err
	})
}

// addFlow opens a connection that sends until the given time, or is cut when ctx ends.
func (t *traffic) addFlow(ctx context.Context, until time.Time) error {
	var tx net.Conn
	dialer := net.Dialer{Timeout: patience, Control: t.setCongestion}
	if err := t.from.Do(func() (err error) {
		tx, err = dialer.DialContext(ctx, "tcp", t.listener.Addr().String())
		return err
	}); err != nil {
		return err
	}
	rx, err := t.listener.Accept()
	if err != nil {
		return errors.Join(err, tx.Close())
	}
	t.open.Add(1)
	t.pump(ctx, tx, until, func(block []byte) (int, error) {
		if time.Now().After(until) {
			return 0, io.EOF
		}
		return tx.Write(block)
	}, &t.sent, func() {})
	t.pump(ctx, rx, until, rx.Read, &t.received, func() { t.open.Add(-1) })
	return nil
}

// pump calls move on a goroutine until the stream ends, and then closes conn.
func (t *traffic) pump(ctx context.Context, conn net.Conn, until time.Time, move func([]byte) (int, error), total *atomic.Int64, done func()) {
	t.flows.Go(func() {
		defer done()
		defer func() { _ = conn.Close() }()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		block := make([]byte, blockSize)
		err := conn.SetDeadline(until.Add(patience))
		for n := 0; err == nil; total.Add(int64(n)) {
			n, err = move(block)
		}
		if !errors.Is(err, io.EOF) {
			t.failure.CompareAndSwap(nil, &err)
		}
	})
}

func (t *traffic) setCongestion(_, _ string, raw syscall.RawConn) (err error) {
	if t.congestion == "" {
		return nil
	}
	return errors.Join(raw.Control(func(fd uintptr) {
		if unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, t.congestion) != nil {
			err = fmt.Errorf("the kernel has no congestion control %q: see `sysctl net.ipv4.tcp_available_congestion_control`", t.congestion)
		}
	}), err)
}

// finish waits for the connections to end, and reports whether all was delivered.
func (t *traffic) finish() error {
	t.flows.Wait()
	_ = t.listener.Close()
	if err := t.failure.Load(); err != nil {
		return fmt.Errorf("a TCP connection was lost: %w", *err)
	}
	if sent, received := t.sent.Load(), t.received.Load(); sent != received {
		return fmt.Errorf("%d bytes were sent, and %d received", sent, received)
	}
	return nil
}
