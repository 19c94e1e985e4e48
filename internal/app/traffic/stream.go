// Package traffic puts the kernel's TCP and UDP to work between made-up hosts.
package traffic

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
)

const (
	// Bulk is a size of write that keeps TCP busy.
	Bulk = 256 << 10
	// streamTimeout bounds connecting, and draining a stream whose sender has finished.
	streamTimeout = 20 * time.Second
)

// zeros is what all streams send.
var zeros [Bulk]byte

// TCP is a connection's options. The zero value leaves them to the kernel.
type TCP struct {
	Congestion string
	MSS        int
}

func (o TCP) apply(_, _ string, raw syscall.RawConn) (err error) {
	return errors.Join(raw.Control(func(fd uintptr) {
		switch {
		case o.Congestion != "" && unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, o.Congestion) != nil:
			err = fmt.Errorf("the kernel has no congestion control %q: see `sysctl net.ipv4.tcp_available_congestion_control`", o.Congestion)
		case o.MSS != 0:
			err = os.NewSyscallError("setsockopt", unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, o.MSS))
		}
	}), err)
}

// Check reports whether a host's kernel takes the options.
func (o TCP) Check(h *host.Host) error {
	l, err := o.listen(h, netip.IPv4Unspecified())
	if err != nil {
		return errors.Unwrap(err) // less the address, which says nothing here
	}
	return l.Close()
}

func (o TCP) listen(h *host.Host, addr netip.Addr) (l net.Listener, err error) {
	config := net.ListenConfig{Control: o.apply, KeepAlive: -1}
	config.SetMultipathTCP(false)
	err = h.Do(func() error {
		l, err = config.Listen(context.Background(), "tcp4", netip.AddrPortFrom(addr, 0).String())
		return err
	})
	return l, err
}

// Connect returns both ends of a new connection from one host to addr on another.
func (o TCP) Connect(ctx context.Context, from, to *host.Host, addr netip.Addr) (near, far *net.TCPConn, err error) {
	l, err := o.listen(to, addr)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = l.Close() }()
	ctx, cancel := context.WithTimeout(ctx, streamTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = l.Close() })()

	var dialled net.Conn
	if err := from.Do(func() (err error) {
		dialled, err = (&net.Dialer{Control: o.apply, KeepAlive: -1}).DialContext(ctx, "tcp4", l.Addr().String())
		return err
	}); err != nil {
		return nil, nil, err
	}
	accepted, err := l.Accept()
	if err != nil {
		return nil, nil, errors.Join(err, dialled.Close())
	}
	return dialled.(*net.TCPConn), accepted.(*net.TCPConn), nil
}

// Stream is a TCP connection whose far end reads all that comes.
type Stream struct {
	tx, rx   *net.TCPConn
	sent     int64
	received atomic.Int64
	failure  atomic.Pointer[error]
	drained  chan struct{}
}

// Open makes a stream from one host to addr on another.
func (o TCP) Open(ctx context.Context, from, to *host.Host, addr netip.Addr) (*Stream, error) {
	tx, rx, err := o.Connect(ctx, from, to, addr)
	if err != nil {
		return nil, err
	}
	s := &Stream{tx: tx, rx: rx, drained: make(chan struct{})}
	go func() {
		defer close(s.drained)
		block := make([]byte, Bulk)
		var err error
		for err == nil {
			var n int
			n, err = rx.Read(block)
			s.received.Add(int64(n))
		}
		if !errors.Is(err, io.EOF) {
			s.fail(err)
		}
	}()
	return s, nil
}

func (s *Stream) fail(err error) { s.failure.CompareAndSwap(nil, &err) }

// Send writes size bytes at a time, at most Bulk, until ctx ends or the connection does.
func (s *Stream) Send(ctx context.Context, size int) {
	err := s.tx.SetWriteDeadline(time.Time{})
	defer context.AfterFunc(ctx, func() { _ = s.tx.SetWriteDeadline(time.Now()) })()
	for err == nil {
		var n int
		n, err = s.tx.Write(zeros[:size])
		s.sent += int64(n)
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		s.fail(err)
	}
}

// Received returns how many bytes the far end has read.
func (s *Stream) Received() int64 { return s.received.Load() }

// Window returns the receive window that the sender's socket last saw, or 0 once it is closed.
func (s *Stream) Window() (bytes int64) {
	if raw, err := s.tx.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
				bytes = int64(info.Snd_wnd)
			}
		})
	}
	return bytes
}

// Err returns why the connection was lost, or nil.
func (s *Stream) Err() error {
	if err := s.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// Finish follows Send. It closes the connection when all has arrived, or ctx ends, and returns Err.
func (s *Stream) Finish(ctx context.Context) error {
	defer context.AfterFunc(ctx, s.Abort)()
	_, _ = s.tx.Close(), s.rx.SetReadDeadline(time.Now().Add(streamTimeout)) // the reader finds out what fails
	<-s.drained
	_ = s.rx.Close()
	if got := s.Received(); got != s.sent {
		s.fail(fmt.Errorf("%d bytes were sent, and %d received", s.sent, got))
	}
	return s.Err()
}

// Abort resets the connection. Err means nothing afterwards.
func (s *Stream) Abort() {
	reset(s.tx)
	reset(s.rx)
	<-s.drained
}

// reset closes c so that nothing of it lingers, to keep its namespace alive.
func reset(c *net.TCPConn) { _, _ = c.SetLinger(0), c.Close() }
