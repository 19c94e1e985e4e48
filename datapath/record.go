package datapath

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/recall"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/internal/timer"
)

const (
	// saveEvery spaces the writes of a record, and a peer has up to pairsPerPeer lines in it.
	saveEvery    = 250 * time.Millisecond
	pairsPerPeer = 256
)

// record keeps an interface's neighbours in [Config].Record, and asks for those of its last run.
type record struct {
	caller recall.Caller
	pairs  int // of all peers

	changed, saving bool
	saveAt          time.Time // not before this
}

// noteResolution takes ARP or NDP that is passing between a station and the peer by unicast.
// Only an answer shows that both ends have the other's address.
func (p *peer) noteResolution(said arp.Message, t packet.EtherType, body []byte, fromPeer bool) {
	i := p.ifc
	if i.config.Record == "" || said.Seeks.IsValid() {
		return
	}
	pair := recall.Pair{Local: said.Claims, Remote: said.Names}
	if t == packet.IPv6 {
		pair.Remote = packet.IP(body).Dst()
	}
	if fromPeer {
		pair.Local, pair.Remote = pair.Remote, pair.Local
	}
	r := &i.record
	r.caller.Resolved(pair)
	if !pair.Valid() || pair.Local == i.agentIP() || slices.Contains(p.pairs, pair) {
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

func (r *record) forget(p *peer) {
	r.pairs -= len(p.pairs)
	r.changed = r.changed || len(p.pairs) > 0
}

func (r *record) deadline() time.Time {
	if r.changed && !r.saving {
		return timer.Earliest(r.caller.Deadline(), r.saveAt)
	}
	return r.caller.Deadline()
}

func (i *Interface) tickRecord(now time.Time) {
	r := &i.record
	if i.link.Up && i.link.Carrier && (i.member == nil || i.member.reason == "") {
		r.caller.Start(now)
	}
	if due(r.caller.Deadline(), now) {
		r.caller.Tick(now, recallLink{i})
		r.changed = r.changed || r.caller.Deadline().IsZero()
	}
	if !r.changed || r.saving || now.Before(r.saveAt) {
		return
	}
	var pairs []recall.Pair
	for _, p := range i.peers.byID {
		if p != nil {
			pairs = append(pairs, p.pairs...)
		}
	}
	pairs = r.caller.AppendOpen(pairs)
	r.changed, r.saving, r.saveAt = false, true, now.Add(saveEvery)
	var err error
	i.port.jobs.start(func() { err = recall.Save(i.config.Record, pairs) }, func() {
		r.saving = false
		if err != nil {
			i.explain("record", "neighbours cannot be recorded, so kernel peers will take half a minute to find a restarted daemon: let it write there: "+err.Error())
		}
	})
}

// recallLink is an interface as a [recall.Link].
type recallLink struct{ *Interface }

func (l recallLink) Has(now time.Time, local netip.Addr) bool {
	if l.guests.find(local).here() {
		return true
	}
	l.inquire(now, local)
	return false
}

func (l recallLink) Request(now time.Time, p recall.Pair) {
	l.request(now, l.address, p.Local, p.Remote)
}
