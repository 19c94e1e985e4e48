package pathmtu

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// hostMemory is how long Linux believes "too big", by default.
	hostMemory = 10 * time.Minute
	// The peers that it was said of are looked at every reviewEvery, and dialled after a wait that doubles from there to maxRedial.
	reviewEvery = time.Second
	maxRedial   = 16 * time.Second
)

// LessonsConfig describes [Lessons].
type LessonsConfig struct {
	Peers *neigh.Table
	// Dial asks a peer for a connection, if it has none and may be asked. MTU returns what it takes now, or 0 while that is open.
	Dial func(time.Time, *neigh.Peer)
	MTU  func(time.Time, *neigh.Peer) int
	// Forget has the host forget the path MTUs that it has learned.
	Forget func()
}

// Lessons are the MTUs that the host has been told by ICMP, and still believes. One is void once a
// connection takes more. Since the host sends nothing larger meanwhile, its packets may never ask for that connection.
type Lessons struct {
	config   LessonsConfig
	byPort   map[verbs.GID]*lesson // a peer that restarts on a card has another QPN
	reviewAt time.Time
}

type lesson struct {
	peer   *neigh.Peer // nil while the table has none
	mtu    int
	until  time.Time
	dials  int
	dialAt time.Time
}

// NewLessons returns those of a table that is still empty.
func NewLessons(c LessonsConfig) *Lessons {
	ls := &Lessons{config: c, byPort: map[verbs.GID]*lesson{}}
	c.Peers.Observe(ls)
	return ls
}

// Taught says that the host has been told that the way to a peer has this MTU.
func (ls *Lessons) Taught(now time.Time, p *neigh.Peer, mtu int) {
	if old := ls.byPort[p.Address.GID]; old != nil {
		mtu = min(mtu, old.mtu)
	} else if len(ls.byPort) == neigh.MaxPeers {
		return
	}
	ls.byPort[p.Address.GID] = &lesson{peer: p, mtu: mtu, until: now.Add(hostMemory)}
	if ls.reviewAt.IsZero() {
		ls.reviewAt = now.Add(reviewEvery)
	}
}

// Learned implements [neigh.Observer].
func (ls *Lessons) Learned(p *neigh.Peer, _ bool) {
	if l := ls.byPort[p.Address.GID]; l != nil {
		l.peer, l.dials, l.dialAt = p, 0, time.Time{}
	}
}

// Forgotten implements [neigh.Observer].
func (ls *Lessons) Forgotten(p *neigh.Peer) {
	if l := ls.byPort[p.Address.GID]; l != nil && l.peer == p {
		l.peer = nil
	}
}

// Deadline returns when Tick is next due, or the zero time.
func (ls *Lessons) Deadline() time.Time { return ls.reviewAt }

// Tick has the host forget, if anything that it believes is void.
func (ls *Lessons) Tick(now time.Time) {
	if !loop.Due(ls.reviewAt, now) {
		return
	}
	void := false
	for gid, l := range ls.byPort {
		switch {
		case !now.Before(l.until):
			delete(ls.byPort, gid)
		case l.peer == nil:
		case ls.config.MTU(now, l.peer) > l.mtu:
			void = true
			delete(ls.byPort, gid)
		case !now.Before(l.dialAt):
			l.dialAt = now.Add(loop.Backoff(l.dials, reviewEvery, maxRedial))
			l.dials++
			ls.config.Dial(now, l.peer)
		}
	}
	ls.reviewAt = time.Time{}
	if len(ls.byPort) > 0 {
		ls.reviewAt = now.Add(reviewEvery)
	}
	if void {
		ls.config.Forget()
	}
}
