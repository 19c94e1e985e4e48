//go:build interop

package interop

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

// rdma-core's pingpong servers send from the buffer that they receive into, so
// each answer is the message before it.
const (
	pingpongPort = 18515
	pingpongQKey = 0x11111111
	// srqTable is how many QPs ibv_srq_pingpong tells and is told of, used or not.
	srqTable = 256

	maxMessage = 65524
	rounds     = 24
	// firstPSN makes the engine's sequence numbers wrap in mid-message.
	firstPSN verbs.PSN = 0xffffff - 20
)

// match is the engine on a new host, and the guest that it plays against.
type match struct {
	*rig.Engine
	t           *testing.T
	host, guest *rig.Machine
	peer        netip.Addr
	gidIndex    int
	lossy       bool
}

func TestPingpong(t *testing.T) {
	need.Tools(t, "ibv_rc_pingpong", "ibv_srq_pingpong", "ibv_ud_pingpong", "nft", "ethtool")
	for _, family := range []string{"IPv4", "IPv6"} {
		for _, link := range []string{"clean", "lossy"} {
			for _, game := range []struct {
				name string
				play func(*match)
			}{
				{"rc-1024", func(m *match) { m.playRC("ibv_rc_pingpong", verbs.MTU1024, 1, 1) }},
				{"rc-4096", func(m *match) { m.playRC("ibv_rc_pingpong", verbs.MTU4096, 1, 1) }},
				{"srq", func(m *match) { m.playRC("ibv_srq_pingpong -q 4", verbs.MTU4096, 4, srqTable) }},
				{"ud", (*match).playUD},
			} {
				t.Run(family+"/"+link+"/"+game.name, func(t *testing.T) {
					m := &match{t: t, guest: rig.Guest(t), host: rig.Host(t), lossy: link == "lossy"}
					if family == "IPv4" {
						m.Engine, m.peer, m.gidIndex = m.host.Engine(t, m.host.IPv4), m.guest.IPv4, rig.GIDv4
					} else {
						m.Engine, m.peer, m.gidIndex = m.host.Engine(t, m.host.IPv6), m.guest.IPv6, rig.GIDv6
					}
					game.play(m)
				})
			}
		}
	}
}

// lose drops one packet in every so many, each way, and fails the test if none is.
func (m *match) lose(every int) {
	if !m.lossy {
		return
	}
	// The engine still sends bundles, but they are split before the bridge sees them.
	m.host.Run(m.t, "ethtool -K eth0 tx-udp-segmentation off")
	ip := "ip6"
	if m.peer.Is4() {
		ip = "ip"
	}
	for _, end := range []string{"saddr", "daddr"} {
		rule := fmt.Sprintf("%s %s %v udp dport 4791 numgen inc mod %d == %d counter drop", ip, end, m.peer, every, every/2)
		lost := filter(m.t, rig.Switch(m.t), "bridge", "forward", rule)
		m.t.Cleanup(func() {
			if lost() == 0 {
				m.t.Errorf("nothing was lost by %s", rule)
			}
		})
	}
}

// endpoint is what a pingpong program tells its peer of a QP, over TCP.
type endpoint struct {
	qpn verbs.QPN
	psn verbs.PSN
}

// serve starts a server, and exchanges endpoints with it.
func (m *match) serve(command string, ours []endpoint) (*lab.Process, []endpoint) {
	const format, size = "%04x:%06x:%06x:%32x\x00", 52
	t := m.t
	server := m.guest.Start(t, "%s -d rxe0 -g %d -n %d -e", command, m.gidIndex, rounds)
	conn := m.host.Dial(t, m.guest.IPv4, pingpongPort)
	gid := m.Port().GID
	for _, e := range ours {
		_, err := fmt.Fprintf(conn, format, 0, uint32(e.qpn), uint32(e.psn), gid[:])
		lab.Check(t, err)
	}
	theirs := make([]endpoint, len(ours))
	for i := range theirs {
		text := make([]byte, size)
		_, err := io.ReadFull(conn, text)
		lab.Check(t, err)
		_, err = fmt.Sscanf(string(text), "0000:%06x:%06x:", &theirs[i].qpn, &theirs[i].psn)
		lab.Check(t, err)
	}
	_, err := io.WriteString(conn, "done\x00")
	lab.Check(t, err)
	return server, theirs
}

