//go:build interop

package interop

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// lacking returns a prefix behind which rxe has NO_MULTICAST or NO_SRQ.
func lacking(t *testing.T, what string) string {
	t.Helper()
	need.Tools(t, "cc")
	library := filepath.Join(filepath.Dir(lab.Binary), what+".so")
	if out, err := exec.Command("cc", "-shared", "-fPIC", "-D"+what, "-o", library, "testdata/driver.c").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return "env LD_PRELOAD=" + library
}

// doctorAgrees requires that run is refused with these words, and that doctor fails with the same line.
func doctorAgrees(t *testing.T, guest *rig.Machine, prefix, device string, words ...string) {
	t.Helper()
	line := strings.TrimPrefix(refusal(t, guest, prefix, "--device "+device), "ipoibd: ")
	contains(t, line, words...)
	report, err := guest.Try(t, "%s %s doctor %s", prefix, lab.Binary, device)
	if contains(t, report, "FAIL", line); err == nil {
		t.Error("doctor has passed")
	}
}

func onCardBehind(t *testing.T, guest *rig.Machine, prefix, flags string) *node {
	n := &node{Machine: guest, t: t, ip: overlayAddr(guest), flags: "--device rxe0 " + flags}
	n.start(prefix)
	return n
}

func TestCardWithoutSRQ(t *testing.T) {
	guest, irdma := rig.Guest(t), lacking(t, "NO_SRQ")
	doctorAgrees(t, guest, irdma, "rxe0", "no shared receive queues", "--mode datagram")
	card, engine := onCardBehind(t, guest, irdma, "--mode datagram"), onEngine(t, "--mode datagram")
	engine.ping(card, 4092)
	card.sendFile(engine)
}

// The GID table is the one that Linux has filled. Only the driver's name is a mock.
func TestCardTakesTheUDPPort(t *testing.T) {
	guest := rig.Guest(t)
	guest.Run(t, "modprobe 8021q && ip link add eth0.7 link eth0 up type vlan id 7 && ip addr add 203.0.113.1/24 dev eth0.7")
	defer guest.Run(t, "ip link delete eth0.7")
	lab.Eventually(t, rig.Patience, func() error {
		_, err := guest.Try(t, "grep -qs eth0.7 /sys/class/infiniband/rxe0/ports/1/gid_attrs/ndevs/?")
		return err
	})
	connectX := inMounts(`real=$(realpath /sys/class/infiniband/rxe0); cd /sys/class/infiniband; mount -t tmpfs mock .; cd /sys/class/infiniband
		mkdir -p mlx5_0/device; ln -s $real/ports mlx5_0; ln -s ../../../bus/pci/drivers/mlx5_core mlx5_0/device/driver`)
	doctorAgrees(t, guest, connectX, "eth0", "mlx5_0 takes UDP port 4791", "use --device mlx5_0:1,")
	contains(t, refusal(t, guest, connectX, "--device "+guest.IPv4.String()), "use --device mlx5_0:1,")
	contains(t, refusal(t, guest, connectX, "--device eth0.7"), "use --device mlx5_0:1 --gid-index ")
	contains(t, refusal(t, guest, "", "--device eth0"), "rdma_rxe")
}

// hearsOnce requires that each of the others answers each of n's multicast and broadcast pings, and just once.
func (n *node) hearsOnce(others ...*node) {
	n.t.Helper()
	const count = 3
	for _, other := range others {
		other.Run(n.t, "echo 0 >/proc/sys/net/ipv4/icmp_echo_ignore_broadcasts")
		n.ping(other, 1000) // so that no answer waits for ARP or an address handle
	}
	for _, to := range []string{"-b 198.51.100.255", "-s 9000 -I ibcm0 224.0.0.1"} {
		ping := n.Start(n.t, "exec ping -n -i 0.5 %s", to)
		for _, other := range others {
			ping.Await(n.t, rig.Patience, fmt.Sprintf("from %v: icmp_seq=%d ", other.ip, count+1))
			for seq := 1; seq <= count; seq++ {
				if got := strings.Count(ping.Output(), fmt.Sprintf("from %v: icmp_seq=%d ", other.ip, seq)); got != 1 {
					n.t.Errorf("%v answered request %d %d times:\n%s", other.ip, seq, got, ping.Output())
				}
			}
		}
		_ = ping.Stop(syscall.SIGINT)
	}
}

func TestPeersOfCards(t *testing.T) {
	a, b := rig.Guests(t)
	bnxt := lacking(t, "NO_MULTICAST")
	doctorAgrees(t, a, bnxt, "rxe0", "no multicast", "--peer")

	t.Run("no multicast on the network", func(t *testing.T) {
		host := rig.Host(t)
		peers := fmt.Sprintf("--peer %v,%v,%v", a.IPv4, b.IPv4, host.IPv4)
		blocked := filter(t, rig.Switch(t), "bridge", "forward", "ip daddr 224.0.0.0/4 udp dport 4791 counter drop")
		without, with := onCardBehind(t, a, bnxt, peers), onCard(t, b, peers)
		engine := newNode(t, host, "--device eth0 "+patient+" "+peers)
		engine.hearsOnce(without, with)
		without.hearsOnce(with, engine)
		with.hearsOnce(without, engine)
		without.ping(with, datapath.MaxMTU)
		without.connected(engine)

		// The card comes back with another QPN, which the others find by themselves.
		was := without.status().QPN
		_ = without.process.Stop(rig.Kill)
		without.start(bnxt)
		engine.ping(without, datapath.MaxMTU)
		with.ping(without, datapath.MaxMTU)
		_ = engine.process.Stop(syscall.SIGKILL)
		engine.start("")
		engine.ping(without, datapath.MaxMTU)
		if without.status().QPN == was || blocked() == 0 {
			t.Errorf("the QPN was %v before too, or no multicast was blocked", was)
		}

		stranger := onEngine(t, "--peer "+a.IPv4.String())
		if out, err := stranger.Try(t, "ping -c 1 -w 2 %v", without.ip); err == nil || without.status().Drops["not_allowed"] == 0 {
			t.Errorf("a host that is not listed got %s", out)
		}
	})
	t.Run("beside multicast", func(t *testing.T) {
		host := rig.Host(t)
		peers := fmt.Sprintf("--peer %v,%v,%v", a.IPv4, b.IPv4, host.IPv4)
		first, second, engine := onCard(t, a, peers), onCard(t, b, peers), newNode(t, host, "--device eth0 "+patient+" "+peers)
		first.hearsOnce(second, engine)
		engine.hearsOnce(first, second)
	})
	t.Run("IPv6", func(t *testing.T) {
		host := rig.Host(t)
		peers := fmt.Sprintf("--peer %v,%v", a.IPv6, host.IPv6)
		card := onCardBehind(t, a, bnxt, fmt.Sprint(peers, " --gid-index ", rig.GIDv6))
		engine := newNode(t, host, fmt.Sprint("--device ", host.IPv6, " ", patient, " ", peers))
		engine.hearsOnce(card)
		card.hearsOnce(engine)
	})
}
