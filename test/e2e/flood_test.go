package e2e

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/verbs"
)

// absentees returns senders at addresses of the test's subnet where nothing answers. They are
// few, since all namespaces share the kernel's table of neighbours.
func absentees(from, to *node) (all []*stranger) {
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		_ = raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_TRANSPARENT, 1) })
		return err
	}}
	qpn := to.status().QPN
	for id := range byte(120) {
		dialer.LocalAddr = &net.UDPAddr{IP: net.IP{192, 0, 2, 100 + id}}
		s := &stranger{t: from.t, qpn: qpn, conn: open(from, func() (net.Conn, error) { return dialer.Dial("udp", to.outer+":4791") })}
		s.icrc.SetFlow(s.address(), netip.MustParseAddrPort(s.conn.RemoteAddr().String()))
		all = append(all, s)
	}
	return all
}

func (s *stranger) address() netip.AddrPort { return s.conn.LocalAddr().(*net.UDPAddr).AddrPort() }
func (s *stranger) gid() verbs.GID          { return verbs.GIDFromAddr(s.address().Addr()) }

func (s *stranger) strayPacket(*node, int) []byte {
	return s.datagram(make([]byte, 1000), func(h *roce.Header) { h.Opcode = roce.SendOnly })
}

// request is that of an ipoibd which never hears the answer.
func (s *stranger) request(to *node, n int) []byte {
	m := cm.New(cm.Config{Port: verbs.Port{LinkLayer: verbs.Ethernet, GID: s.gid(), GUID: 1, MTU: verbs.MTU4096}, Rand: rand.NewPCG(uint64(n), 0)})
	_, err := m.Dial(time.Now(), cm.Dial{
		Route: cm.Route{Path: verbs.Path{DGID: verbs.GIDFromAddr(netip.MustParseAddr(to.outer))}}, PeerQPN: s.qpn,
		Interface: cm.Interface{QPN: 0x1234, PKey: verbs.DefaultPKey, ReceiveMTU: 65524},
		QPN:       verbs.QPN(2 + n), AckTimeout: 14, ResponseTimeout: 20, MaxRetries: 15,
	})
	if err != nil {
		s.t.Error(err)
	}
	out, _ := m.NextMAD()
	return s.datagram(out.MAD[:], toQP1)
}

// arpRequest comes from a new link address each time, and the host answers it.
func (s *stranger) arpRequest(to *node, n int) []byte {
	message, from := append([]byte{0x08, 0x06, 0, 0}, make([]byte, arp.MaxRequestLen)...), arp.Address{QPN: verbs.QPN(2 + n), GID: s.gid()}
	_, size, _ := arp.Request(message[4:], from, netip.MustParseAddr("198.51.100.99"), netip.MustParseAddr(to.v4))
	return s.datagram(message[:4+size], func(h *roce.Header) { h.SrcQPN = from.QPN })
}

// reconnects breaks the connections between two hosts that have few retries, and requires that they are replaced.
func reconnects(a, b *node) {
	a.t.Helper()
	const large = "-M do -s 30000 "
	for _, way := range [][2]*node{{a, b}, {b, a}} {
		from, to := way[0], way[1]
		before := from.status().Counters
		to.dropArrivals("ip saddr " + from.outer + " udp dport 4791 @th,64,8 < 32") // RC's opcodes
		lab.Eventually(a.t, patience, func() error {
			if _, err := from.try("ping -n -c 1 -W 0.2 " + large + to.v4); from.status().Counters.RetryExceeded == before.RetryExceeded {
				return errors.Join(errors.New("the QP has not failed"), err)
			}
			return nil
		})
		to.run("nft delete table netdev test")
		from.ping(large + to.v4)
		if from.status().Counters.Reconnects == before.Reconnects {
			a.t.Errorf("%s has not reconnected", from.v4)
		}
	}
}

func (n *node) residentAtMost(mib int64) {
	n.t.Helper()
	peak := numbers(n.t, `VmHWM:\s*(\d+) kB`, n.proc("status"))[0] / 1024
	if n.t.Logf("at most %d MiB resident", peak); peak > mib {
		n.t.Errorf("that is more than %d", mib)
	}
}

