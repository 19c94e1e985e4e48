package e2e

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/verbs"
)

// stranger is a host without a daemon that sends RoCEv2 packets to one that has.
type stranger struct {
	t    *testing.T
	conn net.Conn
	icrc roce.ICRC
	qpn  verbs.QPN // the daemon's
}

func newStranger(from, to *node) *stranger {
	s := &stranger{t: from.t, conn: from.dial("udp", net.JoinHostPort(to.outer, "4791")), qpn: to.status().QPN}
	s.icrc.SetFlow(netip.MustParseAddrPort(s.conn.LocalAddr().String()), netip.MustParseAddrPort(s.conn.RemoteAddr().String()))
	return s
}

// datagram returns a packet that the daemon's interface would accept, but for change.
func (s *stranger) datagram(payload []byte, change func(*roce.Header)) []byte {
	h := roce.Header{Opcode: roce.UDSend, PKey: verbs.DefaultPKey, DestQPN: s.qpn, QKey: 0x0b1b, SrcQPN: 0x1234}
	change(&h)
	return slices.Concat(h.Append(nil, len(payload)), payload, make([]byte, roce.Pad(len(payload))))
}

func unchanged(*roce.Header) {}

func toQP1(h *roce.Header) { h.DestQPN, h.QKey, h.SrcQPN = verbs.GSIQPN, verbs.GSIQKey, verbs.GSIQPN }

// sealed appends the ICRC.
func (s *stranger) sealed(packet []byte) []byte {
	return binary.LittleEndian.AppendUint32(packet, s.icrc.Sum(0, packet, nil))
}

func (s *stranger) send(packet []byte) {
	s.t.Helper()
	_, err := s.conn.Write(packet)
	lab.Check(s.t, err)
}

// cmMAD returns a connection manager's message whose body is zeros.
func cmMAD(attribute byte) []byte {
	mad := make([]byte, 256)
	copy(mad, []byte{0: 1, 1: 0x07, 2: 2, 3: 0x03, 17: attribute})
	return mad
}

func TestBadPacketsAreCountedByReason(t *testing.T) {
	t.Parallel()
	for _, u := range []underlay{jumbo, ipv6Only} {
		t.Run(u.name, func(t *testing.T) {
			t.Parallel()
			nodes := u.hosts(t, 2)
			b := nodes[1].start("")
			s := newStranger(nodes[0], b)
			ipv4 := []byte{0x08, 0x00, 0, 0, 0x45, 0, 0, 99} // cut short
			with := func(change func(*roce.Header)) []byte { return s.sealed(s.datagram(ipv4, change)) }
			damaged := with(unchanged)
			damaged[len(damaged)-6] ^= 1
			const rdmaWrite, rtu = 0x0a, 0x14

			want, logged := b.status().Drops, b.daemon.Output()
			for _, c := range []struct {
				what, reason string
				packet       []byte
			}{
				{"nothing", "malformed", nil},
				{"half a header", "malformed", make([]byte, 6)},
				{"more than any path MTU", "malformed", s.sealed(s.datagram(make([]byte, 5000), unchanged))},
				{"a datagram without its DETH", "malformed", s.sealed(s.datagram(nil, unchanged)[:roce.BTHLen])},
				{"a flipped bit", "bad_icrc", damaged},
				{"an RDMA write", "bad_opcode", with(func(h *roce.Header) { h.Opcode = rdmaWrite })},
				{"a datagram for another QP", "unknown_qp", with(func(h *roce.Header) { h.DestQPN++ })},
				{"a send on no connection", "unknown_qp", with(func(h *roce.Header) { h.Opcode = roce.SendOnly })},
				{"an ACK on no connection", "unknown_qp", with(func(h *roce.Header) { h.Opcode = roce.Acknowledge })},
				{"another partition", "bad_pkey", with(func(h *roce.Header) { h.PKey = 0x8002 })},
				{"another partition's broadcast", "bad_pkey", with(func(h *roce.Header) { h.PKey, h.DestQPN = 0x8002, verbs.MulticastQPN })},
				{"another Q_Key", "bad_qkey", with(func(h *roce.Header) { h.QKey++ })},
				{"a short IP packet", "bad_message", with(unchanged)},
				{"a short ARP packet", "bad_message", s.sealed(s.datagram([]byte{0x08, 0x06, 0, 0, 0, 32}, unchanged))},
				{"IPX", "unsupported_protocol", s.sealed(s.datagram([]byte{0x81, 0x37, 0, 0}, unchanged))},
				{"a short MAD", "bad_mad", with(toQP1)},
				{"an RTU for no connection", "stray_mad", s.sealed(s.datagram(cmMAD(rtu), toQP1))},
			} {
				const copies = 20
				for range copies {
					s.send(c.packet)
				}
				want[c.reason] += copies
				lab.Eventually(t, patience, func() error {
					for reason, n := range b.status().Drops {
						if n != want[reason] {
							return fmt.Errorf("after %s, %s is %d and not %d", c.what, reason, n, want[reason])
						}
					}
					return nil
				})
			}
			contains(t, b.run(ipoibd("status")), "bad_pkey 40")
			if log := strings.TrimPrefix(b.daemon.Output(), logged); strings.Count(log, "\n") != 1 || !strings.Contains(log, "kind=0x8137") {
				t.Errorf("IPX alone should be explained, and once:\n%s", log)
			}
		})
	}
}

func TestGarbageNeitherEndsTheDaemonNorFloodsItsLog(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 3)
	a, b := nodes[0].start(""), nodes[1].start("")
	s := newStranger(nodes[2], b)
	tx := startFlows(a, b, 1)

	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	garbage := func(n int) []byte {
		b := make([]byte, n)
		_, _ = source.Read(b)
		return b
	}
	// Each kind gets past more of the daemon's checks than the one before.
	const rounds, req = 5000, 0x10
	for round := range rounds {
		s.send(garbage(random.IntN(200)))
		s.send(s.sealed(garbage(roce.BTHLen + 4*random.IntN(50))))
		etherType := [][]byte{{0x08, 0x00}, {0x08, 0x06}, {0x86, 0xdd}, {0x88, 0xb5}}[round%4]
		s.send(s.sealed(s.datagram(slices.Concat(etherType, []byte{0, 0}, garbage(random.IntN(300))), unchanged)))
		s.send(s.sealed(s.datagram(append(cmMAD(req + byte(round%7))[:24], garbage(232)...), toQP1)))
		if round%250 == 0 {
			b.ping(a.v4) // which also lets the daemon catch up
		}
	}
	b.awaitDrops("bad_message", rounds/2)
	tx.resume()
	tx.pause()
	t.Log(b.status().Drops)
	b.stop()
	if log := b.daemon.Output(); strings.Count(log, "\n") > 50 {
		t.Errorf("%d packets flooded the log:\n%s", 4*rounds, log)
	}
}
