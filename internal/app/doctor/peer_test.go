package doctor_test

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// site is the doctor's host and its peer, with a bridge or a router between them.
type site struct{ here, between, there *host.Host }

// newSite gives the hosts 192.0.2.1 and 2001:db8::1, and .2 and ::2. Beyond a router the second has 203.0.113.2 and 2001:db8:1::2.
func newSite(t *testing.T, routed bool) site {
	t.Helper()
	need.Root(t)
	need.Tools(t, "ip", "nft", "unshare", "setpriv", "mount", "ping")
	network, err := host.NewNetwork(9000)
	lab.Check(t, err)
	t.Cleanup(network.Close)
	s, far := site{between: network.Switch}, lab.Prefixes("192.0.2.2/24", "2001:db8::2/64")
	if routed {
		far = lab.Prefixes("203.0.113.2/24", "2001:db8:1::2/64")
	}
	s.here, err = network.AddHost(lab.Prefixes("192.0.2.1/24", "2001:db8::1/64")...)
	lab.Check(t, err)
	s.there, err = network.AddHost(far...)
	lab.Check(t, err)
	if !routed {
		return s
	}
	for _, setting := range []string{"ipv4/ip_forward=1", "ipv6/conf/all/forwarding=1", "ipv6/conf/port0/accept_dad=0", "ipv6/conf/port1/accept_dad=0", "ipv6/conf/all/disable_ipv6=0"} {
		name, value, _ := strings.Cut(setting, "=")
		lab.Check(t, s.between.Sysctl(name, value))
	}
	s.do(t, `between: ip link del br0
		between: ip addr add 192.0.2.254/24 dev port0
		between: ip addr add 2001:db8::fe/64 dev port0
		between: ip addr add 203.0.113.254/24 dev port1
		between: ip addr add 2001:db8:1::fe/64 dev port1
		here: ip route add default via 192.0.2.254
		here: ip route add default via 2001:db8::fe
		there: ip route add default via 203.0.113.254
		there: ip route add default via 2001:db8:1::fe`)
	return s
}

// do runs lines of the form "HOST: COMMAND". The command `run` starts a daemon, one after "try" may fail,
// and one that begins with "filter FAMILY HOOK" or "nat FAMILY HOOK" adds a rule.
func (s site) do(t *testing.T, script string) {
	t.Helper()
	for line := range strings.Lines(script) {
		name, command, _ := strings.Cut(strings.TrimSpace(line), ": ")
		h, words := map[string]*host.Host{"here": s.here, "between": s.between, "there": s.there}[name], strings.Fields(command)
		switch words[0] {
		case "run":
			lab.Daemon(t, h, strings.Join(words[1:], " ")+" --queues 1 --addr "+map[string]string{"here": "198.51.100.1/24", "there": "198.51.100.2/24"}[name])
		case "filter", "nat":
			chain := fmt.Sprintf("%s test %s_%s", words[1], words[0], words[2])
			_, err := h.Run("nft", fmt.Sprintf("add table %s test; add chain %s { type %s hook %s priority 0; }; add rule %[2]s %[5]s",
				words[1], chain, words[0], words[2], strings.Join(words[3:], " ")))
			lab.Check(t, err)
		case "try":
			_, _ = h.Run(words[1], words[2:]...)
		default:
			lab.Run(t, h, command)
		}
	}
}

var faultLine = regexp.MustCompile(`(?m)^ (FAIL|warn) ([\w ]+):`)

// faults lists the findings about the peer that are not ok.
func faults(report string) string {
	_, ofPeer, _ := strings.Cut(report, " (peer)\n")
	var all []string
	for _, match := range faultLine.FindAllStringSubmatch(ofPeer, -1) {
		all = append(all, match[1]+" "+match[2])
	}
	return strings.Join(all, ", ")
}

const (
	runHere, runThere = "here: run --device eth0\n", "there: run --device eth0\n"
	runBoth           = runHere + runThere
	runBoth6          = "here: run --device 2001:db8::1\nthere: run --device 2001:db8::2\n"
	listHere          = "here: run --device eth0 --peer 203.0.113.2\n"
	listThere         = "there: run --device eth0 --peer 192.0.2.1\n"
	listBoth          = listHere + listThere
	listBoth6         = "here: run --device 2001:db8::1 --peer 2001:db8:1::2\nthere: run --device 2001:db8:1::2 --peer 2001:db8::1\n"
	noMulticast       = "between: filter bridge forward ip daddr 224.0.0.0/4 drop\n"
	// noProbes drops the datagrams for QP 0, as do cards and the first release.
	noProbes = "there: filter inet input udp dport 4791 @th,104,24 0 drop\n"

	beyond, near6, beyond6 = "eth0 --peer 203.0.113.2", "eth0 --peer 2001:db8::2", "eth0 --peer 2001:db8:1::2"
)

