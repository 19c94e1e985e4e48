//go:build soak

package soak

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/app/traffic"
	"github.com/ipoibd/ipoibd/test/lab"
)

// Each check is given, from outside, what it is there to find.
func TestEveryCheckCanFail(t *testing.T) {
	s := newSite(t)
	l := startLoad(s, 1)
	// A daemon stays frozen after its fault is said to have ended, and another says twice what it should say once.
	const lingers = 2 * time.Second
	repeating := fault{name: "two reloads", says: "msg=reloaded", begin: func(n *node, _ *rand.Rand) func() {
		n.reload()
		return n.reload
	}}
	lingering := fault{name: "a lingering freeze", begin: func(n *node, r *rand.Rand) func() {
		thaw := freeze(n, r)
		return func() { time.AfterFunc(lingers, thaw) }
	}}
	l.spell([]blow{{repeating, s.nodes[3]}, {lingering, s.nodes[4]}}, 0, nil, 3*time.Minute)
	early := verdict{map[check]string{}, map[check][]error{}}
	early.judgePauses(l, lingers/2)
	if len(early.failures[pausing]) == 0 {
		t.Errorf("the check of pauses has missed one: %s", early.figures[pausing])
	}
	listLateName(s.nodes[3], l.newRandom()) // which never comes

	// Between these two, TCP's checksum is left to the ICRC, so a change after that goes unnoticed.
	n, peer := s.nodes[0], s.nodes[1]
	lab.Check(t, n.nft(fmt.Sprintf(`table inet sabotage {
		chain in {
			type filter hook input priority 0;
			ip6 saddr %v meta l4proto tcp meta length > 1000 @th,4000,16 set 0
			ip6 saddr %v meta l4proto tcp reject with tcp reset
			ip6 saddr %v meta l4proto { tcp, udp } drop
			udp dport %d udp length > 100 udp checksum set 0 @th,400,16 set 0
		}
	}`, peer.addrs[1], s.nodes[2].addrs[1], s.nodes[3].addrs[1], udpPort)))

	if _, err := peer.dial(t.Context(), "tcp", "198.51.100.1:9"); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("a closed port should send a reset: %v", err)
	}

	// A stream that goes on holds buffers at both ends, and clients that say nothing hold descriptors and goroutines.
	stream, err := traffic.TCP{}.Open(t.Context(), peer.Host, n.Host, n.addrs[0])
	lab.Check(t, err)
	defer stream.Abort()
	go stream.Send(t.Context(), traffic.Bulk)
	go func() {
		for ; t.Context().Err() == nil; time.Sleep(250 * time.Millisecond) {
			if c, err := n.dial(t.Context(), "tcp", metricsAddress); err == nil {
				time.AfterFunc(2*time.Second, func() { _ = c.Close() })
			}
		}
	}()
	// So does a peer that never answers.
	lab.Run(t, n.Host, "ip neigh add 198.51.100.99 lladdr 02:00:00:00:00:63 dev ibcm0")
	void, err := n.dial(t.Context(), "udp", "198.51.100.99:9")
	lab.Check(t, err)
	defer func() { _ = void.Close() }()
	go func() {
		for ; t.Context().Err() == nil; time.Sleep(10 * time.Millisecond) {
			_, _ = void.Write(nil) // nobody is to get it
		}
	}()

	v := s.judge(l, terms{patience: 3 * time.Second, pause: lingers, breaks: fullBreaks})
	for c, signs := range map[check][]string{
		breaks:      {"were broken"},
		data:        {"bulk from clamp to default", "to default over IPv4: got"},
		progress:    {"bulk from mtu1500 to default over IPv6 has not moved", "UDP from mtu1500 to default over IPv6 has not moved", "bytes of"},
		pausing:     {"TCP paused"},
		reasons:     {`"msg=reloaded" 2 times`, "still says"},
		resets:      {"connection reset", "TcpOutRsts", "TcpEstabResets"},
		buffers:     {"send buffers", "receive buffers"},
		descriptors: {"default had"},
		goroutines:  {"default had"},
		memory:      {"resident and has", "at its peak"},
	} {
		for _, sign := range signs {
			if found := fmt.Sprint(v.failures[c]); !strings.Contains(found, sign) {
				t.Errorf("the check of %s does not say %q: %s", c, sign, found)
			}
		}
	}
}
