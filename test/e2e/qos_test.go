package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"

	pcap "github.com/ipoibd/ipoibd/test/capture"
)

// nft loads rules into a table of the node.
func (n *node) nft(family, rules string) {
	n.t.Helper()
	need.Tools(n.t, "nft")
	_, err := n.Run("nft", fmt.Sprintf("table %s qos {\n%s\n}", family, rules))
	lab.Check(n.t, err)
}

// counted returns the packets of a counter in the inet table that nft has made.
func (n *node) counted(counter string) int {
	n.t.Helper()
	_, after, _ := strings.Cut(n.run("nft list counter inet qos "+counter), "packets ")
	packets, err := strconv.Atoi(strings.Fields(after)[0])
	lab.Check(n.t, err)
	return packets
}

// classed is a UDP packet of the underlay.
type classed struct {
	roce.Header
	kind string
	dscp uint8
	ecn  verbs.ECN
}

// sentBy returns all UDP that a host has sent, but for the capture's end marker.
func (c *capture) sentBy(n *node) (all []classed) {
	for _, frame := range pcap.Frames(n.t, c.file) {
		d, ip := pcap.ParseRoCE(n.t, frame), frame[14:]
		if d.Src.Addr().String() != n.outer || d.Dst.Port() == 9 {
			continue
		}
		class := ip[1]
		if d.Src.Addr().Is6() {
			class = ip[0]<<4 | ip[1]>>4
		}
		p := classed{dscp: class >> 2, ecn: verbs.ECN(class & 3)}
		payload, err := p.Parse(d.Data[:len(d.Data)-roce.ICRCLen])
		lab.Check(n.t, err)
		switch {
		case d.Dst.Port() != roce.UDPPort:
			p.kind = "copy for a card"
		case d.Dst.Addr().IsMulticast():
			p.kind = "multicast"
		case p.DestQPN == verbs.MulticastQPN:
			p.kind = "copy"
		case p.DestQPN == verbs.GSIQPN:
			p.kind = "MAD"
		case p.Opcode.IsDatagram() && len(payload) == verbs.MTU256.Bytes():
			p.kind = "probe"
		case p.Opcode.IsDatagram():
			p.kind = "datagram"
		case p.Opcode == roce.Acknowledge:
			p.kind = "ACK"
		default:
			p.kind = "data"
		}
		all = append(all, p)
	}
	return all
}

func TestEveryPacketHasItsHostsClass(t *testing.T) {
	t.Parallel()
	for _, u := range []underlay{jumbo, ipv6Only} {
		t.Run(u.name, func(t *testing.T) {
			t.Parallel()
			nodes := u.hosts(t, 2)
			a, b := nodes[0], nodes[1]
			a.nft("inet", `counter right {}; counter wrong {}
				chain out { type filter hook postrouting priority 0;
					oif eth0 udp dport { 4791, 61791 } meta priority 0:3 counter name right accept
					oif eth0 udp dport { 4791, 61791 } counter name wrong
				}`)
			c := startCapture(a, b)
			a.start("--dscp 26 --sl 3 --queues 2 --peer " + b.outer)
			b.start("--tclass 162 --queues 2 --peer " + a.outer)
			a.ping("-s 60000 " + b.v4)
			b.ping("-s 60000 " + a.v6)
			transfer(a, b, b.v4, units.MiB)
			a.ping("-b -s 2000 -I ibcm0 ff02::1") // large multicast has the paths probed
			b.ping("-b -s 2000 -I ibcm0 ff02::1")
			contains(t, a.run(ipoibd("status")), "DSCP 26 (traffic class 104), SL 3")
			a.stop()
			c.stop()
			for n, dscp := range map[*node]uint8{a: 26, b: 40} {
				kinds, capable := map[string]int{}, 0
				for _, p := range c.sentBy(n) {
					kinds[p.kind]++
					if p.ecn == verbs.ECT0 {
						capable++
					}
					if p.dscp != dscp || p.ecn != verbs.NotECT && p.Opcode.IsDatagram() {
						t.Fatalf("%s, with DSCP %d, has sent %+v", n.outer, dscp, p)
					}
				}
				t.Logf("%s: %v, of which %d were ECN-capable", n.outer, kinds, capable)
				if len(kinds) < 7 || capable == 0 { // a probe may still be on its way
					t.Error("some kinds are missing")
				}
			}
			if right, wrong := a.counted("right"), a.counted("wrong"); right == 0 || wrong > 0 {
				t.Errorf("%d packets had priority 3, and %d another", right, wrong)
			}
		})
	}
}

