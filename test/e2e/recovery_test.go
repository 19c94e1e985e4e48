package e2e

import (
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// outage is something that takes a host off the link for a while.
type outage struct {
	name       string
	flags      string
	begin, end func(*node)
}

func setLink(args string) func(*node) { return func(n *node) { n.run("ip link set " + args) } }

func setCable(state string) func(*node) {
	return func(n *node) { lab.Run(n.t, n.network.Switch, "ip link set "+n.network.Port(n.Host)+" "+state) }
}

var outages = []outage{
	{"interface down", "", setLink("ibcm0 down"), setLink("ibcm0 up")},
	{"underlay down", "", setLink("eth0 down"), setLink("eth0 up")},
	{"cable pulled", "", setCable("down"), setCable("up")},
	{"stopped", "", (*node).stop, func(n *node) { n.start("") }},
	{"killed", "", (*node).kill, func(n *node) { n.start("") }},
	{"killed with --keep", "--keep", (*node).kill, func(n *node) { n.start("--keep") }},
}

func TestRecovery(t *testing.T) {
	t.Parallel()
	for _, o := range outages {
		t.Run(o.name, func(t *testing.T) {
			t.Parallel()
			a, b := jumbo.pair(t, "", o.flags)
			c := startCapture(a, b)
			// Too large for a datagram, so an answer shows that both connections work.
			const large = "-M do -s 5000 "
			a.ping(large + b.v4)
			a.ping(large + b.v6)
			mac := b.mac()

			// Whichever side speaks first has to mend the link, so each gets an outage of its own.
			for _, first := range []struct {
				name string
				from *node
				to   string
			}{{"to it", a, b.v4}, {"from it", b, a.v4}, {"to it over IPv6", a, b.v6}, {"from it over IPv6", b, a.v6}} {
				o.begin(b)
				a.pingFails(large + b.v4)
				began := time.Now()
				o.end(b)
				first.from.ping(large + first.to)
				took := time.Since(began)
				t.Logf("ping %s is back after %v", first.name, took.Round(time.Millisecond))
				if took > 10*time.Second {
					t.Error("that is far too long")
				}
				if now := b.mac(); now != mac {
					t.Errorf("the MAC was %s and is %s", mac, now)
				}
			}
			c.stop()
			if found := unsolicited(t, c); len(found) > 0 {
				t.Errorf("unsolicited: %v", found)
			}
		})
	}
}

func TestTCPOutlivesOutages(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "--keep")
	flows := startFlows(a, b, 2)
	for _, o := range outages {
		flows.resume()
		o.begin(b)
		a.pingFails(b.v4)
		o.end(b)
		flows.pause()
	}
}

// unsolicited returns the ARP packets and neighbour advertisements that nobody asked for.
func unsolicited(t *testing.T, c *capture) (found []record) {
	t.Helper()
	const op, sender, target = "arp.opcode", "arp.src.proto_ipv4", "arp.dst.proto_ipv4"
	const advertised, solicited = "icmpv6.nd.na.target_address", "icmpv6.nd.na.flag.s"
	open := map[[2]string]int{} // requests, by who asks for whom
	answers := 0
	for _, r := range c.decode(t, "arp || icmpv6.type == 136", op, sender, target, advertised, solicited) {
		switch {
		case r[op] == "1" && r[sender] != r[target]:
			open[[2]string{r[sender], r[target]}]++
		case r[op] == "2" && open[[2]string{r[target], r[sender]}] > 0:
			open[[2]string{r[target], r[sender]}]--
			answers++
		case r.isSet(solicited):
			answers++
		default:
			found = append(found, r)
		}
	}
	if answers == 0 {
		t.Error("tshark finds no ARP reply or advertisement at all")
	}
	return found
}

// An address moves from one host to another, as with keepalived.
func TestTheHostsOwnAnnouncementsPass(t *testing.T) {
	t.Parallel()
	need.Tools(t, "arping")
	a, b := jumbo.pair(t, "", "")
	c := startCapture(a, b)
	a.ping(b.v4)
	lab.Check(t, b.Sysctl("ipv6/conf/ibcm0/ndisc_notify", "1"))
	for _, move := range []struct{ addr, announce string }{
		{"198.51.100.8", "arping -U -c 1 -I ibcm0 198.51.100.8"},
		{"198.51.100.9", "arping -A -c 1 -I ibcm0 198.51.100.9"},
		{"2001:db8:1b::9", ""}, // the kernel's own, once it has found no duplicate
	} {
		a.run("ip neigh replace " + move.addr + " lladdr 02:00:00:00:00:01 dev ibcm0 nud stale")
		b.run("ip addr add " + move.addr + " dev ibcm0")
		if move.announce != "" {
			b.run(move.announce)
		}
		a.awaitOutput("ip neigh show "+move.addr, b.mac())
	}
	c.stop()
	if found := unsolicited(t, c); len(found) != 3 {
		t.Errorf("want the host's three announcements: %v", found)
	}
}

func TestCarrierFollowsTheUnderlay(t *testing.T) {
	t.Parallel()
	n := jumbo.hosts(t, 1)[0]
	setCable("down")(n)
	n.start("")
	for range 2 {
		n.awaitOutput("ip link show ibcm0", "NO-CARRIER")
		n.awaitOutput(ipoibd("status --json"), `"carrier": false`)
		setCable("up")(n)
		n.awaitOutput("ip link show ibcm0", "LOWER_UP")
		n.awaitOutput(ipoibd("status --json"), `"carrier": true`)
		setCable("down")(n)
	}
}
