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
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/datapath"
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
	{name: "no-offload", settings: "no-tcp-offload = true\nqueues = 1\nretry = 0\nack-timeout = '33ms'", single: true},
	{name: "bridge", settings: "srq-policy = 'fixed'\nsrq-size = 16\nrnr-retry = 1\nretry = 1", bridged: true},
}

// station is a namespace with addresses on the link: a host or a guest.
type station struct {
	*host.Host
	name   string
	owner  *node
	device string
	addrs  [2]netip.Addr // IPv4 and IPv6
}

func newStation(h *host.Host, name, device string, id int) *station {
	return &station{Host: h, name: name, device: device, addrs: [2]netip.Addr{
		netip.MustParseAddr(fmt.Sprintf("198.51.100.%d", id)), netip.MustParseAddr(fmt.Sprintf("2001:db8:1b::%d", id)),
	}}
}

// node is a host with a daemon. Its methods end the test if they fail.
type node struct {
	*station
	underlay
	profile profile
	id      int
	site    *site
	t       *testing.T
	dir     string // has its config file, and the files of its resolver
	daemon  *lab.Process
	cgroup  *lab.Cgroup // nil if there can be none
	began   usage

	// These are in its config: a second interface, 126 peers that are switched off, and one by name.
	second, absent bool
	lateName       string

	breaks, rnrBreaks, damaged tally
}

// site is all the hosts on one switch.
type site struct {
	t        *testing.T
	nodes    []*node
	stations []*station
	faults   []fault
}