type peerCase struct {
	name, script string
	args         string // "eth0 --peer 192.0.2.2" if empty. They also say whether there is a router
	faults, says string
}

var peerCases = []peerCase{
	{"healthy", runBoth, "", "", "the group 239.192.255.255 works both ways"},
	{"healthy over IPv6", runBoth6, near6, "", "ok Firewall: UDP port 4791 is open both ways"},
	{"healthy with no daemon here", runThere, "--peer 192.0.2.2", "", "a path MTU of 4096, both ways"},
	{"healthy beyond a router", listBoth, beyond, "", "none crosses the router, but --peer"},
	{"healthy in a partition", "here: run --device eth0 --pkey 0x0001\nthere: run --device eth0 --pkey 0x8001", "ibcm0 --peer 192.0.2.2", "", "P_Key 0x0001, and it has 0x8001"},
	{"healthy with a smaller MTU there", "there: ip link set eth0 mtu 1500\n" + runBoth, "", "", "a path MTU of 1024, both ways"},
	{"healthy though one packet in five is lost", "between: filter bridge forward udp dport 4791 numgen inc mod 5 0 drop\n" + runBoth, "", "", "works both ways"},
	{"healthy though a masquerade rule changes the ports", "here: nat ip postrouting udp dport 4791 masquerade to :20000-20999\n" + runBoth, "", "", "no address is changed"},
	{"healthy on link-local addresses", `here: ip addr add fe80::1/64 dev eth0
		there: ip addr add fe80::2/64 dev eth0
		here: run --device fe80::1%eth0
		there: run --device fe80::2%eth0`, "--peer fe80::2%eth0", "", "works both ways"},
	{"healthy from an address on lo", `here: ip addr add 198.18.0.1/32 dev lo
		between: ip route add 198.18.0.1 via 192.0.2.1
		here: run --device 198.18.0.1 --peer 203.0.113.2
		there: run --device eth0 --peer 198.18.0.1`, "--peer 203.0.113.2", "", "a path MTU of 4096, both ways"},

	{"an address on the link itself", runBoth, "eth0 --peer 198.51.100.2", "FAIL Route", "leads into ibcm0 itself"},
	{"no route", runBoth, "eth0 --peer 198.18.0.1", "FAIL Allowed here, FAIL Route", "this host has no route"},
	// A daemon's own packets could keep using up the router's allowance of ICMP errors.
	{"no route at the router", "between: ip route del 203.0.113.0/24", beyond, "warn Allowed here, FAIL Route", "the router 192.0.2.254 has no route"},
	{"no route at a router that has said so too often", `between: ip route del 203.0.113.0/24
		here: try ping -c 20 -i 0.01 -W 0.1 203.0.113.2`, beyond, "warn Allowed here, FAIL Route", "the router 192.0.2.254 has no route"},
	{"no route at the router over IPv6", listBoth6 + "between: ip route del 2001:db8:1::/64", beyond6, "FAIL Route", "the router 2001:db8::fe has no route"},
	{"no route back", listBoth + "there: ip route del default", beyond, "FAIL No answer, warn Cannot tell", "no route back"},
	{"no host", runHere, "eth0 --peer 192.0.2.9", "FAIL Host", "nobody on eth0 answers ARP"},

	{"dropped there", runBoth + "there: filter inet input udp dport 4791 drop", "", "FAIL Firewall, warn Cannot tell", "a firewall there or on the way drops"},
	{"rejected there", runBoth + "there: filter inet input udp dport 4791 reject with icmpx admin-prohibited", "", "FAIL Firewall", "a firewall on the peer rejects"},
	{"rejected there over IPv6", runBoth6 + "there: filter inet input udp dport 4791 reject with icmpx admin-prohibited", near6, "FAIL Firewall", "a firewall on the peer rejects"},
	{"rejected there as a closed port", runBoth + "there: filter inet input udp dport 4791 reject", "", "FAIL Daemon", "A firewall that rejects with \"port unreachable\" looks the same"},
	{"rejected by the router", listBoth + "between: filter inet forward udp dport 4791 reject", beyond, "FAIL Firewall", "a firewall on the router 192.0.2.254 rejects"},
	{"not let out there", runBoth + "there: filter inet output udp dport 4791 drop", "", "FAIL Firewall", "let it out there"},
	{"not let out here", runBoth + "here: filter inet output udp dport 4791 drop", "", "FAIL Firewall", "let out UDP port 4791 here"},
	{"dropped here", runBoth + "here: filter inet input udp dport 4791 drop", "", "FAIL Firewall", "this host's firewall stops"},
	{"rejected here, with no daemon", "there: run --device 2001:db8::2\nhere: filter inet input udp dport 4791 reject", "2001:db8::1 --peer 2001:db8::2", "FAIL Firewall", "this host's firewall stops"},
	{"all UDP dropped here", runBoth + "here: filter inet input meta l4proto udp drop", "", "FAIL Firewall", "this host's firewall stops"},
	{"only replies let in here, on a link that has been used", runBoth + `here: filter inet input ct state established accept
		here: ping -c 1 -w 20 198.51.100.2
		here: filter inet input udp dport 4791 drop`, "", "FAIL Firewall", "this host's firewall stops"},

	{"no daemon", runHere, "", "FAIL Daemon", "no daemon listens"},
	{"another partition", runHere + "there: run --device eth0 --pkey 0x8001", "", "FAIL Partition", "P_Key 0xffff, and it has 0x8001"},
	{"another partition by the flag", runBoth, "eth0 --peer 192.0.2.2 --pkey 0x8002", "FAIL Partition", "P_Key 0x8002, and it has 0xffff"},
	{"limited members", "here: run --device eth0 --pkey 0x0001\nthere: run --device eth0 --pkey 0x0001", "", "FAIL Partition", "--pkey 0x8001"},
	{"a peer of another family", runBoth, near6, "FAIL Address family", "has the IPv4 address 192.0.2.1"},
	{"its daemon on IPv6", runHere + "there: run --device 2001:db8::2", "", "FAIL Address family", "its daemon has the IPv6 address 2001:db8::2"},
	{"its daemon on IPv4", "here: run --device 2001:db8::1\n" + runThere, near6, "FAIL Address family", "its daemon has the IPv4 address 192.0.2.2"},
	{"only another host's daemon on IPv6", runHere + "here: run other --device 2001:db8::1 --pkey 0x7fff", "ibcm0 --peer 192.0.2.2", "FAIL Daemon", "no daemon listens"},
	{"itself", runHere, "eth0 --peer 192.0.2.1", "FAIL Address", "this host's own"},

	{"not allowed there", listHere + runThere, beyond, "FAIL Allowed there", "there, add `--peer 192.0.2.1`"},
	{"not allowed here", runHere + listThere, beyond, "FAIL Allowed here, FAIL Multicast", "here, add `--peer 203.0.113.2`"},

	{"a narrow hop", runBoth + "between: ip link set port1 mtu 1500", "", "FAIL MTU", "a path MTU of 1024, not 4096: a hop on the way silently"},
	{"a narrow hop on the way back", runBoth + "between: filter bridge forward ip saddr 192.0.2.2 meta length gt 3000 drop", "", "FAIL MTU", "a path MTU of 2048, not 4096"},
	{"a narrow router", listBoth + "between: ip link set port1 mtu 1500", beyond, "FAIL MTU", "the hop after 192.0.2.254 has MTU 1500"},
	{"a narrow router over IPv6", listBoth6 + "between: ip link set port1 mtu 1500", beyond6, "FAIL MTU", "the hop after 2001:db8::fe has MTU 1500"},

	{"no multicast", runBoth + noMulticast, "", "FAIL Multicast", "`--peer 192.0.2.2` here and `--peer 192.0.2.1` there"},
	{"no multicast, and one list", "here: run --device eth0 --peer 192.0.2.2\n" + runThere + noMulticast, "", "FAIL Multicast", "or add `--peer 192.0.2.1` there\n"},
	{"no multicast, and its cure", "here: run --device eth0 --peer 192.0.2.2\n" + listThere + noMulticast, "", "", "but --peer gives"},
	{"multicast dropped here", runBoth + "here: filter inet input ip daddr 239.0.0.0/8 drop", "", "FAIL Multicast", "this host's firewall stops it"},

	{"this host behind NAT", listBoth + "between: nat ip postrouting oifname port1 masquerade", beyond, "FAIL NAT", "packets from 192.0.2.1 arrive as from 203.0.113.254"},
	{"the peer behind NAT", listBoth + "between: nat ip postrouting oifname port0 masquerade", beyond, "FAIL NAT", "packets from 203.0.113.2 arrive as from 192.0.2.254"},
	{"a forwarded port", "here: run --device eth0 --peer 203.0.113.9\n" + listThere + "between: nat ip prerouting ip daddr 203.0.113.9 dnat to 203.0.113.2",
		"eth0 --peer 203.0.113.9", "FAIL NAT", "packets for 203.0.113.9 arrive as for 203.0.113.2"},

	{"no probes", runBoth + noProbes, "", "warn Daemon, warn Not tested", "a path MTU of 4096, both ways"},
	{"no probes, and a narrow hop", runBoth6 + noProbes + "between: ip link set port1 mtu 1500", near6, "warn Daemon, FAIL MTU, warn Not tested", "a path MTU of 1024, not 4096"},
	{"no probes, and another partition", "here: run --device eth0 --pkey 0x8001\n" + runThere + noProbes, "", "warn Daemon, FAIL Partition, warn Not tested", "it answers P_Key 0xffff"},
	{"no probes, and dropped here", runBoth + noProbes + "here: filter inet input udp dport 4791 drop", "", "FAIL Firewall", "this host's firewall stops"},
}

