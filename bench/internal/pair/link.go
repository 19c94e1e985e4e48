package pair

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// errDone is why a link ends when the other end has had its whole sweep.
var errDone = errors.New("the sweep is over")

// session is a connection whose other end has shown that it speaks the protocol.
type session struct {
	conn  net.Conn
	lines *bufio.Scanner
	peer  hello
}

// handshake exchanges banners and hellos. It closes conn if it fails.
func handshake(ctx context.Context, conn net.Conn, self hello, limit time.Duration) (g session, err error) {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer func() {
		if !stop() {
			err = ctx.Err()
		}
		if err != nil {
			_ = conn.Close()
		}
	}()
	g = session{conn: conn, lines: newScanner(conn)}
	_ = conn.SetDeadline(time.Now().Add(limit))
	// If a write fails, so does the next read.
	_, _ = fmt.Fprintf(conn, "%s%d\n", banner, version)
	if !g.lines.Scan() {
		if errors.Is(g.lines.Err(), os.ErrDeadlineExceeded) {
			return g, fmt.Errorf("it said nothing for %v, so it is stopped, or %w", limit, errProtocol)
		}
		return g, errProtocol
	}
	if err := checkBanner(g.lines.Text()); err != nil {
		return g, err
	}
	_ = json.NewEncoder(conn).Encode(message{Hello: &self})
	if !g.lines.Scan() {
		return g, fmt.Errorf("it did not describe itself: %w", cmp.Or(g.lines.Err(), io.EOF))
	}
	m, err := parse(g.lines.Bytes())
	if err != nil || m.Hello == nil {
		return g, cmp.Or(err, errProtocol)
	}
	g.peer = *m.Hello
	return g, nil
}

// link is the control connection. Its goroutines read and send heartbeats, so
// that silence means a host that is gone, and never one that is busy.
type link struct {
	session
	name    string // the other host's
	silence time.Duration

	inbox chan message
	// wakeup is an eventfd that follows each message, for an owner asleep in its device.
	wakeup   *os.File
	wakeupFD int32

	life    context.Context // ends with the link; the cause says why
	fail    context.CancelCauseFunc
	workers sync.WaitGroup
}

func newLink(g session, name string, silence time.Duration) (*link, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("eventfd", err), g.conn.Close())
	}
	l := &link{
		session: g, name: name, silence: silence,
		inbox:  make(chan message, maxFlows+1), // all that may be sent without an answer
		wakeup: os.NewFile(uintptr(fd), "eventfd"), wakeupFD: int32(fd),
	}
	l.life, l.fail = context.WithCancelCause(context.Background())
	l.workers.Go(func() { l.fail(l.read()) })
	l.workers.Go(l.heartbeat)
	return l, nil
}

func (l *link) read() error {
	for {
		_ = l.conn.SetReadDeadline(time.Now().Add(l.silence))
		if !l.lines.Scan() {
			return l.lost(l.lines.Err())
		}
		switch m, err := parse(l.lines.Bytes()); {
		case err != nil:
			return l.violation(err.Error())
		case m.Bye != nil && m.Bye.Reason == "":
			return errDone
		case m.Bye != nil:
			return fmt.Errorf("%s gave up: %s", l.name, m.Bye.Reason)
		case m != message{}:
			select {
			case l.inbox <- m:
				_, _ = l.wakeup.Write(binary.NativeEndian.AppendUint64(nil, 1))
			default:
				return l.violation("it does not wait for answers")
			}
		}
	}
}

func (l *link) heartbeat() {
	for tick := time.Tick(l.silence / 10); ; {
		select {
		case <-tick:
			l.send(message{})
		case <-l.life.Done():
			return
		}
	}
}

// send is for any goroutine. A broken connection is left to the reader, which may yet learn the reason.
func (l *link) send(m message) {
	_ = l.conn.SetWriteDeadline(time.Now().Add(l.silence))
	if err := json.NewEncoder(l.conn).Encode(m); errors.Is(err, os.ErrDeadlineExceeded) {
		l.fail(l.lost(err))
	}
}

// receive waits for a message.
func (l *link) receive(ctx context.Context) (message, error) {
	select {
	case m := <-l.inbox:
		return m, nil
	case <-l.life.Done():
	case <-ctx.Done():
	}
	return message{}, l.err(ctx)
}

// err says why work must stop, if it must.
func (l *link) err(ctx context.Context) error { return cmp.Or(ctx.Err(), context.Cause(l.life)) }

func (l *link) lost(err error) error {
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("%s has been silent for %v: check that it and the network to it are up, then start both ends again", l.name, l.silence)
	case errors.Is(err, bufio.ErrTooLong):
		return l.violation("a message is too long")
	}
	return fmt.Errorf("%s hung up in mid-sweep: see why its ipoibd ended, then start both ends again", l.name)
}

func (l *link) violation(what string) error {
	return fmt.Errorf("%s broke the harness's protocol (%s): run the same ipoibd on both hosts", l.name, what)
}

func (l *link) outOfTurn() error { return l.violation("a message came out of turn") }

// close tells the other end why, which is nil after a whole sweep. Further calls do nothing.
func (l *link) close(why error) {
	var b bye
	switch {
	case errors.Is(why, context.Canceled):
		b.Reason = "it was interrupted"
	case why != nil:
		b.Reason = text(why.Error())
	}
	if l.life.Err() == nil {
		l.fail(cmp.Or(why, net.ErrClosed))
		l.send(message{Bye: &b})
	}
	_ = l.conn.Close()
	l.workers.Wait()
	_ = l.wakeup.Close()
}
