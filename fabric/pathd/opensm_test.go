//go:build fabric

package pathd_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/test/ibsim"
	"github.com/ipoibd/ipoibd/test/ibsim/pathdsim"
	"github.com/ipoibd/ipoibd/verbs"
)

// host has no link and never refreshes, so only its own port and pathd can tell it of a change.
type host struct {
	wire   *ibsim.Port
	sa     *sa.Client
	client *pathd.Client
}

// fabric is hosts of the real OpenSM, which run only while the test waits for something.
type fabric struct {
	*ibsim.Subnet
	t       *testing.T
	service *pathdsim.Service
	hosts   []*host
	// peers are the hosts' ports, and two that run nothing.
	peers []*ibsim.Port
}

func newFabric(t *testing.T, pathdNode, idleNode string) *fabric {
	f := &fabric{Subnet: ibsim.Start(t), t: t}
	f.service = pathdsim.Start(t, f.Subnet, pathdNode, pathd.Key{})
	for _, name := range []string{"host1", "host2"} {
		h := &host{wire: f.Attach(name, true), sa: sa.New(sa.Config{Rand: rand.NewPCG(rand.Uint64(), 0), RefreshPeriod: time.Hour})}
		h.client = pathd.NewClient(h.sa, pathd.ClientConfig{Server: f.service.GID, Rand: rand.NewPCG(rand.Uint64(), 0), Notices: true})
		f.hosts, f.peers = append(f.hosts, h), append(f.peers, h.wire)
	}
	f.peers = append(f.peers, f.Attach("tavor", false), f.Attach(idleNode, false))
	f.await("the server", func() error {
		if n := f.service.Stats().Subscribers; n != len(f.hosts) || f.hosts[0].client.Err() != nil || f.hosts[1].client.Err() != nil {
			return fmt.Errorf("%d subscribers", n)
		}
		return nil
	})
	f.await("the first paths", f.pathsAreTrue)
	return f
}

func (f *fabric) info(p *ibsim.Port) verbs.PortState {
	state, err := p.Info()
	if err != nil {
		f.t.Fatal(err)
	}
	return state
}

func (h *host) turn() {
	for len(h.wire.MADs) > 0 {
		if p := <-h.wire.MADs; mad.Class(p.MAD[1]) == pathd.Class {
			_ = h.client.Receive(time.Now(), p.From, p.MAD)
		} else {
			_ = h.sa.Receive(time.Now(), p.From, p.MAD)
		}
	}
	h.sa.Tick(time.Now())
	h.client.Tick(time.Now())
	for _, next := range []func() (sa.Outgoing, bool){h.sa.NextMAD, h.client.NextMAD} {
		for out, ok := next(); ok; out, ok = next() {
			_ = h.wire.Send(out.To.DLID, out.MAD[:])
		}
	}
}

func (f *fabric) await(what string, check func() error) {
	f.t.Helper()
	for start := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		for _, h := range f.hosts {
			h.sa.SetPort(time.Now(), f.info(h.wire))
			h.turn()
		}
		// The limit is below the periods of the sweep and of a renewal, which would mend anything.
		if err := check(); err == nil {
			f.t.Logf("%s: %v; %+v", what, time.Since(start).Round(time.Millisecond), f.service.Stats())
			return
		} else if time.Since(start) > 10*time.Second {
			f.t.Fatalf("%s: %v; %+v", what, err, f.service.Stats())
		}
	}
}

// pathsAreTrue compares every host's paths with the LIDs that the ports really have.
func (f *fabric) pathsAreTrue() (faults error) {
	for _, peer := range f.peers {
		to := f.info(peer)
		for _, h := range f.hosts {
			for _, pkey := range to.PKeys {
				p, err := h.sa.Path(time.Now(), sa.PathKey{DGID: to.GID, PKey: pkey})
				if err != nil || p.DLID != to.LID || p.SLID != h.sa.Port().LID || (p.MTU == verbs.MTU1024) != (peer == f.peers[2]) {
					faults = errors.Join(faults, fmt.Errorf("from LID %d to %d: %+v, %w", h.sa.Port().LID, to.LID, p, err))
				}
			}
		}
	}
	return faults
}

