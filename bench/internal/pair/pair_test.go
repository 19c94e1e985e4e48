package pair

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	serverIP = "192.0.2.2"
	timeout  = time.Minute
	// An Acknowledge is opcode 17, and the syndrome of an RNR NAK begins with the bits 001.
	countRNRNaks = "table inet t { chain c { type filter hook input priority 0; udp dport 4791 @th,64,8 17 @th,160,8 & 0xe0 == 0x20 counter; }; }"
)

// rig is a client's host, A, and a server's, B.
type rig struct {
	*host.Pair
	t              *testing.T
	client, server Config

	stopServer context.CancelFunc
	served     chan error
	mu         sync.Mutex
	said       strings.Builder
}

func newRig(t *testing.T) *rig {
	need.Root(t)
	t.Parallel()
	p, err := host.NewPair(4200, lab.Prefixes("192.0.2.1/24", "2001:db8::1/64"), lab.Prefixes(serverIP+"/24", "2001:db8::2/64"))
	lab.Check(t, err)
	t.Cleanup(p.Close)
	return &rig{Pair: p, t: t, client: Config{Device: host.Device}, server: Config{Device: host.Device}}
}

// hasty shortens the wait for an end that will never answer.
func (r *rig) hasty() *rig {
	r.client.silence, r.server.silence = 6*time.Second, 6*time.Second
	return r
}

func (r *rig) Write(b []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.said.Write(b)
}

// await waits until the server has said text.
func (r *rig) await(text string) {
	r.t.Helper()
	lab.Eventually(r.t, timeout, func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		if !strings.Contains(r.said.String(), text) {
			return fmt.Errorf("the server has not said %q, only:\n%s", text, r.said.String())
		}
		return nil
	})
}

func (r *rig) serve() {
	r.t.Helper()
	ctx, stop := context.WithCancel(r.t.Context())
	r.stopServer, r.served = stop, make(chan error, 1)
	go func() { r.served <- r.B.Do(func() error { return Serve(ctx, r.server, r) }) }()
	r.await("Waiting for a client on TCP port 18515")
}

func (r *rig) result(of <-chan error) error {
	r.t.Helper()
	select {
	case err := <-of:
		return err
	case <-time.After(timeout):
		r.t.Fatal("an end has not returned")
		return nil
	}
}

func (r *rig) dial(name string) (c *Client, err error) {
	err = r.A.Do(func() error {
		c, err = Dial(r.t.Context(), r.client, name)
		return err
	})
	if err == nil {
		r.t.Cleanup(func() { _ = c.Close() })
	}
	return c, err
}

func (r *rig) start() *Client {
	r.t.Helper()
	r.serve()
	c, err := r.dial(serverIP)
	lab.Check(r.t, err)
	return c
}

func (r *rig) check(c *Client, cs record.Case) error {
	return r.A.Do(func() error { return c.Check(cs) })
}

func (r *rig) run(c *Client, cs record.Case) (trial record.Trial) {
	r.t.Helper()
	lab.Check(r.t, r.A.Do(func() (err error) {
		trial, err = c.Run(r.t.Context(), cs)
		return err
	}))
	r.t.Log(trial.Figures)
	return trial
}

// runOn starts a case that lasts for an hour, and returns once its messages flow.
func (r *rig) runOn(ctx context.Context, c *Client) <-chan error {
	r.t.Helper()
	cs := plain()
	cs.Iterations, cs.Duration, cs.Stall, cs.StallGap = 0, 3600, 0.1, 0.001 // mostly asleep
	received := func() uint64 {
		link, err := r.B.Netlink().LinkByName(host.Device)
		lab.Check(r.t, err)
		return link.Attrs().Statistics.RxBytes
	}
	before, ran := received(), make(chan error, 1)
	go func() { ran <- r.A.Do(func() error { _, err := c.Run(ctx, cs); return err }) }()
	lab.Eventually(r.t, timeout, func() error {
		if received() < before+1<<20 {
			return errors.New("no load")
		}
		return nil
	})
	return ran
}

// drop discards what a rule matches as it comes to the server.
func (r *rig) drop(match string) {
	r.t.Helper()
	need.Tools(r.t, "nft")
	_, err := r.B.Run("nft", "table inet t { chain c { type filter hook input priority 0; "+match+" drop; }; }")
	lab.Check(r.t, err)
}

func (r *rig) connect() (conn net.Conn) {
	r.t.Helper()
	lab.Check(r.t, r.A.Do(func() (err error) {
		conn, err = net.Dial("tcp", serverIP+":18515")
		return err
	}))
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func plain() record.Case {
	return record.Case{
		Policy: srq.Fixed, SRQSize: 64, RNRTimer: 14, RNRRetry: verbs.RetryForever, AckTimeout: 17, Retry: 6,
		Traffic: record.Send, Senders: 1, Bursts: 1, Flows: 2, Message: 8192, SendDepth: 16, Iterations: 200,
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got %v, want an error with %q", err, part)
		}
	}
	t.Log(err)
}

