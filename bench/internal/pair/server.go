package pair

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
)

// maxHandshakes bounds the connections that have yet to say what they are.
const maxHandshakes = 64

// Serve is the receiving end. It waits for a client, serves its whole sweep, and
// returns. It tells out what it is doing.
func Serve(ctx context.Context, c Config, out io.Writer) (err error) {
	self, err := c.describe()
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", ":"+c.port())
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("TCP port %s is taken, perhaps by perftest or another server: end that (`ss -tlpn` shows it), or give both ends another port", c.port())
	} else if err != nil {
		return err
	}
	s := &server{config: c, self: self, out: out}
	defer func() {
		if errors.Is(err, context.Canceled) {
			err = fmt.Errorf("interrupted, with %d of the runs done", s.runs)
		}
	}()
	s.say("Waiting for a client on TCP port %s, to receive on %s (%s, GID %v).", c.port(), self.Port.Name, self.Port.Provider, self.Port.GID.Addr())
	g, err := s.await(ctx, listener)
	if err != nil {
		return err
	}
	name, _, _ := net.SplitHostPort(g.conn.RemoteAddr().String())
	l, err := newLink(g, name, c.timeout())
	if err != nil {
		return err
	}
	s.say("Serving %s, which sends from %s (%s, GID %v) and shows the results.", name, g.peer.Port.Name, g.peer.Port.Provider, g.peer.Port.GID.Addr())
	err = s.sweep(ctx, l)
	l.close(err)
	return err
}

type server struct {
	config Config
	self   hello
	out    io.Writer
	runs   int
}

func (s *server) say(format string, args ...any) { _, _ = fmt.Fprintf(s.out, format+"\n", args...) }

// await returns the first caller that turns out to be a client, and closes the listener.
func (s *server) await(ctx context.Context, listener net.Listener) (session, error) {
	type caller struct {
		session
		err error
	}
	var workers sync.WaitGroup
	ctx, cancel := context.WithCancelCause(ctx)
	defer func() {
		cancel(nil)
		_ = listener.Close()
		workers.Wait()
	}()
	callers := make(chan caller)
	for range maxHandshakes {
		workers.Go(func() {
			for {
				conn, err := listener.Accept()
				if err != nil {
					cancel(err)
					return
				}
				g, err := handshake(ctx, conn, s.self, s.config.timeout())
				select {
				case callers <- caller{g, err}:
				case <-ctx.Done():
					_ = conn.Close()
				}
			}
		})
	}
	for {
		select {
		case c := <-callers:
			if c.err == nil {
				return c.session, nil
			}
			s.say("Ignored %v: %v.", c.conn.RemoteAddr(), c.err)
		case <-ctx.Done():
			if err := context.Cause(ctx); errors.As(err, new(*net.OpError)) {
				return session{}, err
			}
			return session{}, ctx.Err()
		}
	}
}

func (s *server) sweep(ctx context.Context, l *link) error {
	for {
		m, err := l.receive(ctx)
		switch {
		case errors.Is(err, errDone):
			s.say("Done. Runs: %d.", s.runs)
			return nil
		case err != nil:
			return err
		case m.Begin == nil:
			return l.outOfTurn()
		}
		if err := s.trial(ctx, l, *m.Begin); err != nil {
			return err
		}
	}
}

func (s *server) trial(ctx context.Context, l *link, b begin) error {
	var r *receiver
	t, err := negotiate(b.Case, l.peer.Port, s.self.Port)
	if err == nil {
		r, err = newReceiver(s.config, l, t)
	}
	if err != nil {
		s.say("Refused a case: %v.", err)
		l.send(message{Refusal: text(err.Error())})
		return nil
	}
	l.send(message{Ready: true})
	got, err := r.run(ctx)
	r.close()
	if err != nil {
		return err
	}
	l.send(message{Report: got})
	if !b.Rehearsal {
		s.runs++
		naks := ""
		if n := got.Counts.RNRNaksSent; n != nil {
			naks = fmt.Sprintf(", %d RNR NAKs sent", *n)
		}
		s.say("Run %d: %d messages received%s.", s.runs, got.Messages, naks)
	}
	return nil
}
