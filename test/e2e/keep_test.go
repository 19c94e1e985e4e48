package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestRestartUnderIperf3ResetsNothing(t *testing.T) {
	t.Parallel()
	need.Tools(t, "iperf3", "nstat")
	a, b := jumbo.pair(t, "--keep", "--keep")
	var clients []*lab.Process
	for i, addr := range []string{b.v4, b.v6} {
		port := fmt.Sprint(5201 + i)
		lab.Start(t, b.Host, "iperf3", "--server", "--port", port, "--forceflush").Await(t, patience, "listening")
		clients = append(clients, lab.Start(t, a.Host, "iperf3", "--client", addr, "--port", port, "--bidir", "--bitrate", "200M", "--time", "0"))
	}
	// Each of the four streams, as its receiver has it.
	received := func() map[string]int64 {
		all := map[string]int64{}
		for _, n := range []*node{a, b} {
			for line := range strings.Lines(n.run("ss --tcp --info --numeric --oneline --no-header state established")) {
				if strings.Contains(line, "bytes_received:") {
					if bytes := numbers(t, `bytes_received:(\d+)`, line)[0]; bytes > units.MiB {
						all[strings.Join(strings.Fields(line)[2:4], " ")] = bytes
					}
				}
			}
		}
		return all
	}
	goOn := func() {
		t.Helper()
		before := received()
		lab.Eventually(t, patience, func() error {
			now, moved := received(), 0
			for stream, bytes := range now {
				if bytes > before[stream]+units.MiB {
					moved++
				}
			}
			if moved != 4 {
				return fmt.Errorf("the streams were at %v and are at %v", before, now)
			}
			return nil
		})
	}
	goOn()
	for _, n := range []*node{a, b} {
		for _, end := range []func(){n.stop, n.kill} {
			end()
			n.start("--keep")
			goOn()
		}
	}
	for i, n := range []*node{a, b} {
		var counters struct {
			Kernel struct{ TcpOutRsts, TcpEstabResets *int } //nolint:revive // as Linux spells them
		}
		out := n.run("nstat --ignore --noupdate --zeros --json TcpOutRsts TcpEstabResets")
		lab.Check(t, json.Unmarshal([]byte(out), &counters))
		if k := counters.Kernel; k.TcpOutRsts == nil || *k.TcpOutRsts != 0 || *k.TcpEstabResets != 0 || clients[i].Ended() {
			t.Errorf("a connection was reset: %s", out)
		}
	}
}

func TestSettingsOutlastTheDaemon(t *testing.T) {
	t.Parallel()
	need.Tools(t, "setpriv")
	for _, tc := range []struct{ name, make, launcher, flags string }{
		{name: "kept", flags: "--keep"},
		{name: "single queue", make: "ip tuntap add ibcm0 mode tap"},
		{name: "multi-queue", make: "ip tuntap add ibcm0 mode tap multi_queue"},
		{name: "a user's", make: "ip tuntap add ibcm0 mode tap user 0", launcher: "setpriv --bounding-set -all --inh-caps -all"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			nodes := jumbo.hosts(t, 2)
			a, b := nodes[0].start(""), nodes[1]
			start := func(flags string) {
				words := strings.Fields(fmt.Sprintf("%s %s run --device eth0 %s %s", tc.launcher, lab.Binary, tc.flags, flags))
				b.daemon = lab.Start(t, b.Host, words[0], words[1:]...)
				b.logs("msg=ready")
			}
			if tc.make == "" {
				start("")
				b.stop()
			} else {
				b.run(tc.make)
			}
			b.run("ip link add br0 up type bridge")
			b.run("ip link set ibcm0 mtu 9000 address 02:00:00:00:00:42 master br0 up")
			b.addAddresses("br0")
			b.run("ip address add 203.0.113.1/24 dev ibcm0")
			b.run("ip address add 2001:db8:7::1/64 dev ibcm0 nodad")
			b.run("ip route add 10.9.0.0/16 via 203.0.113.2")
			b.run("ip route add 2001:db8:9::/48 via 2001:db8:7::2")
			stillThere := func() {
				t.Helper()
				contains(t, b.run("ip address show ibcm0"), ",UP", "mtu 9000", "master br0", "02:00:00:00:00:42", "203.0.113.1/24", "2001:db8:7::1/64")
				contains(t, b.run("ip route show table all dev ibcm0"), "10.9.0.0/16", "2001:db8:9::/48")
			}

			start("")
			f := trickle(a, b)
			for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
				_ = b.daemon.Stop(signal) // the error names the signal
				stillThere()
				start("")
				stillThere()
				f.goOn()
			}
			f.pause()

			b.stop()
			if tc.launcher == "" {
				start("--mtu 4000")
				contains(t, b.run("ip link show ibcm0"), "mtu 4000")
				b.stop()
			}
			b.run("ip link del ibcm0")
		})
	}
}