func newSite(t *testing.T) *site {
	need.Root(t)
	need.Tools(t, "ip", "nstat", "nft", "ethtool", "unshare", "mount")
	network, err := host.NewNetwork(jumbo)
	lab.Check(t, err)
	t.Cleanup(network.Close)
	chosen, err := regexp.Compile(*only)
	lab.Check(t, err)
	s := &site{t: t, faults: slices.DeleteFunc(slices.Clone(faults), func(f fault) bool { return !chosen.MatchString(f.name) })}
	for i, p := range profiles {
		h, err := network.AddHost()
		lab.Check(t, err)
		n := &node{station: newStation(h, p.name, "ibcm0", i+1), underlay: underlay{mtu: jumbo}, profile: p, id: i + 1, site: s, t: t, dir: t.TempDir()}
		n.owner, n.cgroup = n, lab.NewCgroup(t)
		s.nodes, s.stations = append(s.nodes, n), append(s.stations, n.station)
		lab.Check(t, h.Sysctl("ipv6/conf/default/accept_dad", "0"))
		lab.Check(t, h.Sysctl("ipv4/ip_local_port_range", "32768 49151")) // below the source ports of connections
		lab.Check(t, n.nft(faultRules))
		if p.single {
			lab.Run(t, h, "ethtool -K eth0 tx-udp-segmentation off")
		}
		n.ip("link add under address " + n.outerMAC() + " up type bridge mcast_snooping 0")
		n.plug()
		lab.Check(t, os.WriteFile(n.dir+"/hosts", nil, 0o600))
		n.configure()
		n.launch()
		n.daemon.Await(t, time.Minute, "msg=ready")
		if p.bridged {
			s.stations = append(s.stations, n.addGuest(100+i))
		}
	}
	if s.nodes[0].cgroup == nil {
		t.Log("no cgroup is made tight: that needs the memory controller of cgroup v1, and no race detector")
		s.faults = slices.DeleteFunc(s.faults, func(f fault) bool { return f.part == cgroup })
	}
	if len(s.faults) == 0 {
		t.Fatalf("no fault matches %q", *only)
	}
	for _, st := range s.stations {
		// More would only queue for the CPU, and stretch TCP's timeouts to many seconds.
		lab.Check(t, st.Sysctl("ipv4/tcp_wmem", "4096 16384 524288"))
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
	guest := newStation(h, "guest", "eth0", id)
	guest.owner = n
	return guest
}

// configure writes the config file. With a second interface, a host that is not steady has a setting for which the first must be rebuilt.
func (n *node) configure() {
	text := fmt.Sprintf("metrics = '%s'\n[[interface]]\ndevice = 'lan'\nkeep = true\n%s\n", metricsAddress, n.profile.settings)
	peers := strings.Fields("192.0.2.99 " + n.lateName) // a port keeps the socket that its first listed peer brings
	for i := 0; n.absent && i < 126; i++ {
		peers = append(peers, fmt.Sprintf("192.0.2.%d", 100+i))
	}
	text += "peer = '" + strings.Join(peers, ",") + "'\n"
	if n.second {
		if !n.profile.steady {
			text += "path-mtu = 1024\n"
		}
		text += "[[interface]]\nname = 'second'\ndevice = 'lan'\npkey = 8001\nqueues = 1\n" // a port keeps any worker that it has had
	}
	lab.Check(n.t, os.WriteFile(n.dir+"/ipoibd.toml", []byte(text), 0o600))
}

// launch starts the daemon, with a hosts file of its own and no name server.
func (n *node) launch() {
	script := fmt.Sprintf("mount --bind %s/hosts /etc/hosts; mount --bind /dev/null /etc/resolv.conf; exec %s run --config %[1]s/ipoibd.toml", n.dir, lab.Binary)
	if n.cgroup != nil {
		script = "echo $$ >" + n.cgroup.Dir + "/cgroup.procs; " + script
	}
	n.daemon = lab.Start(n.t, n.Host, "unshare", "--mount", "--propagation", "private", "sh", "-ec", script)
}

func (n *node) status() datapath.Status {
	return lab.ParseStatus(n.t, lab.Run(n.t, n.Host, lab.Binary+" status ibcm0 --json"))
}

func (st *station) nft(commands string) error {
	_, err := st.Run("nft", commands)
	return err
}

// dial connects from inside the station.
func (st *station) dial(_ context.Context, network, address string) (c net.Conn, err error) {
	err = st.Do(func() error {
		c, err = (&net.Dialer{Timeout: time.Minute, KeepAlive: -1, Control: setCongestion}).Dial(network, address)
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
	workers                                      int
	srqMemory, resident, peak                    int
	// idleMemory is for the first credits of idle connections, which posted leaves out, and the rest of a chunk on each worker.
	idleMemory int
}

// count brings the tallies up to date, and returns the usage that status knows.
func (n *node) count() usage {
	s := n.status()
	n.breaks.see(s.Counters.RetryExceeded)
	n.rnrBreaks.see(s.Counters.RNRRetryExceeded)
	n.damaged.see(s.Drops["bad_icrc"])
	u := usage{workers: len(s.Workers), sendBuffers: s.SendBuffers, posted: s.SRQ.Posted, srqMemory: int(s.SRQ.MemoryBytes)}
	if idle := s.SRQ.Floor; s.SRQ.Policy == srq.Credits && idle > 0 {
		u.posted, u.idleMemory = u.posted-idle, idle*srq.SlotSize+len(s.Workers)*2*units.MiB
	}
	return u
}

func (n *node) goroutines() int {
	client := http.Client{Transport: &http.Transport{DialContext: n.dial, DisableKeepAlives: true}, Timeout: time.Minute}
	response, err := client.Get("http://" + metricsAddress + "/metrics")
	lab.Check(n.t, err)
	metrics, err := io.ReadAll(response.Body)
	lab.Check(n.t, err)
	lab.Check(n.t, response.Body.Close())
	return figure(n.t, string(metrics), "go_goroutines")
}

func (n *node) usage() usage {
	u := n.count()
	// A scrape or a census holds a few of each for a moment, so take the least of several.
	proc := fmt.Sprintf("/proc/%d/", n.daemon.Cmd.Process.Pid)
	for try := range 5 {
		goroutines := n.goroutines()
		if try == 0 || goroutines < u.goroutines {
			u.goroutines = goroutines
		}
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