func (m *match) playRC(program string, mtu verbs.MTU, count, table int) {
	t := m.t
	m.lose(149)
	bundles := filter(t, m.host, "inet", "output", "udp dport 4791 meta length > 8192 counter")
	srq, err := m.CreateSRQ(2, 0)
	lab.Check(t, err)
	m.Offer(srq, 2, maxMessage)
	qps, ours := make([]verbs.RC, count), make([]endpoint, table)
	for i := range qps {
		qps[i], err = m.CreateRC(verbs.RCConfig{SRQ: srq, PKey: verbs.DefaultPKey, SendDepth: 1})
		lab.Check(t, err)
		ours[i] = endpoint{qps[i].QPN(), firstPSN}
	}
	server, theirs := m.serve(fmt.Sprintf("%s -s %d -m %v", program, maxMessage, mtu), ours)
	path := m.Path(m.peer)
	path.MTU = mtu
	for i, qp := range qps {
		lab.Check(t, qp.Connect(verbs.RCParams{
			Path: path, RemoteQPN: theirs[i].qpn, SendPSN: firstPSN, RecvPSN: theirs[i].psn,
			RNRTimer: 12, RNRRetry: 6, Retry: 6, AckTimeout: rig.AckTimeout,
		}))
	}

	ping := m.Buffer(maxMessage)
	for round := range rounds {
		qp := qps[round%count]
		_, _ = rand.Read(ping.Data)
		lab.Check(t, qp.PostSend(0, ping))
		// The server does not stay to repeat its last ACK.
		acked, answered := round == rounds-1, false
		m.Until("an answer", func() bool { return acked && answered }, func(c verbs.Completion) {
			switch {
			case c.Status != verbs.Success || c.QPN != qp.QPN():
				t.Fatalf("round %d: %+v", round, c)
			case c.Kind == verbs.Sent:
				acked = true
			case answered || !bytes.Equal(m.Take(srq, c, 0), ping.Data):
				t.Fatalf("round %d: an answer of %d bytes is not the message", round, c.Len)
			default:
				answered = true
			}
		})
	}
	m.Until("the server to end", server.Ended, func(verbs.Completion) {})
	m.finish(server, maxMessage)

	if bundles() < rounds {
		t.Errorf("the engine sent only %v bundles, so GSO was off", bundles())
	}
	resent := *m.Counters().Retransmits
	if t.Logf("the engine resent %d packets", resent); m.lossy && resent == 0 {
		t.Fail()
	}
}

// playUD repeats a message that is not answered, since UD will not.
func (m *match) playUD() {
	const size, every = 4096, 12
	t, due := m.t, rounds
	if m.lose(every); m.lossy {
		due -= rounds / every
	}
	qp, err := m.CreateUD(verbs.UDConfig{PKey: verbs.DefaultPKey, QKey: pingpongQKey, SendDepth: 4, RecvDepth: rounds})
	lab.Check(t, err)
	m.Offer(qp, rounds, verbs.GRHLen+size)
	handle, err := m.CreateAH(m.Path(m.peer))
	lab.Check(t, err)
	server, theirs := m.serve(fmt.Sprintf("ibv_ud_pingpong -s %d", size), []endpoint{{qpn: qp.QPN()}})

	ping := m.Buffer(size)
	_, _ = rand.Read(ping.Data)
	var sendAt time.Time
	answers := 0
	m.Until("the server to end", func() bool {
		if time.Now().After(sendAt) {
			lab.Check(t, qp.PostSend(0, ping, verbs.Destination{AH: handle, QPN: theirs[0].qpn, QKey: pingpongQKey}))
			sendAt = time.Now().Add(time.Second / 4)
		}
		return server.Ended() && answers >= due
	}, func(c verbs.Completion) {
		if c.Kind != verbs.Received {
			return
		}
		if c.From.QPN != theirs[0].qpn || c.From.GID.Addr() != m.peer || !bytes.Equal(m.Take(qp, c, verbs.GRHLen), ping.Data) {
			t.Fatalf("not the server's answer: %+v", c)
		}
		answers, sendAt = answers+1, time.Time{}
	})
	m.finish(server, size)
}

// finish checks the server's own account of the match.
func (m *match) finish(server *lab.Process, size int) {
	if got := number(m.t, `(\d+) bytes in`, rig.Finish(m.t, server)); got != float64(2*rounds*size) {
		m.t.Errorf("the server counted %v bytes", got)
	}
}