// Two interfaces share the port's sockets, and a third is a child of the first.
func TestClassesOfOnePortAndAReload(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1].start("")
	path := filepath.Join(t.TempDir(), "ipoibd.toml")
	write := func(class string) {
		lab.Check(t, os.WriteFile(path, []byte("[[interface]]\ndevice = \"eth0\"\naddr = \"198.51.100.1/24\"\n"+class+
			"\n[[interface]]\nname = \"second\"\ndevice = \"eth0\"\npkey = 8002\naddr = \"192.168.2.1/24\"\ntraffic-class = 32\n"), 0o600))
	}
	write("dscp = 26")
	a.daemon = lab.Daemon(t, a.Host, "--config "+path)
	a.addChild("ibcm0.8001", "", "203.0.113.1")
	b.addChild("ibcm0.8001", "", "203.0.113.2")
	b.addChild("ibcm0.8002", "", "192.168.2.2")
	check := func(first uint8) {
		t.Helper()
		pingAll := func() {
			for _, addr := range []string{b.v4, "203.0.113.2", "192.168.2.2"} {
				a.ping("-s 9000 " + addr)
			}
		}
		pingAll()
		c := startCapture(a, b)
		pingAll()
		c.stop()
		want, seen := map[verbs.PKey]uint8{0xffff: first, 0x8001: first, 0x8002: 8}, map[verbs.PKey]bool{}
		for _, p := range c.sentBy(a) {
			if seen[p.PKey] = true; p.dscp != want[p.PKey] && p.kind != "MAD" { // a farewell keeps its connection's class
				t.Fatalf("want DSCP %d, got %+v", want[p.PKey], p)
			}
		}
		if len(seen) != len(want) {
			t.Errorf("only %v have sent", seen)
		}
	}
	check(26)
	for _, step := range [][2]string{{"sl = 8", "use one from 0 to 7"}, {"dscp = 46", "reloaded"}} {
		write(step[0])
		seen := len(a.daemon.Output())
		lab.Check(t, a.daemon.Cmd.Process.Signal(syscall.SIGHUP))
		lab.Eventually(t, patience, func() error {
			if !strings.Contains(a.daemon.Output()[seen:], step[1]) {
				return fmt.Errorf("the log does not say %q", step[1])
			}
			return nil
		})
	}
	check(46)
}

// marks returns how many marked packets the node has received.
func (n *node) marks() uint64 { return *n.status().Counters.CongestionMarks }

func TestMarkOnADatagramReachesItsPacket(t *testing.T) {
	t.Parallel()
	for _, u := range []underlay{jumbo, ipv6Only} {
		t.Run(u.name, func(t *testing.T) {
			t.Parallel()
			a, b := u.pair(t, "--mode datagram", "--mode datagram")
			// The second rule sets CE too. "ip6 ecn set" writes a lone byte, which not every kernel does.
			b.nft("inet", `counter inner4 {}; counter inner6 {}
				chain in { type filter hook prerouting priority 0;
					iif eth0 ip ecn ect0 ip ecn set ce
					iif eth0 ip6 ecn ect0 @nh,0,16 set 0x6030
					iif ibcm0 ip ecn ce counter name inner4
					iif ibcm0 ip6 ecn ce counter name inner6
				}`)
			a.ping("-s 1000 " + b.v4)
			a.ping("-s 1000 " + b.v4)
			if marks := b.marks(); marks != 0 {
				t.Errorf("%d packets that were not ECN-capable were sent as such", marks)
			}
			lab.Eventually(t, patience, func() error {
				a.ping("-Q 2 -s 1000 " + b.v4)
				a.ping("-Q 2 -s 1000 " + b.v6)
				if b.counted("inner4") == 0 || b.counted("inner6") == 0 || b.marks() == 0 {
					return errors.New("no marked packet has come out of ibcm0")
				}
				return nil
			})
		})
	}
}
