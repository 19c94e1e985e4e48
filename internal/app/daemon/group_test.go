package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

const patience = 20 * time.Second

// partition returns host h's interface ibcmN, at 10.N.0.h in partition 0x800N.
func partition(n, h int, adjust ...func(*Config)) Config {
	c := Config{
		Name: fmt.Sprintf("ibcm%d", n), Device: host.Device, Addrs: lab.Prefixes(fmt.Sprintf("10.%d.0.%d/24", n, h)), NoCensus: true,
		Interface: datapath.Config{
			Mode: datapath.Connected, PKey: verbs.PKey(0x8000 + n), Tuning: datapath.Tuning{RNRTimer: DefaultRNRTimer, RNRRetry: DefaultRNRRetry, Retry: DefaultRetry},
		},
	}
	for _, f := range adjust {
		f(&c)
	}
	return c
}

func onDevice(device string) func(*Config) { return func(c *Config) { c.Device = device } }
func named(name string) func(*Config)      { return func(c *Config) { c.Name = name } }
func inDatagramMode(c *Config)             { c.Interface.Mode = datapath.Datagram }
func inBand(c *Config)                     { c.CM = datapath.InBand }

// running is a group in a host.
type running struct {
	*Group
	t    *testing.T
	host *host.Host
	wait func() error // for Run
}

func run(t *testing.T, h *host.Host, configs ...Config) *running {
	t.Helper()
	r := &running{t: t, host: h}
	lab.Check(t, h.Do(func() (err error) {
		r.Group, err = StartGroup(configs, slog.New(slog.NewTextHandler(t.Output(), nil)))
		return err
	}))
	ctx, stop := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- r.Run(ctx) }()
	r.wait = sync.OnceValue(func() error { return <-ended })
	t.Cleanup(func() { stop(); _ = r.wait() })
	return r
}

// hosts returns two hosts, each with two addresses on its device.
func hosts(t *testing.T) (a, b *host.Host) {
	need.Root(t)
	need.Tools(t, "ip", "ping")
	pair, err := host.NewPair(9000, lab.Prefixes("192.0.2.1/24", "192.0.2.101/24"), lab.Prefixes("192.0.2.2/24", "192.0.2.102/24"))
	lab.Check(t, err)
	t.Cleanup(pair.Close)
	return pair.A, pair.B
}

func (r *running) apply(configs ...Config) {
	r.t.Helper()
	lab.Check(r.t, r.Apply(configs))
}

func (r *running) run(command string) string {
	r.t.Helper()
	return lab.Run(r.t, r.host, command)
}

// reach needs a connection.
func (r *running) reach(addr string) {
	r.t.Helper()
	lab.Eventually(r.t, patience, func() error {
		_, err := r.host.Run("ping", "-c1", "-i0.02", "-w2", "-s20000", addr)
		return err
	})
}

// on returns an interface's place on a port.
func (r *running) on(name string) *attachment {
	r.changing.Lock()
	defer r.changing.Unlock()
	return r.named(name).attached()
}

func (r *running) names() (names []string) {
	report, _ := r.Report()
	for _, s := range report.Interfaces {
		names = append(names, s.Name)
	}
	slices.Sort(names)
	return names
}

// state is what an operator can see of the host's interfaces.
func (r *running) state() string {
	text := r.run("ip -o -4 addr") + r.run("ip route")
	for line := range strings.Lines(r.run("ip -o link")) {
		words := strings.Fields(line)
		text += fmt.Sprintln(words[0], words[1], words[4])
	}
	report, err := r.Report()
	lab.Check(r.t, err)
	var all []string
	for _, s := range report.Interfaces {
		all = append(all, fmt.Sprintln(s.Name, s.MAC, s.Address, s.PKey, s.Mode, s.CM, s.Retries))
	}
	slices.Sort(all)
	return text + strings.Join(all, "")
}

