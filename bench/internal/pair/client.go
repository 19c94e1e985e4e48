package pair

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"syscall"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// probeTimeout, 268 ms, lets a probe be sent several times within its patience.
const probeTimeout verbs.Timeout = 16

// Client is the sending end. It is for one goroutine.
type Client struct {
	config Config
	self   hello
	link   *link
	// carried is the largest path MTU that has been seen to pass.
	carried verbs.MTU
	checked map[shape]bool
}

// shape is the part of a case that takes resources.
type shape struct{ buffers, message, flows, depth int }

// Dial connects to the server on host, and proves that RDMA packets reach it.
func Dial(ctx context.Context, c Config, host string) (*Client, error) {
	self, err := c.describe()
	if err != nil {
		return nil, err
	}
	host = strings.Trim(strings.TrimSpace(host), "[]")
	if host == "" {
		return nil, errors.New("the host's name is empty: give the server's name or address")
	}
	conn, err := (&net.Dialer{Timeout: c.patience()}).DialContext(ctx, "tcp", net.JoinHostPort(host, c.port()))
	if err != nil {
		return nil, dialError(ctx, err, host, c.port())
	}
	g, err := greet(ctx, conn, self, c.patience())
	if errors.Is(err, errStranger) {
		err = fmt.Errorf("%w: end that program, or give both ends another port", err)
	}
	if err != nil {
		return nil, fmt.Errorf("TCP port %s of %s: %w", c.port(), host, err)
	}
	l, err := newLink(g, host, c.patience())
	if err != nil {
		return nil, err
	}
	client := &Client{config: c, self: self, link: l, checked: map[shape]bool{}}
	if err := client.explore(ctx); err != nil {
		l.close(err)
		return nil, err
	}
	return client, nil
}

func dialError(ctx context.Context, err error, host, port string) error {
	var lookup *net.DNSError
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.As(err, &lookup):
		return fmt.Errorf("%s has no address (%s): give an IP address, or a name that resolves", host, lookup.Err)
	case errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("nothing listens on TCP port %s of %s: first start `ipoibd bench rnr -d DEVICE` there", port, host)
	}
	return fmt.Errorf("%s does not answer (%w): check that it is up, and that TCP port %s is let through", host, err, port)
}

// explore finds the largest path MTU that the network between the ports carries.
func (c *Client) explore(ctx context.Context) error {
	here, there := c.self.Port, c.link.peer.Port
	if err := compatible(here, there, c.link.name); err != nil {
		return err
	}
	if passed, err := c.probe(ctx, verbs.MTU256); err != nil {
		return err
	} else if !passed {
		return unreachable(here, c.link, errors.New("TCP passes, but a SEND gets no answer"))
	}
	for c.carried = min(here.MTU, there.MTU); c.carried > verbs.MTU256; c.carried-- {
		if passed, err := c.probe(ctx, c.carried); passed || err != nil {
			return err
		}
	}
	return nil
}

// probe reports whether one full packet is acknowledged.
func (c *Client) probe(ctx context.Context, mtu verbs.MTU) (bool, error) {
	t, err := agree(record.Case{
		Policy: srq.Fixed, SRQSize: 1, RNRTimer: 12, RNRRetry: 6, Retry: 6, PathMTU: mtu.Bytes(),
		AckTimeout: max(probeTimeout, c.self.Port.AckTimeout, c.link.peer.Port.AckTimeout),
		Flows:      1, SendDepth: 1, Message: mtu.Bytes(), Iterations: 1,
	}, c.self.Port, c.link.peer.Port)
	if err != nil {
		return false, err
	}
	sent, _, err := c.trial(ctx, t, true, c.config.patience()/3)
	return sent.acked > 0, err
}

// Machines describes the two ends.
func (c *Client) Machines() (sender, receiver record.Machine) {
	return c.self.Machine, c.link.peer.Machine
}

func (c *Client) agree(cs record.Case) (terms, error) {
	t, err := agree(cs, c.self.Port, c.link.peer.Port)
	if err == nil && t.mtu > c.carried {
		err = fmt.Errorf("the network to %s drops packets of path MTU %v, though both ports carry them: use -m %v, or raise the MTU of the switches and routers between",
			c.link.name, t.mtu, c.carried)
	}
	return t, err
}

// Check says why a case cannot be run, if it cannot. Both ends make its buffers
// and QPs to find out, once for all the cases that need the same.
func (c *Client) Check(cs record.Case) error {
	t, err := c.agree(cs)
	needs := shape{cs.SRQSize, cs.Message, cs.Flows, cs.SendDepth}
	if err != nil || c.checked[needs] {
		return err
	}
	_, _, err = c.trial(context.Background(), t, true, 0)
	c.checked[needs] = err == nil
	return err
}

// Run runs a case once. A QP that fails is replaced, and shows in the figures.
func (c *Client) Run(ctx context.Context, cs record.Case) (record.Trial, error) {
	t, err := c.agree(cs)
	if err != nil {
		return record.Trial{}, err
	}
	patience := c.config.patience() + t.Stall.Duration() + t.rnrTimer().Duration() + 2*t.AckTimeout.Duration()
	sent, got, err := c.trial(ctx, t, false, patience)
	switch {
	case err != nil:
		return record.Trial{}, err
	case sent.stuck || sent.acked == 0 && sent.rnrErrors == 0 && got.Messages == 0:
		err = unreachable(c.self.Port, c.link, errors.New("it could before, but SENDs get no answer now"))
	case got.Messages < sent.acked || got.Messages > sent.posted:
		err = fmt.Errorf("%s got %d messages, but %d were sent and %d acknowledged: suspect a card or its driver",
			c.link.name, got.Messages, sent.posted, sent.acked)
	default:
		return sumUp(t, sent, got), nil
	}
	c.link.close(err)
	return record.Trial{}, err
}

// trial sets both ends up, and loads them unless patience is 0. If either end
// lacks the resources, the link remains; any later failure closes it.
func (c *Client) trial(ctx context.Context, t terms, rehearsal bool, patience time.Duration) (tally, *report, error) {
	if err := c.link.err(ctx); err != nil {
		c.link.close(err)
		return tally{}, nil, err
	}
	s, err := newSender(c.config, c.link, t)
	if err != nil {
		return tally{}, nil, err
	}
	defer s.close()

	c.link.send(message{Begin: &begin{t.Case, rehearsal}})
	m, err := c.link.receive(ctx)
	switch {
	case err != nil:
	case m.Refusal != "":
		return tally{}, nil, fmt.Errorf("on %s, %s", c.link.name, m.Refusal)
	case !m.Ready:
		err = c.link.outOfTurn()
	default:
		err = s.setUp(ctx)
	}
	if err == nil && patience > 0 {
		err = s.load(ctx, patience)
	}
	var got *report
	if err == nil {
		got, err = s.finish(ctx)
	}
	if err != nil {
		c.link.close(err)
	}
	return s.tally, got, err
}

// Close ends the sweep, and with it the server.
func (c *Client) Close() error {
	c.link.close(nil)
	return nil
}