func TestEveryMessageArrives(t *testing.T) {
	r := newRig(t)
	c := r.start()
	if sender, receiver := c.Machines(); !sender.Emulated || receiver.Provider != verbs.Soft || receiver.Device != host.Device {
		t.Errorf("the machines are %+v and %+v", sender, receiver)
	}
	for i, size := range []int{1, 17, 4097, 65536} {
		cs := plain()
		cs.Message, cs.SRQSize, cs.PathMTU = size, 400, []int{0, 256, 1024, 4096}[i]
		lab.Check(t, r.check(c, cs))
		trial := r.run(c, cs)
		r.await(fmt.Sprintf("Run %d: 400 messages received, 0 RNR NAKs sent.", i+1))
		for _, figure := range []record.Figure{record.RNRNaks, record.RNRWait, record.RNRErrors, record.RetryErrors, record.Drops, record.ProbesLost} {
			if n, known := trial.Figures[figure]; !known || n != 0 {
				t.Errorf("%s is %v, known: %v", figure, n, known)
			}
		}
		if _, known := trial.Figures[record.Reconnect]; known || len(trial.Latencies) != 400 || trial.Figures[record.Goodput] <= 0 || trial.Note != "" {
			t.Errorf("%d latencies, and the note %q", len(trial.Latencies), trial.Note)
		}
	}
	lab.Check(t, c.Close())
	lab.Check(t, r.result(r.served))
	r.await("Done. Runs: 4.")
}

func TestStallDrawsAsManyRNRNaksAsTheKernelSees(t *testing.T) {
	r := newRig(t)
	need.Tools(t, "nft", "ethtool")
	_, err := r.A.Run("nft", countRNRNaks)
	lab.Check(t, err)
	lab.Run(t, r.B, "ethtool -K eth0 tx-udp-segmentation off")
	cs := plain()
	cs.SRQSize, cs.Stall, cs.StallGap = 100, 0.2, 1e-6
	trial := r.run(r.start(), cs)

	f := trial.Figures
	naks := f[record.RNRNaks]
	if counted := lab.Run(t, r.A, "nft list ruleset"); naks == 0 || !strings.Contains(counted, fmt.Sprintf("packets %.0f ", naks)) {
		t.Errorf("%v RNR NAKs, but the kernel counted:\n%s", naks, counted)
	}
	if math.Abs(f[record.RNRWait]-naks*0.00128) > 1e-9 || f[record.RNRErrors] != 0 || f[record.PeakBacklog] != 100 || f[record.PeakMemory] != 100*8192 {
		t.Error("the figures do not fit a full SRQ")
	}
	empty := false
	for _, s := range trial.Timeline {
		empty = empty || s.Posted == 0 && s.Backlog == 100
	}
	if last := trial.Timeline[len(trial.Timeline)-1]; !empty || float64(*last.RNRNaks) != naks {
		t.Errorf("the timeline is %+v", trial.Timeline)
	}
	if slowest := record.NewRow(cs, []record.Trial{trial}).Figures[record.P999].Max; slowest < 0.1 {
		t.Errorf("no send waited for a stall: the slowest took %v s", slowest)
	}
}

func TestFailedQPsAreReplaced(t *testing.T) {
	r := newRig(t)
	cs := plain()
	cs.SRQSize, cs.RNRRetry, cs.Stall, cs.StallGap = 8, 0, 0.02, 0.001
	f := r.run(r.start(), cs).Figures
	if f[record.RNRErrors] < 3 || f[record.RNRErrors] != f[record.RNRNaks] || f[record.RNRWait] != 0 || f[record.Reconnect] <= 0 {
		t.Error("each RNR NAK should cost one QP, and no wait")
	}
	if f[record.ProbesLost] != f[record.Drops]/400 {
		t.Error("the fraction lost is not of all sends")
	}
	r.await(fmt.Sprintf("Run 1: %.0f messages received", 400-f[record.Drops]))
}

func TestGoodputIsWhatCameWithinTheDuration(t *testing.T) {
	r := newRig(t)
	cs := plain()
	// One SRQ's worth arrives, and is delivered only when the end of the load ends the stall.
	cs.Iterations, cs.Duration, cs.Stall, cs.StallGap, cs.SendDepth, cs.Flows = 0, 0.5, 60, 1e-6, 1, 1
	f := r.run(r.start(), cs).Figures
	if want := 8 * 8192 / 0.5; f[record.Goodput] != want {
		t.Errorf("want the goodput of the first message alone, %v", want)
	}
}

func TestCheckRefusesAndTheSweepGoesOn(t *testing.T) {
	r := newRig(t)
	lab.Run(t, r.B, "ip link set eth0 mtu 1500")
	c := r.start()
	cs := plain()
	cs.PathMTU = 4096
	wantError(t, r.check(c, cs), "use -m 1024")

	// A client that ignores the server's limits is refused by the server.
	c.link.peer.Port.MaxSRQDepth = maxBuffers
	cs = plain()
	cs.SRQSize = maxBuffers
	wantError(t, r.check(c, cs), "on "+serverIP, "(-r) is 1048576: use 1 to 262144")
	r.run(c, plain())
}