func TestCheck(t *testing.T) {
	limited := func(c *Config) { c.Interface.PKey = 0x0001 }
	for _, c := range []struct {
		second  Config
		device  string // of the first
		setting string
	}{
		{partition(2, 1), "eth0", ""},
		{partition(1, 1, named("b"), onDevice("eth1"), inBand), "eth0", ""},
		{partition(1, 1, named("b"), onDevice("mlx5_0:1"), func(c *Config) { c.GIDIndex = new(3) }), "mlx5_0:1", ""},
		{partition(2, 1, named("ibcm1"), onDevice("eth1")), "eth0", "name"},
		{partition(2, 1, named("a/b")), "eth0", "name"},
		{partition(2, 1, named("b"), limited), "eth0", "pkey"},
		{partition(1, 1, named("b"), onDevice("mlx5_0/1")), "mlx5_0:1", "pkey"},
		{partition(1, 1, named("b"), onDevice("2001:DB8:0::1")), "2001:db8::1", "pkey"},
		{partition(2, 1, inBand), "eth0", "cm"},
		{partition(2, 1, func(c *Config) { c.NoOffload = true }), "eth0", "no-udp-offload"},
		{partition(2, 1, func(c *Config) { c.MTU = 5 }), "eth0", "mtu"},
		{partition(2, 1, func(c *Config) { c.Addrs = lab.Prefixes("224.0.0.1/24") }), "eth0", "addr"},
	} {
		err := Check([]Config{partition(1, 1, onDevice(c.device)), c.second})
		if e, ok := errors.AsType[*ConfigError](err); ok != (c.setting != "") || ok && (e.Index != 1 || e.Setting != c.setting) {
			t.Errorf("%+v: got %#v, want a fault in %q", c.second, err, c.setting)
		}
	}
	if Check(nil) == nil {
		t.Error("no interface at all passes")
	}
}

func TestInterfacesOfOnePortDifferInWorkers(t *testing.T) {
	workers := func(n int) func(*Config) { return func(c *Config) { c.Interface.Workers = n } }
	ha, hb := hosts(t)
	first := []Config{partition(1, 1, workers(1)), partition(2, 1, workers(3))}
	a := run(t, ha, first...)
	run(t, hb, partition(1, 2), partition(2, 2), partition(3, 2))
	if err := a.Apply(append(first, partition(3, 1, workers(64)))); err != nil {
		t.Fatal(err)
	}
	report, err := a.Report()
	if err != nil {
		t.Fatal(err)
	}
	for n, want := range []int{1, 2, 16} {
		a.reach(fmt.Sprintf("10.%d.0.2", n+1))
		if got := len(report.Interfaces[n].Workers); got != want {
			t.Errorf("interface %d has %d workers, want %d", n, got, want)
		}
	}
}

