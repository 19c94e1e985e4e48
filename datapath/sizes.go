package datapath

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/conn"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/pathmtu"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/verbs"
)

// These join a link to its knowledge of sizes.

// probesPaths is false on InfiniBand, where no port joins the broadcast group unless it carries the group's MTU.
func (l *link) probesPaths() bool { return l.owner.port.info.LinkLayer == verbs.Ethernet }

// baseMTU is that of [worker.Settings].
func (l *link) baseMTU() int {
	if !l.probesPaths() {
		return 0
	}
	return pathmtu.Base.Bytes() - tx.HeaderLen
}

func (l *link) newPaths(c *control) *pathmtu.Paths {
	config := pathmtu.Config{
		Peers: l.peers, Max: l.owner.port.info.MTU, ECN: l.owner.port.info.ECN, Log: l.log,
		Changed: func(p *neigh.Peer) { l.conns.PathMTUChanged(p) }, Narrowest: l.team.SetNarrowest,
	}
	if l.probesPaths() {
		config.Send = func(to verbs.Source, message []byte, size int) {
			l.team.SendProbe(message, size, ud.Destination{Path: c.subnet.Back(to, l.terms.PKey), QPN: to.QPN, QKey: l.terms.QKey})
		}
	}
	return pathmtu.New(config)
}

// newLessons starts with a host that believes nothing, since its TAP may have been served before.
func (l *link) newLessons(tap TAP) *pathmtu.Lessons {
	l.jobs.Start(func() { _ = tap.ForgetPathMTUs() }, func(time.Time) {}) // if that fails, it is said when it matters
	return pathmtu.NewLessons(pathmtu.LessonsConfig{
		Peers: l.peers,
		Dial: func(now time.Time, p *neigh.Peer) {
			if l.config.Mode != Datagram {
				l.conns.Dial(now, p, 0)
			}
		},
		MTU: func(now time.Time, p *neigh.Peer) int {
			switch s := l.conns.Status(now, p); s.State {
			case conn.Connected:
				return s.MTU
			case conn.Datagram:
				return l.datagramMTU()
			default:
				return 0
			}
		},
		Forget: func() {
			var err error
			l.jobs.Start(func() { err = tap.ForgetPathMTUs() }, func(time.Time) {
				if err != nil {
					l.notes.explain("path MTUs", "a peer takes larger packets again, but the host cannot be told: run `ip route flush cache`: "+err.Error())
				}
			})
		},
	})
}

// receiveInBand takes a probe, a reply to one, or a MAD. Its peer may be nil.
func (l *link) receiveInBand(now time.Time, p *neigh.Peer, from verbs.Source, payload []byte) {
	taken := l.paths.Receive(now, p, from, payload)
	if !taken {
		l.conns.Receive(now, p, from, payload)
	}
}

// noteSize takes a [worker.Large] or a [worker.TooBig].
func (l *link) noteSize(now time.Time, e *worker.Event) {
	switch p := l.peers.Find(e.Header.Dst); {
	case e.Header.Dst.IsMulticast():
		l.paths.CheckAll(now)
	case p == nil:
	case e.Kind == worker.TooBig:
		l.lessons.Taught(now, p, int(e.MTU))
	default:
		l.paths.Check(now, p, pathmtu.ForDatagrams)
	}
}