func TestStraysDoNotEndTheServer(t *testing.T) {
	r := newRig(t)
	r.serve()
	r.connect() // and says nothing
	for said, cause := range map[string]string{
		"GET / HTTP/1.0\r\n\r\n":                             "it is not `ipoibd bench rnr`",
		banner + "2\n":                                       "version 2",
		banner + "1\n{\"Hello\":{}}\n":                       "no port is as it describes",
		banner + "1\n" + strings.Repeat("x", maxLine) + "\n": "too long",
	} {
		_, _ = io.WriteString(r.connect(), said) // the server may hang up first
		r.await(cause)
	}
	c, err := r.dial(" [2001:db8::2]\r\n")
	lab.Check(t, err)
	r.run(c, plain())
}

func TestAbsentServerIsNamed(t *testing.T) {
	r := newRig(t).hasty()
	_, err := r.dial(serverIP)
	wantError(t, err, serverIP, "first start `ipoibd bench rnr")
	_, err = r.dial("no..name") // which is refused before any resolver is asked
	wantError(t, err, "no..name has no address")

	var other net.Listener
	lab.Check(t, r.B.Do(func() (err error) { other, err = net.Listen("tcp", ":18515"); return err }))
	defer func() { _ = other.Close() }()
	_, err = r.dial(serverIP)
	wantError(t, err, serverIP, "said nothing", "another port")
	wantError(t, r.B.Do(func() error { return Serve(t.Context(), r.server, io.Discard) }), "18515 is taken")

	r.drop("tcp dport 18515")
	_, err = r.dial(serverIP)
	wantError(t, err, serverIP+" does not answer", "let through")
}

func TestGIDsThatCannotMeet(t *testing.T) {
	for want, spoil := range map[string]func(*rig){
		"different IP versions": func(r *rig) { r.client.Device = "2001:db8::1" },
		"both have GID":         func(r *rig) { r.client.Device, r.server.Device = "lo", "lo" },
		"cannot reach GID 127":  func(r *rig) { r.server.Device = "lo" },
		"UDP port 4791":         func(r *rig) { r.drop("udp dport 4791") },
	} {
		t.Run(want, func(t *testing.T) {
			r := newRig(t).hasty()
			spoil(r)
			r.serve()
			_, err := r.dial(serverIP)
			wantError(t, err, want, serverIP)
			wantError(t, r.result(r.served), want, "192.0.2.1 gave up")
		})
	}
}

func TestNarrowNetworkIsFound(t *testing.T) {
	r := newRig(t)
	r.drop("udp dport 4791 meta length > 3000")
	c := r.start()
	cs := plain()
	wantError(t, r.check(c, cs), "drops packets of path MTU 4096", "use -m 2048")
	cs.PathMTU = 2048
	lab.Check(t, r.check(c, cs))
}

func TestInterruptEndsBoth(t *testing.T) {
	t.Run("client", func(t *testing.T) {
		r := newRig(t)
		ctx, interrupt := context.WithCancel(t.Context())
		ran := r.runOn(ctx, r.start())
		interrupt()
		wantError(t, r.result(ran), context.Canceled.Error())
		wantError(t, r.result(r.served), "192.0.2.1 gave up: it was interrupted")
	})
	t.Run("server", func(t *testing.T) {
		r := newRig(t)
		ran := r.runOn(t.Context(), r.start())
		r.stopServer()
		wantError(t, r.result(ran), serverIP+" gave up: it was interrupted")
		wantError(t, r.result(r.served), "with 0 of the runs done")
	})
	t.Run("waiting server", func(t *testing.T) {
		r := newRig(t)
		r.serve()
		r.connect()
		r.stopServer()
		wantError(t, r.result(r.served), "with 0 of the runs done")
	})
}

func TestLossInMidRunIsNamed(t *testing.T) {
	t.Run("cable", func(t *testing.T) {
		r := newRig(t).hasty()
		ran := r.runOn(t.Context(), r.start())
		lab.Run(t, r.B, "ip link set eth0 down")
		wantError(t, r.result(ran), serverIP+" has been silent")
		wantError(t, r.result(r.served), "192.0.2.1 has been silent")
	})
	t.Run("process", func(t *testing.T) {
		r := newRig(t)
		c := r.start()
		r.runOn(t.Context(), c)
		lab.Check(t, c.link.conn.Close())
		wantError(t, r.result(r.served), "192.0.2.1 hung up")
	})
	t.Run("RDMA alone", func(t *testing.T) {
		r := newRig(t).hasty()
		ran := r.runOn(t.Context(), r.start())
		r.drop("udp dport 4791")
		wantError(t, r.result(ran), "cannot reach GID "+serverIP, "no answer now")
		wantError(t, r.result(r.served), "192.0.2.1 gave up")
	})
}
