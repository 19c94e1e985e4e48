//go:build fabric

package fabric

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/daemon"
	"github.com/ipoibd/ipoibd/internal/ibswitch"
	"github.com/ipoibd/ipoibd/internal/roce"
	"github.com/ipoibd/ipoibd/internal/traffic"
	"github.com/ipoibd/ipoibd/test/ibsim/pathdsim"
)

// With TCP running, one LID changes, then all, then the SM restarts, then two subnets merge.
func TestSubnetChanges(t *testing.T) {
	for _, c := range []struct {
		name                         string
		datagrams, pathd, reregister bool
	}{
		{name: "RC"},
		{name: "RC with ClientReregister", reregister: true},
		{name: "UD with pathd", datagrams: true, pathd: true},
		{name: "UD", datagrams: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			var seen resolution
			f := &ibswitch.Fabric{Watch: seen.watch}
			s := newSubnet(t, f)
			size, adjust := large, []func(*daemon.Config){}
			if c.datagrams {
				size, adjust = small, append(adjust, inDatagramMode)
			}
			reports := func() uint64 { return 0 }
			if c.pathd {
				service := pathdsim.Start(t, s.Subnet, "host3", pathd.Key{})
				reports = func() uint64 { return service.Stats().Reports }
				adjust = append(adjust, func(c *daemon.Config) { c.Pathd = service.GID })
			}
			a, b := s.start(1, adjust...), s.start(2, adjust...)
			a.awaitCarrier()
			b.awaitCarrier()
			a.reach(b.ip4, size)
			wasA, wasB := a.status(), b.status()
			flow := startFlow(t, a, b)

			step := func(name string, lidsMove bool, change func()) {
				t.Helper()
				lid, lost := b.status().Subnet.LID, f.Losses().NoPort
				change()
				for _, n := range s.nodes {
					if c.reregister {
						n.card.Reregister()
					}
				}
				await(t, func() error {
					if moved := b.status().Subnet.LID != lid; moved != lidsMove {
						return fmt.Errorf("%s: the peer's LID has moved: %t", name, moved)
					}
					return nil
				})
				up, back := s.upAt(), a.reach(b.ip4, size)
				flow.awaitProgress()
				t.Logf("%s: ping is back within %v of the subnet being up, and TCP within %v; %d packets went to stale LIDs",
					name, since(up, back), since(up, time.Now()), f.Losses().NoPort-lost)
			}
			newSM := func(start func()) func() {
				return func() { s.data.ForgetGroups(); start() }
			}
			step("one LID", true, newSM(func() { s.MoveLID(wasB.GID, 77) }))
			if f.Losses().NoPort == 0 {
				t.Error("the stale LID lost no packet")
			}
			step("every LID", true, newSM(s.MoveAllLIDs))
			before := a.status()
			step("SM restart", false, newSM(s.RestartSM))

			// Broadcasts work only once the restart has been noticed.
			noticed := await(t, func() error {
				if s := a.status().Subnet; s.Reregistrations == before.Subnet.Reregistrations || len(a.card.Groups()) == 0 || len(b.card.Groups()) == 0 {
					return fmt.Errorf("the restart went unnoticed: %+v", s)
				}
				return nil
			})
			t.Logf("SM restart: both hosts have joined again within %v", since(s.upAt(), noticed))
			if after := a.status(); after.Counters.Reconnects-after.Counters.RetryExceeded > before.Counters.Reconnects-before.Counters.RetryExceeded {
				t.Errorf("a working connection was replaced: from %+v to %+v", before.Counters, after.Counters)
			}

			lid := b.status().Subnet.LID
			b.card.Move(f.NewSwitch())
			s.Split()
			await(t, func() error {
				if s := b.status(); s.Subnet.LID == lid || !s.Carrier {
					return fmt.Errorf("the peer is not up in the second subnet: %s %+v", s.CarrierReason, s.Subnet)
				}
				return nil
			})
			for range 10 { // long enough for retries to run out
				if a.ping(b.ip4, size) == nil {
					t.Fatal("a ping crossed between two subnets")
				}
			}
			// The first SM would give the peer its old LID back, and then nothing would be stale.
			const mergedLID = 88
			before = a.status()
			newSM(func() { s.MoveLID(wasB.GID, mergedLID) })()
			if c.reregister {
				a.card.Reregister()
			}
			await(t, func() error {
				if s := a.status().Subnet; s.Reregistrations == before.Subnet.Reregistrations || !s.Subscribed {
					return fmt.Errorf("the restart in the first subnet went unnoticed: %+v", s)
				}
				return nil
			})
			step("merge", true, func() { b.card.Move(s.data); s.Merge() })
			if got := a.status().Peers[0].LID; lid == mergedLID || got != mergedLID {
				t.Errorf("the peer had LID %d before the split, and has %d after the merge", lid, got)
			}

			a.reach(b.ip6, size)
			flow.finish()
			for n, was := range map[*node]string{a: wasB.MAC.String(), b: wasA.MAC.String()} {
				table, err := n.Run("ip", "-4", "neigh", "show", "dev", tap)
				if check(t, err); !strings.Contains(table, was) {
					t.Errorf("the peer's MAC was %s, and the table is %s", was, table)
				}
			}
			if s := a.status().Subnet; c.pathd && (s.PathdError != "" || reports() == 0) {
				t.Errorf("pathd is not in use, after %d reports: %+v", reports(), *s)
			}
			seen.check(t)
		})
	}
}

