//go:build interop

package interop

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/capture"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// A card gives a restarted daemon a new QPN, and so a new MAC. The hosts trust
// their neighbour entries for an hour here, and the daemon has lost its record
// of them, so only its peer's asking can mend them.
func TestRestart(t *testing.T) {
	t.Run("in-band", func(t *testing.T) {
		guest := rig.Guest(t)
		undisturbed := startRPing(t, guest)
		restart(t, onCard(t, guest, ""), onEngine(t, patient), datapath.MaxMTU)
		undisturbed()
	})
	t.Run("QP 1", func(t *testing.T) {
		guest := rig.Guest(t)
		unloadKernelCM(t, guest)
		restart(t, onCard(t, guest, "--cm qp1"), onEngine(t, ""), datapath.MaxMTU)
	})
	t.Run("datagrams", func(t *testing.T) { // no dial can fail, so silence has to tell
		restart(t, onCard(t, rig.Guest(t), "--mode datagram"), onEngine(t, "--mode datagram"), 1000)
	})
	t.Run("two cards", func(t *testing.T) {
		a, b := rig.Guests(t)
		restart(t, onCard(t, a, ""), onCard(t, b, ""), datapath.MaxMTU)
	})
}

func restart(t *testing.T, card, peer *node, size int) {
	need.Tools(t, "tcpdump")
	wire := filepath.Join(t.TempDir(), "wire.pcap")
	dump := rig.Switch(t).Start(t, "exec tcpdump -Z root --immediate-mode -U -i br0 -w %s 'udp dst port 4791 and udp[8] = 0x64'", wire)
	dump.Await(t, rig.Patience, "listening on")
	peer.Run(t, "ip ntable change name arp_cache dev ibcm0 base_reachable 3600000")

	peer.ping(card, size)
	old := card.status()
	ping := peer.Start(t, "ping -n -M do -s %d -i 0.2 %v", size-pingHeaders, card.ip)
	ping.Await(t, rig.Patience, "bytes from")
	killed := time.Now()
	_ = card.process.Stop(rig.Kill)
	card.Run(t, "rm -rf /run/ipoibd")
	card.start("")
	ready, before := time.Now(), strings.Count(ping.Output(), "bytes from")
	lab.Eventually(t, rig.Patience, func() error {
		if strings.Count(ping.Output(), "bytes from") == before {
			return fmt.Errorf("no answer; the peer has %+v", peer.status().Peers)
		}
		return nil
	})
	t.Logf("traffic was back %.1f s after the kill, and %.1f s after the daemon was ready", time.Since(killed).Seconds(), time.Since(ready).Seconds())

	now := card.status()
	if now.QPN == old.QPN {
		t.Fatalf("the QPN is still %v", now.QPN)
	}
	contains(t, peer.Run(t, "ip neigh show %v", card.ip), now.MAC.String())
	lab.Check(t, dump.Stop(syscall.SIGINT))
	requireSolicited(t, capture.RoCE(t, wire), card.ip)
}

// requireSolicited requires that nobody has announced an address, and that each
// ARP reply answers a request. Two must have come from ip, one for each QPN.
func requireSolicited(t *testing.T, packets []capture.Datagram, ip netip.Addr) {
	const etherARP, etherIPv6, request, icmpv6, advertisement, solicited = 0x0806, 0x86dd, 1, 58, 136, 0x40
	asked, answered := map[[2]netip.Addr]int{}, 0
	for _, p := range packets {
		message := capture.Payload(p.Data)
		body := message[4:]
		switch binary.BigEndian.Uint16(message) {
		case etherIPv6:
			if body[6] == icmpv6 && body[40] == advertisement && body[44]&solicited == 0 {
				t.Errorf("%v sent an unsolicited neighbour advertisement", p.Src)
			}
		case etherARP:
			sender, target := netip.AddrFrom4([4]byte(body[28:])), netip.AddrFrom4([4]byte(body[52:]))
			switch {
			case sender == target:
				t.Errorf("%v announced %v", p.Src, sender)
			case body[7] == request:
				asked[[2]netip.Addr{sender, target}]++
			case asked[[2]netip.Addr{target, sender}] == 0 || p.Dst.Addr().IsMulticast():
				t.Errorf("%v told %v of %v unasked", p.Src, p.Dst, sender)
			default:
				if asked[[2]netip.Addr{target, sender}]--; sender == ip {
					answered++
				}
			}
		}
	}
	if answered < 2 {
		t.Errorf("the capture has %d answers from %v", answered, ip)
	}
}

// startRPing starts another user of the port and of the kernel's CM, which checks
// all that it moves. The result requires that its one connection still works.
func startRPing(t *testing.T, guest *rig.Machine) (undisturbed func()) {
	need.Tools(t, "rping")
	guest.Start(t, "nice rping -s -a %v -S 60000", guest.IPv4)
	lab.Eventually(t, rig.Patience, func() error {
		_, err := guest.Try(t, "rdma resource show cm_id | grep LISTEN")
		return err
	})
	client := guest.Start(t, "nice rping -c -a %v -S 60000 -V -v | stdbuf -oL cut -c-30", guest.IPv4)
	client.Await(t, rig.Patience, "rdma-ping-0:")
	return func() {
		client.Await(t, rig.Patience, fmt.Sprintf("rdma-ping-%d:", strings.Count(client.Output(), "\n")+10))
		for line := range strings.Lines(client.Output()) {
			if !strings.HasPrefix(line, "ping data: ") {
				t.Errorf("rping wrote %q", line)
			}
		}
	}
}
