//go:build soak

package soak

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
)

// faultRules act on what reaches a host while its UDP port is in one of the sets. The kernel removes it from the
// first on time. The first byte after the UDP header is the opcode, and RC's are below 32.
const faultRules = `table netdev soak {
	set cut { type inet_service; flags timeout; }
	set lossy { type inet_service; }
	set noisy { type inet_service; }
	set narrow { type inet_service; }
	chain in {
		type filter hook ingress device eth0 priority 0;
		udp dport @cut @th,64,8 < 32 drop
		udp dport @lossy numgen random mod 100 < 3 drop
		udp dport @noisy udp length > 200 numgen random mod 100 < 3 @th,1280,16 set 0x5aa5
		udp dport @narrow udp length > 1480 drop
	}
}`

// part is what a fault takes hold of. A host has faults together only in different parts.
type part int

const (
	process part = iota
	device
	wire
	routing
	cgroup
)

// fault is trouble for one host.
type fault struct {
	name  string
	part  part
	fatal bool
	// says, if set, is in the lines that the daemon logs of it: at least one, and no reason twice.
	says string
	// seldom says that the daemon does not log it each time that it comes back.
	seldom bool
	// begin returns the cure, which does not wait for the daemon to notice.
	begin func(*node, *rand.Rand) (end func())
}

var faults = []fault{
	{name: "kill", part: process, fatal: true, begin: stopBy(syscall.SIGKILL)},
	{name: "restart", part: process, fatal: true, begin: stopBy(syscall.SIGTERM)},
	{name: "freeze", part: process, begin: freeze},
	{name: "reload", part: process, begin: func(n *node, _ *rand.Rand) func() {
		n.second = !n.second
		n.reload()
		return func() {}
	}},
	{name: "late name", part: process, says: "does not resolve", begin: listLateName},
	{name: "absent peers", part: process, begin: func(n *node, _ *rand.Rand) func() {
		n.absent = true
		n.reload()
		return func() {
			n.absent = false
			n.reload()
		}
	}},

	{name: "loss", part: wire, begin: filter("lossy")},
	{name: "damage", part: wire, begin: filter("noisy")},
	{name: "narrow hop", part: wire, begin: filter("narrow")},

	{name: "device deleted", part: device, says: "waiting", begin: func(n *node, _ *rand.Rand) func() {
		n.ip("link del lan")
		return n.plug
	}},
	{name: "device bridged", part: device, begin: func(n *node, _ *rand.Rand) func() {
		n.ip("addr flush dev " + n.beneath())
		n.enslaved = !n.enslaved
		return n.arrange
	}},
	{name: "new address", part: device, says: "waiting", begin: func(n *node, _ *rand.Rand) func() {
		n.ip("addr flush dev " + n.beneath())
		n.moved = !n.moved
		return n.arrange
	}},
	{name: "new MTU", part: device, begin: func(n *node, r *rand.Rand) func() {
		n.ip("link set lan mtu 1280")
		n.mtu = []int{1500, 2200, jumbo, jumbo}[r.IntN(4)]
		return n.arrange
	}},
	{name: "bridge loop", part: device, says: "is bridged to the network", seldom: true, begin: bridgeLoop},

	{name: "route loop", part: routing, begin: routeLoop},
	{name: "new MAC", part: routing, begin: func(n *node, r *rand.Rand) func() {
		n.ip(fmt.Sprintf("link set %s address 02:00:00:01:%02x:%02x", n.device, n.id, r.IntN(256)))
		return func() {}
	}},
	{name: "tight cgroup", part: cgroup, begin: squeeze},
}

func filter(set string) func(*node, *rand.Rand) func() {
	return func(n *node, _ *rand.Rand) func() {
		lab.Check(n.t, n.nft("add element netdev soak "+set+" { 4791 }"))
		return func() { lab.Check(n.t, n.nft("flush set netdev soak "+set)) }
	}
}

func stopBy(signal syscall.Signal) func(*node, *rand.Rand) func() {
	return func(n *node, _ *rand.Rand) func() {
		if err := n.daemon.Stop(signal); signal == syscall.SIGTERM {
			lab.Check(n.t, err)
		}
		n.breaks.last, n.rnrBreaks.last, n.damaged.last = 0, 0, 0
		return n.launch
	}
}

func (n *node) signal(s syscall.Signal) { lab.Check(n.t, n.daemon.Cmd.Process.Signal(s)) }

func freeze(n *node, _ *rand.Rand) func() {
	n.signal(syscall.SIGSTOP)
	return func() { n.signal(syscall.SIGCONT) }
}

func (n *node) reload() {
	n.configure()
	seen := len(n.daemon.Output())
	n.signal(syscall.SIGHUP)
	lab.Eventually(n.t, time.Minute, func() error {
		if log := n.daemon.Output()[seen:]; !strings.Contains(log, "msg=reloaded") {
			return fmt.Errorf("%s has not reloaded:\n%s", n.name, log)
		}
		return nil
	})
}

// listLateName gives the daemon a peer that its hosts file lacks. It has no name server.
func listLateName(n *node, r *rand.Rand) func() {
	n.lateName = fmt.Sprintf("late%d.example", r.Uint32())
	n.reload()
	return func() {
		other := n.site.nodes[n.id%len(n.site.nodes)]
		lab.Check(n.t, os.WriteFile(n.dir+"/hosts", fmt.Appendf(nil, "%s %s\n", other.outer(), n.lateName), 0o600))
	}
}

// bridgeLoop puts the interface in the bridge that it runs on.
func bridgeLoop(n *node, _ *rand.Rand) func() {
	if !n.enslaved {
		n.ip("addr flush dev lan")
		n.enslaved = true
		n.arrange()
	}
	n.ip("link set ibcm0 master under")
	if n.profile.bridged {
		return func() { n.ip("link set ibcm0 master br0") }
	}
	return func() { n.ip("link set ibcm0 nomaster") }
}

// routeLoop has the way to each peer lead into the interface.
func routeLoop(n *node, _ *rand.Rand) func() {
	var routes []string
	for _, other := range n.site.nodes {
		if other != n {
			routes = append(routes, fmt.Sprintf("route replace %s via %v proto static", other.outer(), other.addrs[0]))
		}
	}
	n.ip(routes...)
	return func() { n.ip("route flush proto static") }
}

// squeeze lowers the limit of the daemon's cgroup to 64 MiB, or to a little more than it holds.
func squeeze(n *node, _ *rand.Rand) func() {
	lab.Eventually(n.t, time.Minute, func() error { return n.cgroup.SetLimit(max(64, n.cgroup.MiB("usage_in_bytes")+16)) })
	return func() { lab.Check(n.t, n.cgroup.SetLimit(-1)) }
}
