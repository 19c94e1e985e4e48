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

// probeTimeout, 268 ms, lets a probe be sent several times before it is given up.
const probeTimeout verbs.Timeout = 16

// ErrNoCredits is why a case of that policy cannot be run.
var ErrNoCredits = errors.New("the receiver's ipoibd is older than credits, and measures only fixed queues")

// Client is the sending end. It is for one goroutine.
type Client struct {
	config Config
	self   hello
	link   *link
	// pathMTU is the largest path MTU that has been seen to pass.
	pathMTU verbs.MTU
	checked map[shape]bool
}

// shape is the part of a case that takes resources.
type shape struct {
	buffers, message, flows, depth int
	policy                         srq.Policy
	memory                         int64
}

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
	conn, err := (&net.Dialer{Timeout: c.timeout()}).DialContext(ctx, "tcp", net.JoinHostPort(host, c.port()))
	if err != nil {
		return nil, dialError(ctx, err, host, c.port())
	}
	g, err := handshake(ctx, conn, self, c.timeout())
	if errors.Is(err, errProtocol) {
		err = fmt.Errorf("%w: end that program, or give both ends another port", err)
	}
	if err != nil {
		return nil, fmt.Errorf("TCP port %s of %s: %w", c.port(), host, err)
	}
	l, err := newLink(g, host, c.timeout())
	if err != nil {
		return nil, err
	}
	client := &Client{config: c, self: self, link: l, checked: map[shape]bool{}}
	if err := client.discoverMTU(ctx); err != nil {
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

// discoverMTU finds the largest path MTU that the network between the ports carries.
func (c *Client) discoverMTU(ctx context.Context) error {
	here, there := c.self.Port, c.link.peer.Port
	if err := compatible(here, there, c.link.name); err != nil {
		return err
	}
	if passed, err := c.probe(ctx, verbs.MTU256); err != nil {
		return err
	} else if !passed {
		return unreachable(here, c.link, errors.New("TCP passes, but a SEND gets no answer"))
	}
	for c.pathMTU = min(here.MTU, there.MTU); c.pathMTU > verbs.MTU256; c.pathMTU-- {
		if passed, err := c.probe(ctx, c.pathMTU); passed || err != nil {
			return err
		}
	}
	return nil
}

// probe reports whether one full packet is acknowledged.
func (c *Client) probe(ctx context.Context, mtu verbs.MTU) (bool, error) {
	t, err := negotiate(record.Case{
		Policy: srq.Fixed, SRQSize: 1, RNRTimer: 12, RNRRetry: 6, Retry: 6, PathMTU: mtu.Bytes(),
		AckTimeout: max(probeTimeout, c.self.Port.AckTimeout, c.link.peer.Port.AckTimeout),
		Flows:      1, SendDepth: 1, Message: mtu.Bytes(), Iterations: 1,
	}, c.self.Port, c.link.peer.Port)
	if err != nil {
		return false, err
	}
	sent, _, err := c.trial(ctx, t, true, c.config.timeout()/3)
	return sent.acked > 0, err
}

// Machines describes the two ends.
func (c *Client) Machines() (sender, receiver record.Machine) {
	return c.self.Machine, c.link.peer.Machine
}

func (c *Client) negotiate(cs record.Case) (params, error) {
	if cs.Policy == srq.Credits && !c.link.peer.Credits {
		return params{}, fmt.Errorf("%w: run this version on %s too, or give -r or --profile kernel,infinite", ErrNoCredits, c.link.name)
	}
	t, err := negotiate(cs, c.self.Port, c.link.peer.Port)
	if err == nil && t.mtu > c.pathMTU {
		err = fmt.Errorf("the network to %s drops packets of path MTU %v, though both ports carry them: use -m %v, or raise the MTU of the switches and routers between",
			c.link.name, t.mtu, c.pathMTU)
	}
	return t, err
}

// Check says why a case cannot be run, if it cannot. Both ends make its buffers
// and QPs to find out, once for all the cases that need the same.
func (c *Client) Check(cs record.Case) error {
	t, err := c.negotiate(cs)
	needs := shape{cs.SRQSize, cs.Message, cs.Flows, cs.SendDepth, cs.Policy, cs.SRQMemory}
	if err != nil || c.checked[needs] {
		return err
	}
	_, _, err = c.trial(context.Background(), t, true, 0)
	c.checked[needs] = err == nil
	return err
}

// Run runs a case once. A QP that fails is replaced, and shows in the figures.
func (c *Client) Run(ctx context.Context, cs record.Case) (record.Trial, error) {
	t, err := c.negotiate(cs)
	if err != nil {
		return record.Trial{}, err
	}
	timeout := c.config.timeout() + t.Stall.Duration() + t.rnrTimer().Duration() + 2*t.AckTimeout.Duration()
	sent, got, err := c.trial(ctx, t, false, timeout)
	switch {
	case err != nil:
		return record.Trial{}, err
	case sent.stuck || sent.acked == 0 && sent.rnrErrors == 0 && got.Messages == 0:
		err = unreachable(c.self.Port, c.link, errors.New("it could before, but SENDs get no answer now"))
	case got.Messages < sent.acked || got.Messages > sent.posted:
		err = fmt.Errorf("%s got %d messages, but %d were sent and %d acknowledged: suspect a card or its driver",
			c.link.name, got.Messages, sent.posted, sent.acked)
	default:
		return summarize(t, sent, got), nil
	}
	c.link.close(err)
	return record.Trial{}, err
}

// trial sets both ends up, and loads them unless timeout is 0. If either end
// lacks the resources, the link remains; any later failure closes it.
func (c *Client) trial(ctx context.Context, t params, rehearsal bool, timeout time.Duration) (sendStats, *report, error) {
	if err := c.link.err(ctx); err != nil {
		c.link.close(err)
		return sendStats{}, nil, err
	}
	s, err := newSender(c.config, c.link, t)
	if err != nil {
		return sendStats{}, nil, err
	}
	defer s.close()

	c.link.send(message{Begin: &begin{t.Case, rehearsal}})
	m, err := c.link.receive(ctx)
	switch {
	case err != nil:
	case m.Refusal != "":
		return sendStats{}, nil, fmt.Errorf("on %s, %s", c.link.name, m.Refusal)
	case !m.Ready:
		err = c.link.outOfTurn()
	default:
		err = s.setUp(ctx)
	}
	if err == nil && timeout > 0 {
		err = s.load(ctx, timeout)
	}
	var got *report
	if err == nil {
		got, err = s.finish(ctx)
	}
	if err != nil {
		c.link.close(err)
	}
	return s.sendStats, got, err
}

// Close ends the sweep, and with it the server.
func (c *Client) Close() error {
	c.link.close(nil)
	return nil
}