// lose waits until the first host has no path to a port.
func (f *fabric) lose(gid verbs.GID) {
	f.t.Helper()
	f.await("the loss of a port", func() error {
		if p, err := f.hosts[0].sa.Path(time.Now(), sa.PathKey{DGID: gid, PKey: verbs.DefaultPKey}); !errors.Is(err, sa.ErrNoPath) {
			return fmt.Errorf("%+v, %w", p, err)
		}
		return nil
	})
}

func TestOpenSMMovesLIDs(t *testing.T) {
	f := newFabric(t, "host3", "host4")
	if stats := f.service.Stats(); stats.Paths == 0 {
		t.Errorf("the paths did not come through pathd: %+v", stats)
	}
	for _, c := range []struct {
		name   string
		change func()
	}{
		{"an idle port's LID", func() { f.MoveLID(f.info(f.peers[2]).GID, 70) }},
		{"a host's LID", func() { f.MoveLID(f.info(f.peers[1]).GID, 71) }},
		{"every LID", f.MoveAllLIDs},
		{"pathd's LID, then another", func() { f.MoveLID(f.service.GID, 72); f.MoveLID(f.info(f.peers[3]).GID, 73) }},
	} {
		before := f.service.Stats().Reports
		if c.change(); f.pathsAreTrue() == nil {
			t.Fatalf("%s: nothing is stale", c.name)
		}
		f.await(c.name, f.pathsAreTrue)
		f.await("its reports", func() error {
			if f.service.Stats().Reports == before || f.hosts[0].client.Err() != nil || f.hosts[1].client.Err() != nil {
				return errors.New("none yet")
			}
			return nil
		})
	}
}

func TestOpenSMReportsAPortThatLeaves(t *testing.T) {
	f := newFabric(t, "host3", "host4")
	gid := f.info(f.peers[3]).GID
	f.Console(`Unlink "host4"`)
	f.lose(gid)
	f.Console(`ReLink "host4"`)
	f.await("its return", f.pathsAreTrue)
}

// awaitPorts waits until the server has reported a change that leaves it from least to most ports.
func (f *fabric) awaitPorts(least, most int, since pathd.ServerStats) pathd.ServerStats {
	f.t.Helper()
	f.await("a change of ports", func() error {
		if now := f.service.Stats(); now.Ports < least || now.Ports > most || now.Reports == since.Reports {
			return errors.New("not yet")
		}
		return nil
	})
	return f.service.Stats()
}

// Split moves the even hosts to another SM, which loses the merge.
func TestOpenSMMerges(t *testing.T) {
	for side, nodes := range map[string][2]string{"winning": {"host3", "host4"}, "losing": {"host4", "host3"}} {
		t.Run("pathd on the "+side+" side", func(t *testing.T) {
			f := newFabric(t, nodes[0], nodes[1])
			whole := f.service.Stats()
			f.Split()
			split := f.awaitPorts(1, 2, whole)
			f.Merge()
			f.awaitPorts(whole.Ports, math.MaxInt, split) // traps name further ports
			f.await("the merge", f.pathsAreTrue)
			f.MoveLID(f.info(f.peers[2]).GID, 70)
			f.await("a notice to both sides", f.pathsAreTrue)
		})
	}
}

func TestOpenSMAnswersWhenPathdIsGone(t *testing.T) {
	f := newFabric(t, "host3", "host4")
	f.service.Stop()
	f.MoveAllLIDs()
	f.await("paths from the SA", f.pathsAreTrue)
	if f.hosts[0].client.Err() == nil {
		t.Error("the client has not noticed")
	}
}
