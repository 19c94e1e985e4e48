//go:build fabric

// Package fabric tests the daemon on InfiniBand where test/ib's one cable will not do:
// routers, subnets that merge, three hosts, pathd and broken MADs. Hosts are network
// namespaces with real TAPs, the real OpenSM answers their MADs through ibsim, and a
// simulated switch delivers their data by the LIDs that OpenSM has assigned.
//
// ibsim raises no port events and routes nothing. So each port is polled for its
// state, and the router is the switch's own.
package fabric

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/control"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/test/ibsim"
	"github.com/ipoibd/ipoibd/test/ibswitch"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	tap = "ibcm0"
	// patience bounds every wait. It is above the 30 s in which a path is refreshed.
	patience = 40 * time.Second
	// Sizes for ping: the first fits a datagram, and the second needs a connection.
	small, large = 56, 20000
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// await returns when done first gives no error.
func await(t *testing.T, done func() error) time.Time {
	t.Helper()
	for end := time.Now().Add(patience); ; time.Sleep(5 * time.Millisecond) {
		err := done()
		if err == nil {
			return time.Now()
		}
		if time.Now().After(end) {
			t.Fatalf("after %v: %v", patience, err)
		}
	}
}

// subnet is an OpenSM with a switch.
type subnet struct {
	*ibsim.Subnet
	t    *testing.T
	data *ibswitch.Switch
}

func newSubnet(t *testing.T, f *ibswitch.Fabric) *subnet {
	t.Helper()
	need.Tools(t, "ping")
	return &subnet{Subnet: ibsim.Start(t), t: t, data: f.NewSwitch()}
}

// configure adds lines to one of OpenSM's files, for its next start.
func (s *subnet) configure(file, lines string) {
	path := filepath.Join(s.Dir, file)
	old, err := os.ReadFile(path)
	check(s.t, err)
	check(s.t, os.WriteFile(path, append(old, lines+"\n"...), 0o600))
}

var subnetUp = regexp.MustCompile(`(?m)^(\w+ \d+ \d+:\d+:\d+) (\d{6}) .*SUBNET UP`)

// upAt returns when OpenSM last logged that the subnet is up.
func (s *subnet) upAt() time.Time {
	log, err := os.ReadFile(filepath.Join(s.Dir, "opensm.log"))
	check(s.t, err)
	all := subnetUp.FindAllSubmatch(log, -1)
	if len(all) == 0 {
		s.t.Fatalf("OpenSM's log does not say that the subnet is up:\n%s", log)
	}
	last := all[len(all)-1]
	at, err := time.ParseInLocation("2006 Jan 02 15:04:05.000000", fmt.Sprintf("%d %s.%s", time.Now().Year(), last[1], last[2]), time.Local)
	check(s.t, err)
	return at
}

// node is a host with a daemon.
type node struct {
	*host.Host
	t        *testing.T
	ip4, ip6 netip.Addr
	card     *ibswitch.Card
	daemon   *daemon.Daemon
	config   daemon.Config
}

// start runs a daemon on ibsim's host of that number.
func (s *subnet) start(number int, adjust ...func(*daemon.Config)) *node {
	t, name := s.t, "host"+strconv.Itoa(number)
	t.Helper()
	h, err := host.New()
	check(t, err)
	t.Cleanup(h.Close)
	n := &node{Host: h, t: t, ip4: netip.AddrFrom4([4]byte{198, 51, 100, byte(number)}), ip6: netip.MustParseAddr("2001:db8::" + strconv.Itoa(number))}

	port := s.Attach(name, true)
	state, err := port.Info()
	check(t, err)
	n.card, err = s.data.Plug(state, rand.Uint64(), func(to verbs.LID, mad []byte) { _ = port.Send(to, mad) })
	check(t, err)

	c := daemon.Config{
		Name: tap, Addrs: []netip.Prefix{netip.PrefixFrom(n.ip4, 24), netip.PrefixFrom(n.ip6, 64)}, NoCensus: true,
		Interface: datapath.Config{
			Mode: datapath.Connected, PKey: verbs.DefaultPKey,
			Tuning: datapath.Tuning{RNRTimer: daemon.DefaultRNRTimer, RNRRetry: daemon.DefaultRNRRetry, Retry: daemon.DefaultRetry},
		},
		Log:  slog.New(slog.NewTextHandler(t.Output(), nil)).With("host", number),
		Open: func(provider.Config) (verbs.Device, error) { return n.card, nil },
	}
	for _, f := range adjust {
		f(&c)
	}
	n.config = c
	check(t, h.Do(func() (err error) {
		n.daemon, err = daemon.Start(c)
		return err
	}))

	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := n.daemon.Run(ctx); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	})
	running.Go(func() { n.followPort(ctx, port) })
	t.Cleanup(func() { stop(); running.Wait() })
	return n
}

// followPort gives the card the MADs of ibsim's port, and its state.
func (n *node) followPort(ctx context.Context, port *ibsim.Port) {
	tick := time.NewTicker(10 * time.Millisecond)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case p := <-port.MADs:
			n.card.DeliverMAD(p.From.LID, p.MAD)
		case <-tick.C:
			state, err := port.Info()
			if err != nil {
				n.t.Error(err)
				return
			}
			n.card.SetState(state)
		}
	}
}

// status asks as `ipoibd status` does.
func (n *node) status() datapath.Status {
	n.t.Helper()
	var report control.Report
	check(n.t, n.Do(func() (err error) {
		report, err = control.Query()
		return err
	}))
	return report.Interfaces[0]
}

// ping makes one try. A large packet may not be fragmented, so only a connection can carry it.
func (n *node) ping(to netip.Addr, size int) error {
	_, err := n.Run("ping", "-c1", "-W0.1", "-Mdo", "-s", strconv.Itoa(size), to.String())
	return err
}

func (n *node) awaitCarrier() {
	n.t.Helper()
	await(n.t, func() error {
		if s := n.status(); !s.Carrier {
			return fmt.Errorf("%v has no carrier: %s", n.ip4, s.CarrierReason)
		}
		return nil
	})
}

// reach returns when a ping is first answered.
func (n *node) reach(to netip.Addr, size int) time.Time {
	n.t.Helper()
	return await(n.t, func() error {
		if err := n.ping(to, size); err != nil {
			s := n.status()
			return fmt.Errorf("%w\n%s %+v %+v", err, s.CarrierReason, s.Subnet, s.Peers)
		}
		return nil
	})
}

func since(from, to time.Time) time.Duration { return to.Sub(from).Round(time.Millisecond) }

func inDatagramMode(c *daemon.Config) { c.Interface.Mode = datapath.Datagram }