func TestFloodsLeavePeersWorking(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		packet  func(s *stranger, to *node, n int) []byte
		refused string
		peers   int
		mib     int64
	}{
		"stray packets":       {(*stranger).strayPacket, "unknown_qp", 1, 76},
		"connection requests": {(*stranger).request, "peer_limit", 121, 108},
		"ARP senders":         {(*stranger).arpRequest, "peer_limit", 16384, 204},
	} {
		t.Run(name, func(t *testing.T) {
			nodes := jumbo.hosts(t, 3)
			a, b := nodes[0].start("--retry 2"), nodes[1].start("--retry 2")
			transfer(a, b, b.v4, units.MiB)
			t.Logf("%.0f MiB resident at first", b.resident())

			senders := absentees(nodes[2], b)
			ctx, stop := context.WithCancel(t.Context())
			var flooding sync.WaitGroup
			defer flooding.Wait()
			defer stop()
			var sent atomic.Int64
			began := time.Now()
			flooding.Go(func() {
				for ; ctx.Err() == nil; time.Sleep(4 * time.Millisecond) {
					for _, s := range senders {
						_, _ = s.conn.Write(s.sealed(c.packet(s, b, int(sent.Add(1))))) // a flood does not care
					}
				}
			})
			b.awaitDrops(c.refused, 30_000)
			peak := b.resident()
			transfer(a, b, b.v4, 4*units.MiB)
			transfer(b, a, a.v6, 4*units.MiB)
			reconnects(a, b)
			stop()

			s := b.status()
			t.Logf("%d packets in %.1f s; %d peers; %.0f MiB at the bound; %s %d", sent.Load(), time.Since(began).Seconds(), len(s.Peers), peak, c.refused, s.Drops[c.refused])
			if len(s.Peers) > c.peers || s.Drops["send_failed"] > 0 {
				t.Errorf("%d peers, and %v", len(s.Peers), s.Drops)
			}
			b.residentAtMost(c.mib)
		})
	}
}

// router returns a function that sends TCP's bare ACKs from n's interface to another's, as
// if forwarded. Flow i is between two addresses that neither host has, so their kernels keep out of it.
func (n *node) router(to *node) func(i int) {
	var link *net.Interface
	var fd int
	lab.Check(n.t, n.Do(func() (err error) {
		if link, err = net.InterfaceByName("ibcm0"); err == nil {
			fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		}
		return err
	}))
	n.t.Cleanup(func() { _ = unix.Close(fd) })
	dst := to.status().MAC
	end := func(of *node, i int) []byte {
		return []byte{10, netip.MustParseAddr(of.v4).As4()[3], 0, byte(i >> 16), byte(i >> 8), byte(i)}
	}
	return func(i int) {
		from, to := end(n, i), end(to, i)
		ip := slices.Concat([]byte{0x45, 0, 0, 40, 0, 0, 0x40, 0, 64, 6, 0, 0}, from[:4], to[:4])
		binary.BigEndian.PutUint16(ip[10:], packet.Checksum(ip))
		frame := slices.Concat(dst[:], link.HardwareAddr, []byte{0x08, 0x00}, ip, from[4:], to[4:],
			[]byte{0, 0, 0, 1, 0, 0, 0, 1, 0x50, 0x10, 0xff, 0xff, 0, 0, 0, 0})
		_ = unix.Sendto(fd, frame, 0, &unix.SockaddrLinklayer{Ifindex: link.Index}) // the count of flows tells
	}
}

func TestFloodOfTCPFlowsLeavesPeersWorking(t *testing.T) {
	t.Parallel()
	const ledger, batch = 1 << 17, 250
	a, b := jumbo.pair(t, "--retry 2", "--retry 2")
	tx, rx := connect(a, b, b.v4)
	t.Logf("%.0f MiB resident at first", b.resident())
	fromB, fromA := b.router(a), a.router(b)
	// A byte of the real connection follows each batch, and so tells that it has crossed.
	cross := func(send func(int), first int, tx, rx net.Conn) {
		for i := range batch {
			send(first + i)
		}
		_, err := tx.Write([]byte{0})
		lab.Check(t, err)
		lab.Check(t, rx.SetReadDeadline(time.Now().Add(patience)))
		_, err = rx.Read([]byte{0})
		lab.Check(t, err)
	}
	var s datapath.Status
	sent := 0
	for s.SRQ.Flows < ledger || s.SRQ.FlowsRefused < 10_000 {
		if sent > 4*ledger {
			t.Fatalf("after %d flows: %+v", sent, s.SRQ)
		}
		for range 100 {
			cross(fromB, sent, rx, tx)
			cross(fromA, sent, tx, rx)
			sent += batch
		}
		s = b.status()
	}
	figures := fmt.Sprintf("%d flows sent; %.0f MiB at the bound; %+v", sent, b.resident(), s.SRQ)
	if t.Log(figures); s.SRQ.Flows > ledger || s.SRQ.MemoryBytes > s.SRQ.MemoryLimitBytes {
		t.Error("that is past a bound")
	}
	transfer(a, b, b.v4, 4*units.MiB)
	reconnects(a, b)
	b.residentAtMost(200)
}