func (tc peerCase) run(t *testing.T) {
	args := cmp.Or(tc.args, "eth0 --peer 192.0.2.2")
	s := newSite(t, strings.Contains(args, "203.0.113.") || strings.Contains(args, "db8:1:"))
	s.do(t, tc.script)
	began := time.Now()
	out, passed := root.doctor(t, s.here, strings.Fields(args)...)
	t.Logf("it took %v", time.Since(began))
	if got := faults(out); got != tc.faults || !strings.Contains(out, tc.says) || strings.Contains(out, "%!") || passed == strings.Contains(tc.faults, "FAIL") {
		t.Errorf("passed %v with the faults %q; want %q, and the words %q", passed, got, tc.faults, tc.says)
	}
}

// The cases mostly wait, so more of them run at once than there are CPUs.
func TestPeer(t *testing.T) {
	var cases errgroup.Group
	cases.SetLimit(12)
	for _, tc := range peerCases {
		cases.Go(func() error {
			t.Run(tc.name, tc.run)
			return nil
		})
	}
	_ = cases.Wait()
}

func TestPeerWithoutPrivilege(t *testing.T) {
	t.Parallel()
	s := newSite(t, false)
	s.do(t, runBoth)
	if out, passed := nobody.doctor(t, s.here, "eth0", "--peer", "192.0.2.2"); !passed || faults(out) != "warn Not tested" || !strings.Contains(out, "CAP_NET_RAW") {
		t.Error("a user who may not look at the way back must be told so, and no more")
	}
	s.do(t, noProbes)
	if out, passed := nobody.doctor(t, s.here, "eth0", "--peer", "192.0.2.2"); passed || faults(out) != "FAIL No answer" || !strings.Contains(out, "CAP_NET_RAW") {
		t.Error("such a user cannot know why a host is silent")
	}
}

