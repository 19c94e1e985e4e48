package neigh

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/recall"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const (
	// saveEvery spaces the writes of a record, and a peer has up to pairsPerPeer lines in it.
	saveEvery    = 250 * time.Millisecond
	pairsPerPeer = 256
)

// Record keeps an interface's neighbours, and has those that knew it by an earlier address.
type Record struct {
	path   string
	caller recall.Caller
	pairs  int // of all peers

	changed, saving bool
	saveAt          time.Time // not before this
}

// LoadRecord reads a file, and adds its neighbours to the known ones. With no path, nothing is read or written.
func LoadRecord(path string, known []recall.Pair) *Record {
	return &Record{path: path, caller: recall.NewCaller(slices.Concat(known, recall.Load(path))), saveAt: poll.Now}
}

// note takes ARP or NDP that is passing between a station and the peer by unicast.
// Only an answer shows that both ends have the other's address.
func (r *Record) note(p *Peer, said arp.Message, t packet.EtherType, body []byte, fromPeer bool, agent bridge.Agent) {
	if said.Seeks.IsValid() {
		return
	}
	pair := recall.Pair{Local: said.Claims, Remote: said.Names}
	if t == packet.IPv6 {
		pair.Remote = packet.IP(body).Dst()
	}
	if fromPeer {
		pair.Local, pair.Remote = pair.Remote, pair.Local
	}
	r.caller.Resolved(pair)
	if !pair.Valid() || pair.Local == agent.IP || slices.Contains(p.pairs, pair) {
		return
	}
	if len(p.pairs) == pairsPerPeer {
		p.pairs = slices.Delete(p.pairs, 0, 1)
		r.pairs--
	}
	if r.pairs < recall.MaxPairs {
		p.pairs, r.changed = append(p.pairs, pair), true
		r.pairs++
	}
}

// Learned implements [Observer].
func (*Record) Learned(*Peer, bool) {}

// Forgotten implements [Observer].
func (r *Record) Forgotten(p *Peer) {
	r.pairs -= len(p.pairs)
	r.changed = r.changed || len(p.pairs) > 0
}

func (r *Record) due() bool { return r.path != "" && r.changed && !r.saving }

// Pairs returns the neighbours that have this address, or may have an earlier one.
func (r *Resolver) Pairs() (pairs []recall.Pair) {
	for _, p := range r.peers.All() {
		pairs = append(pairs, p.pairs...)
	}
	return r.record.caller.AppendOpen(pairs)
}

// Deadline returns when Tick is next due, or the zero time.
func (r *Resolver) Deadline() time.Time {
	if r.record.due() {
		return timer.Earliest(r.record.caller.Deadline(), r.record.saveAt)
	}
	return r.record.caller.Deadline()
}

// Tick asks for the neighbours of the last run, from when the link first works, and keeps the record.
func (r *Resolver) Tick(now time.Time, linkWorks bool) {
	rec := r.record
	if linkWorks {
		rec.caller.Start(now)
	}
	if loop.Due(rec.caller.Deadline(), now) {
		rec.caller.Tick(now, recallLink{r})
		rec.changed = rec.changed || rec.caller.Deadline().IsZero()
	}
	if !rec.due() || now.Before(rec.saveAt) {
		return
	}
	pairs := r.Pairs()
	rec.changed, rec.saving, rec.saveAt = false, true, now.Add(saveEvery)
	var err error
	r.config.Jobs.Start(func() { err = recall.Save(rec.path, pairs) }, func(time.Time) {
		rec.saving = false
		if err != nil {
			r.config.RecordFailed(err)
		}
	})
}

// recallLink is a resolver as a [recall.Link].
type recallLink struct{ *Resolver }

func (l recallLink) Has(now time.Time, local netip.Addr) bool {
	if l.guests.Has(local) {
		return true
	}
	l.guests.Inquire(now, local)
	return false
}

func (l recallLink) Request(now time.Time, p recall.Pair) {
	l.request(now, l.peers.self, p.Local, p.Remote)
}