func TestChangesKeepTheTAP(t *testing.T) {
	ha, hb := hosts(t)
	a, b := run(t, ha, partition(1, 1), partition(2, 1, onDevice("192.0.2.1"))), run(t, hb, partition(1, 2), partition(2, 2), partition(3, 2))
	a.run("ip route add 203.0.113.0/24 via 10.2.0.2")
	a.run("ip addr add 10.9.0.1/24 dev ibcm2")
	index := func() string { return strings.Fields(a.run("ip -o link show ibcm2"))[0] }
	defaultMTU := map[datapath.Mode]int{datapath.Connected: 65520, datapath.Datagram: 4092}
	was, first := index(), a.on("ibcm1")

	for _, step := range []struct {
		name    string
		adjust  func(*Config)
		inPlace bool
	}{
		{"address", func(c *Config) { c.Addrs = lab.Prefixes("10.2.0.11/24", "2001:db8:2::1/64") }, true},
		{"MTU and prefix length", func(c *Config) { c.Addrs, c.MTU = lab.Prefixes("10.2.0.1/24", "2001:db8:2::1/48"), 30000 }, true},
		{"hosts and retries", func(c *Config) {
			c.Peers, c.Allow, c.Interface.Retry = []string{"192.0.2.2"}, lab.Prefixes("10.0.0.0/8"), 3
		}, true},
		{"SRQ", func(c *Config) { c.Interface.SRQ.Policy = srq.Fixed }, false},
		{"mode", inDatagramMode, false},
		{"port", onDevice("192.0.2.101"), false},
		{"all back", func(*Config) {}, false},
	} {
		c, before := partition(2, 1, step.adjust), a.on("ibcm2")
		a.apply(partition(1, 1), c)
		if inPlace := a.on("ibcm2") == before; inPlace != step.inPlace || index() != was || a.on("ibcm1") != first {
			t.Errorf("%s: in place: %t, index %s", step.name, inPlace, index())
		}
		addrs := a.run("ip -o addr show ibcm2 scope global")
		for _, prefix := range append(c.Addrs, netip.MustParsePrefix("10.9.0.1/24")) {
			if !strings.Contains(addrs, prefix.String()) || strings.Count(addrs, "\n") != len(c.Addrs)+1 {
				t.Errorf("%s: want %v among just these: %s", step.name, prefix, addrs)
			}
		}
		if mtu := fmt.Sprintf("mtu %d ", cmp.Or(c.MTU, defaultMTU[c.Interface.Mode])); !strings.Contains(a.run("ip link show ibcm2"), mtu) {
			t.Errorf("%s: no %s", step.name, mtu)
		}
		if !strings.Contains(a.run("ip route"), "203.0.113.0/24") {
			t.Fatalf("%s: the route is gone", step.name)
		}
		a.reach("10.2.0.2")
	}

	// Two interfaces swap partitions, one takes another's under a new name, and the whole port is made anew.
	as := func(key verbs.PKey, addr string) func(*Config) {
		return func(c *Config) { c.Interface.PKey, c.Addrs = key, lab.Prefixes(addr) }
	}
	a.apply(partition(1, 1, as(0x8002, "10.2.0.1/24")), partition(2, 1, as(0x8001, "10.1.0.1/24")))
	b.reach("10.2.0.1")
	a.apply(partition(2, 1, named("storage"), inBand), partition(3, 1, named("ibcm2"), inBand))
	b.reach("10.2.0.1")
	b.reach("10.3.0.1")
	if names := a.names(); !slices.Equal(names, []string{"ibcm2", "storage"}) || index() != was {
		t.Errorf("%v are left, and the index is %s", names, index())
	}
}

func TestAFailedApplyChangesNothing(t *testing.T) {
	ha, hb := hosts(t)
	a := run(t, ha, partition(1, 1), partition(2, 1), partition(3, 1))
	run(t, hb, partition(1, 2), partition(2, 2), partition(3, 2))
	a.run("ip route add 203.0.113.0/24 via 10.3.0.2")
	was := a.state()

	ports := func() int { a.mu.Lock(); defer a.mu.Unlock(); return len(a.ports) }
	broken := func(provider.Config) (verbs.Device, error) { return nil, errors.New("broken") }
	for _, c := range []struct {
		setting string
		adjust  func(*Config)
		early   bool // it is found before any interface is taken off its port
	}{
		{"device", onDevice("192.0.2.1/24"), true},
		{"device", func(c *Config) { c.Device, c.Open = "other", broken }, true},
		{"name", named("eth0"), true},
		{"pkey", func(c *Config) { c.Device, c.Interface.PKey = "192.0.2.1", 0x8001 }, true},
		{"addr", func(c *Config) { c.Addrs = lab.Prefixes("192.0.2.77/24") }, true},
		{"addr", func(c *Config) { c.Device, c.Addrs = "192.0.2.101", lab.Prefixes("192.0.2.77/24") }, true},
		{"peer", func(c *Config) { c.Peers = []string{"2001:db8::1"} }, true},
		{"", func(c *Config) { c.Interface.SRQ.MemoryLimit = 1 }, true},
		{"", func(c *Config) { c.Interface.SRQ.MemoryLimit, c.Interface.PKey = 1, 0x8003 }, false},
	} {
		before := a.on("ibcm3")
		err := a.Apply([]Config{
			partition(1, 1, func(c *Config) {
				c.MTU, c.Addrs, c.Keep, c.Interface.Retry = 9000, lab.Prefixes("10.1.0.9/24"), true, 1
			}),
			partition(2, 1, inDatagramMode), partition(4, 1, func(c *Config) { c.Keep = true }), partition(5, 1, c.adjust),
		})
		if e, ok := errors.AsType[*ConfigError](err); !ok || e.Index != 3 || e.Setting != c.setting {
			t.Fatalf("got %#v, want a fault in %q", err, c.setting)
		}
		if now := a.state(); now != was || ports() != 1 || c.early != (a.on("ibcm3") == before) {
			t.Fatalf("%v turned\n%s\ninto\n%s", err, was, now)
		}
	}
	for n := range 3 {
		a.reach(fmt.Sprintf("10.%d.0.2", n+1))
	}
}