func TestPeerByName(t *testing.T) {
	t.Parallel()
	s := newSite(t, true)
	s.do(t, listHere+"there: run --device 2001:db8:1::2 --peer 2001:db8::1")
	hosts, resolvers := writeFile(t, "203.0.113.2 far\n2001:db8:1::2 far\n"), writeFile(t, "nameserver 192.0.2.77\n")
	withNames := user{"unshare", "--mount", "sh", "-c", fmt.Sprintf(`mount --bind %s /etc/hosts && mount --bind %s /etc/resolv.conf && exec "$@"`, hosts, resolvers), "sh"}
	if out, _ := withNames.doctor(t, s.here, "--peer", "far"); faults(out) != "FAIL Address family" {
		t.Error("the name's other address must be tried")
	}
	if out, passed := withNames.doctor(t, s.here, "--peer", "unknown.example"); passed || faults(out) != "FAIL Name" {
		t.Error("a name server that is silent must be given up")
	}
}

func TestPeerDisturbsNoLink(t *testing.T) {
	t.Parallel()
	s := newSite(t, false)
	s.do(t, runBoth+"here: ping -c 1 -w 20 -s 60000 198.51.100.2")
	pings := lab.Start(t, s.here, "ping", "-n", "-i", "0.01", "198.51.100.2")
	pings.Await(t, time.Minute, "icmp_seq=")
	for range 5 {
		if _, passed := root.doctor(t, s.here, "--peer", "192.0.2.2"); !passed {
			t.Fatal("the link is healthy")
		}
	}
	last := strings.Count(pings.Output(), "icmp_seq=") + 10
	pings.Await(t, time.Minute, fmt.Sprintf("icmp_seq=%d ", last))
	for seq := 1; seq < last; seq++ {
		pings.Await(t, 20*time.Second, fmt.Sprintf("icmp_seq=%d ttl", seq))
	}
	for _, h := range []*host.Host{s.here, s.there} {
		status := lab.Status(t, h)
		if len(status.Peers) != 1 {
			t.Errorf("want the one peer, not %+v", status.Peers)
		}
		for reason, count := range status.PortDrops {
			if count > 0 && slices.Contains([]string{"malformed", "bad_icrc", "bad_pkey", "bad_qkey", "unknown_qp"}, reason) {
				t.Errorf("%d drops for %s", count, reason)
			}
		}
	}
}
