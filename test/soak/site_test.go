//go:build soak

package soak

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const metricsAddress = "127.0.0.1:9791"

// profile is what sets a host apart. Most have few retries, so that a short fault breaks their QPs.
type profile struct {
	name     string
	settings string // lines of the config file
	steady   bool   // its daemon is never ended
	bridged  bool   // it has a guest
	single   bool   // its packets cross the switch one by one, not in runs
}

var profiles = []profile{
	{name: "default", steady: true},
	{name: "clamp", settings: "srq-policy = 'clamp'\nsrq-memory = '16MiB'\nqueues = 2\nretry = 1", steady: true},
	{name: "queues", settings: "queues = 4\nretry = 1"},
	{name: "mtu1500", settings: "mtu = 1500\nqueues = 4\nretry = 1"},
	{name: "no-offload", settings: "no-tcp-offload = true\nqueues = 1\nretry = 0", single: true},
	{name: "bridge", settings: "srq-policy = 'fixed'\nsrq-size = 16\nrnr-retry = 1\nretry = 0", bridged: true},
}

// station is a namespace with addresses on the link: a host or a guest.
type station struct {
	*host.Host
	name   string
	device string
	addrs  [2]netip.Addr // IPv4 and IPv6
}

func newStation(h *host.Host, name, device string, id int) *station {
	return &station{h, name, device, [2]netip.Addr{
		netip.MustParseAddr(fmt.Sprintf("198.51.100.%d", id)), netip.MustParseAddr(fmt.Sprintf("2001:db8:1b::%d", id)),
	}}
}

// node is a host with a daemon. Its methods end the test if they fail.
type node struct {
	*station
	profile profile
	t       *testing.T
	file    string
	daemon  *lab.Process
	began   usage
	reloads int

	breaks, rnrBreaks, damaged tally
}

// site is all the hosts on one switch.
type site struct {
	t        *testing.T
	nodes    []*node
	stations []*station
}

func newSite(t *testing.T) *site {
	need.Root(t)
	need.Tools(t, "ip", "nstat", "nft", "ethtool")
	network, err := host.NewNetwork(9000)
	lab.Check(t, err)
	t.Cleanup(network.Close)
	s := &site{t: t}
	for i, p := range profiles {
		h, err := network.AddHost(lab.Prefixes(fmt.Sprintf("192.0.2.%d/24", i+1))...)
		lab.Check(t, err)
		n := &node{station: newStation(h, p.name, "ibcm0", i+1), profile: p, t: t, file: filepath.Join(t.TempDir(), "ipoibd.toml")}
		s.nodes, s.stations = append(s.nodes, n), append(s.stations, n.station)
		lab.Check(t, h.Sysctl("ipv6/conf/default/accept_dad", "0"))
		lab.Check(t, n.nft(faultRules))
		if p.single {
			lab.Run(t, h, "ethtool -K eth0 tx-udp-segmentation off")
		}
		n.configure()
		n.start()
		if p.bridged {
			s.stations = append(s.stations, n.addGuest(100+i))
		}
	}
	for _, st := range s.stations {
		// More would only queue for the CPU, and stretch TCP's timeouts to many seconds.
		lab.Check(t, st.Sysctl("ipv4/tcp_wmem", "4096 16384 1048576"))
		lab.Run(t, st.Host, fmt.Sprintf("ip link set %s up", st.device))
		lab.Run(t, st.Host, fmt.Sprintf("ip addr add %v/24 dev %s", st.addrs[0], st.device))
		lab.Run(t, st.Host, fmt.Sprintf("ip addr add %v/64 dev %s nodad", st.addrs[1], st.device))
	}
	for _, n := range s.nodes {
		n.began = n.usage()
	}
	return s
}

// addGuest puts the interface in a bridge, with a new namespace on another of its ports.
func (n *node) addGuest(id int) *station {
	h, err := host.New()
	lab.Check(n.t, err)
	n.t.Cleanup(h.Close)
	lab.Check(n.t, h.Sysctl("ipv6/conf/default/accept_dad", "0"))
	resident := lab.Start(n.t, h, "sleep", "infinity").Cmd.Process.Pid // by which ip can name the namespace
	for _, command := range []string{
		"ip link add br0 address 02:00:00:00:00:01 type bridge",
		fmt.Sprintf("ip link add guest mtu 65520 type veth peer name eth0 mtu 65520 netns %d", resident),
		"ip link set ibcm0 master br0 up",
		"ip link set guest master br0 up",
	} {
		lab.Run(n.t, n.Host, command)
	}
	n.device = "br0"
	return newStation(h, "guest", "eth0", id)
}