// resources counts the process's descriptors and goroutines.
func resources(t *testing.T) [2]int {
	fds, err := os.ReadDir("/proc/self/fd")
	lab.Check(t, err)
	return [2]int{len(fds), runtime.NumGoroutine()}
}

func TestComingAndGoingLeaksNothing(t *testing.T) {
	ha, hb := hosts(t)
	a := run(t, ha, partition(1, 1))
	run(t, hb, partition(1, 2), partition(2, 2), partition(3, 2))
	round := func() {
		a.apply(partition(1, 1), partition(2, 1), partition(3, 1, onDevice("192.0.2.101")))
		a.reach("10.2.0.2")
		a.apply(partition(1, 1), partition(2, 1, inDatagramMode))
		a.apply(partition(1, 1))
	}
	round()
	before := resources(t)
	for range 8 {
		round()
	}
	lab.Eventually(t, patience, func() error {
		if now := resources(t); now[0] > before[0] || now[1] > before[1] {
			return fmt.Errorf("descriptors and goroutines went from %v to %v", before, now)
		}
		return nil
	})
	lab.Check(t, a.Ping())
}

func TestInterfacesEndOneByOne(t *testing.T) {
	ha, hb := hosts(t)
	for _, command := range []string{"ip link add eth1 type veth peer eth2", "ip link set eth1 up", "ip link set eth2 up", "ip addr add 198.18.0.1/24 dev eth1"} {
		lab.Run(t, ha, command)
	}
	configs := []Config{partition(1, 1), partition(2, 1), partition(3, 1, onDevice("eth1"))}
	a := run(t, ha, configs...)
	run(t, hb, partition(1, 2), partition(2, 2))
	left := func(want ...string) {
		t.Helper()
		lab.Eventually(t, patience, func() error {
			if links, names := a.run("ip -o link show type tun"), a.names(); !slices.Equal(names, want) || strings.Count(links, "\n") != len(want) {
				return fmt.Errorf("%v are left, with %s", names, links)
			}
			return nil
		})
	}

	a.run("ip link del ibcm2")
	a.apply(configs...) // at once, whether or not the loop has noticed
	a.reach("10.2.0.2")
	a.run("ip link del ibcm2")
	left("ibcm1", "ibcm3")
	a.run("ip link del eth1")
	a.apply(configs[0], configs[2])
	left("ibcm1", "ibcm3")
	a.run("ip link del ibcm3") // which is waiting
	left("ibcm1")
	a.reach("10.1.0.2")

	a.run("ip link del ibcm1")
	lab.Check(t, a.wait())
	if a.Ping() == nil || a.Apply(configs[:1]) == nil {
		t.Error("the group answers after its end")
	}
}
