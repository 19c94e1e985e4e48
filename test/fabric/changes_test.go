//go:build fabric

package fabric

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/app/traffic"
	"github.com/ipoibd/ipoibd/test/ibsim/pathdsim"
	"github.com/ipoibd/ipoibd/test/ibswitch"
)

// With TCP running, pathd tells of one new LID and then of all, and outlasts a restart of the SM.
func TestPathdFollowsTheSubnet(t *testing.T) {
	t.Parallel()
	f := &ibswitch.Fabric{}
	s := newSubnet(t, f)
	service := pathdsim.Start(t, s.Subnet, "host3", pathd.Key{})
	a, b := s.start(1, inDatagramMode, withPathd(service)), s.start(2, inDatagramMode, withPathd(service))
	a.reach(b.ip4, small)
	flow, gid := startFlow(t, a, b), b.status().GID

	step := func(name string, lidsMove bool, restartSM func()) {
		t.Helper()
		lid := b.status().Subnet.LID
		s.data.ForgetGroups()
		restartSM()
		await(t, func() error {
			if moved := b.status().Subnet.LID != lid; moved != lidsMove {
				return fmt.Errorf("%s: the peer's LID has moved: %t", name, moved)
			}
			return nil
		})
		t.Logf("%s: ping is back within %v of the subnet being up", name, since(s.upAt(), a.reach(b.ip4, small)))
		flow.awaitProgress()
	}
	step("one LID", true, func() { s.MoveLID(gid, 77) })
	if f.Losses().NoPort == 0 {
		t.Error("the stale LID lost no packet")
	}
	step("every LID", true, s.MoveAllLIDs)
	step("SM restart", false, s.RestartSM)
	flow.finish()
	await(t, func() error {
		if s, reports := a.status().Subnet, service.Stats().Reports; s.PathdError != "" || reports == 0 {
			return fmt.Errorf("pathd is not in use, after %d reports: %+v", reports, *s)
		}
		return nil
	})
}

// With TCP running, a subnet splits in two, each with an SM, and merges again.
func TestSplitAndMerge(t *testing.T) {
	for _, name := range []string{"RC", "UD", "UD with pathd"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := &ibswitch.Fabric{}
			s := newSubnet(t, f)
			size, adjust := large, []func(*daemon.Config){}
			if name != "RC" {
				size, adjust = small, append(adjust, inDatagramMode)
			}
			if name == "UD with pathd" {
				adjust = append(adjust, withPathd(pathdsim.Start(t, s.Subnet, "host3", pathd.Key{})))
			}
			a, b := s.start(1, adjust...), s.start(2, adjust...)
			a.reach(b.ip4, size)
			flow, was := startFlow(t, a, b), b.status()

			b.card.Move(f.NewSwitch())
			s.Split()
			await(t, func() error {
				if s := b.status(); s.Subnet.LID == was.Subnet.LID || !s.Carrier {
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
			before := a.status()
			s.data.ForgetGroups()
			s.MoveLID(was.GID, mergedLID)
			await(t, func() error {
				if s := a.status().Subnet; s.Reregistrations == before.Subnet.Reregistrations || !s.Subscribed {
					return fmt.Errorf("the restart in the first subnet went unnoticed: %+v", s)
				}
				return nil
			})

			b.card.Move(s.data)
			s.Merge()
			t.Logf("ping is back within %v of the subnet being up", since(s.upAt(), a.reach(b.ip4, size)))
			a.reach(b.ip6, size)
			flow.awaitProgress()
			flow.finish()
			if peer := a.status().Peers[0]; peer.LID != mergedLID || peer.MAC != was.MAC {
				t.Errorf("the peer had MAC %v before the split, and is %+v after the merge", was.MAC, peer)
			}
		})
	}
}

func withPathd(service *pathdsim.Service) func(*daemon.Config) {
	return func(c *daemon.Config) { c.Pathd = service.GID }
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