// flow is a TCP connection that carries numbered blocks at a gentle rate.
type flow struct {
	t      *testing.T
	blocks atomic.Uint64 // that have arrived
	finish func()
}

func startFlow(t *testing.T, from, to *node) *flow {
	const words = 4096
	block := func(n uint64) []byte { return bytes.Repeat(binary.BigEndian.AppendUint64(nil, n), words) }
	tx, rx, err := traffic.TCP{}.Connect(context.Background(), from.Host, to.Host, to.ip4)
	check(t, err)
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	f := &flow{t: t}
	f.finish = sync.OnceFunc(func() {
		stop()
		deadline := time.Now().Add(patience)
		_, _ = tx.SetDeadline(deadline), rx.SetDeadline(deadline)
		running.Wait()
		_ = rx.Close()
	})
	t.Cleanup(f.finish)
	running.Go(func() {
		defer func() { _ = tx.Close() }()
		for n := uint64(0); ctx.Err() == nil; n++ {
			if _, err := tx.Write(block(n)); err != nil {
				t.Errorf("TCP: %v", err)
				return
			}
			time.Sleep(10 * time.Millisecond)
		}
	})
	running.Go(func() {
		for got := block(0); ; f.blocks.Add(1) {
			if _, err := io.ReadFull(rx, got); errors.Is(err, io.EOF) {
				return
			} else if err != nil || !bytes.Equal(got, block(f.blocks.Load())) {
				t.Errorf("TCP: block %d is wrong: %v", f.blocks.Load(), err)
				return
			}
		}
	})
	f.awaitProgress()
	return f
}

func (f *flow) awaitProgress() {
	f.t.Helper()
	from := f.blocks.Load()
	await(f.t, func() error {
		if f.blocks.Load() < from+2 {
			return errors.New("TCP stands still")
		}
		return nil
	})
}

// resolution reads the ARP and NDP on a fabric.
type resolution struct {
	mu          sync.Mutex
	open        map[[2]netip.Addr]int // ARP requests not yet answered, by who asks for whom
	requests    int
	unsolicited []string
}

func (r *resolution) watch(transport []byte) {
	var h roce.Header
	message, err := h.Parse(transport)
	if err != nil || !h.Opcode.IsDatagram() || len(message) < 60 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.open == nil {
		r.open = map[[2]netip.Addr]int{}
	}
	const arp, ipv6, request, icmpv6, advertisement, solicited = 0x0806, 0x86dd, 1, 58, 136, 0x40
	switch kind, p := binary.BigEndian.Uint16(message), message[4:]; {
	case kind == ipv6 && p[6] == icmpv6 && p[40] == advertisement && p[44]&solicited == 0:
		r.unsolicited = append(r.unsolicited, "a neighbour advertisement")
	case kind == arp:
		from, to := netip.AddrFrom4([4]byte(p[28:])), netip.AddrFrom4([4]byte(p[52:]))
		if p[7] == request && from != to {
			r.requests++
			r.open[[2]netip.Addr{from, to}]++
		} else if r.open[[2]netip.Addr{to, from}]--; r.open[[2]netip.Addr{to, from}] < 0 {
			r.unsolicited = append(r.unsolicited, fmt.Sprintf("ARP from %v to %v", from, to))
		}
	}
}

func (r *resolution) check(t *testing.T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.requests == 0 || len(r.unsolicited) > 0 {
		t.Errorf("saw %d ARP requests, and unsolicited: %v", r.requests, r.unsolicited)
	}
}