// configure writes the config file. Every other one has a second interface, and
// on a host that is not steady, a setting for which the first must be rebuilt.
func (n *node) configure() {
	text := fmt.Sprintf("metrics = '%s'\n[[interface]]\ndevice = 'eth0'\nkeep = true\n%s\n", metricsAddress, n.profile.settings)
	if n.reloads%2 == 1 {
		if !n.profile.steady {
			text += "path-mtu = 2048\n"
		}
		text += "[[interface]]\nname = 'second'\ndevice = 'eth0'\npkey = 8001\nqueues = 1\n" // a port keeps any worker that it has had
	}
	lab.Check(n.t, os.WriteFile(n.file, []byte(text), 0o600))
}

func (n *node) start() { n.daemon = lab.Daemon(n.t, n.Host, "--config "+n.file) }

func (st *station) nft(commands string) error {
	_, err := st.Run("nft", commands)
	return err
}

// dial connects from inside the station.
func (st *station) dial(_ context.Context, network, address string) (c net.Conn, err error) {
	err = st.Do(func() error {
		c, err = (&net.Dialer{Timeout: time.Minute, KeepAlive: -1}).Dial(network, address)
		return err
	})
	return c, err
}

// tally adds up a counter that starts again with each daemon.
type tally struct{ sum, last uint64 }

func (c *tally) see(now uint64) {
	if now < c.last {
		c.last = 0
	}
	c.sum, c.last = c.sum+now-c.last, now
}

// usage is what a daemon holds.
type usage struct {
	sendBuffers, posted, descriptors, goroutines int
	srqMemory, resident, peak                    int
	// idleMemory is for the first credits of idle connections, which posted leaves out, and the rest of a chunk on each worker.
	idleMemory int
}

// count brings the tallies up to date, and returns the usage that status knows.
func (n *node) count() usage {
	s := lab.ParseStatus(n.t, lab.Run(n.t, n.Host, lab.Binary+" status ibcm0 --json"))
	n.breaks.see(s.Counters.RetryExceeded)
	n.rnrBreaks.see(s.Counters.RNRRetryExceeded)
	n.damaged.see(s.Drops["bad_icrc"])
	u := usage{sendBuffers: s.SendBuffers, posted: s.SRQ.Posted, srqMemory: int(s.SRQ.MemoryBytes)}
	if idle := s.SRQ.Floor; s.SRQ.Policy == srq.Credits && idle > 0 {
		u.posted, u.idleMemory = u.posted-idle, idle*srq.SlotSize+len(s.Workers)*2*units.MiB
	}
	return u
}

func (n *node) usage() usage {
	u := n.count()
	client := http.Client{Transport: &http.Transport{DialContext: n.dial}, Timeout: time.Minute}
	response, err := client.Get("http://" + metricsAddress + "/metrics")
	lab.Check(n.t, err)
	metrics, err := io.ReadAll(response.Body)
	lab.Check(n.t, err)
	lab.Check(n.t, response.Body.Close())
	u.goroutines = figure(n.t, string(metrics), "go_goroutines")

	// A scrape or a census holds a few of each for a moment, so take the least of several.
	proc := fmt.Sprintf("/proc/%d/", n.daemon.Cmd.Process.Pid)
	for try := range 5 {
		time.Sleep(10 * time.Millisecond)
		open, err := os.ReadDir(proc + "fd")
		lab.Check(n.t, err)
		if try == 0 || len(open) < u.descriptors {
			u.descriptors = len(open)
		}
	}
	// The socket of a source port is opened when a pair of workers first needs it, and kept.
	const maxSourcePorts = 4 * 4
	sockets := lab.Run(n.t, n.Host, "ss -Huanp sport >= 49152")
	u.descriptors -= min(strings.Count(sockets, fmt.Sprintf("pid=%d,", n.daemon.Cmd.Process.Pid)), maxSourcePorts)
	status, err := os.ReadFile(proc + "status")
	lab.Check(n.t, err)
	u.resident, u.peak = figure(n.t, string(status), "VmRSS:")<<10, figure(n.t, string(status), "VmHWM:")<<10
	return u
}

// figure returns the number after name, at the start of a line of text.
func figure(t *testing.T, text, name string) int {
	match := regexp.MustCompile(`(?m)^` + name + `\s+(\d+)`).FindStringSubmatch(text)
	if match == nil {
		t.Fatalf("no %s in:\n%s", name, strings.TrimSpace(text))
	}
	n, err := strconv.Atoi(match[1])
	lab.Check(t, err)
	return n
}
