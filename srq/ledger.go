package srq

import (
	"sync/atomic"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/internal/base/timer"
)

const (
	// maxFlows bounds the ledger, all its parts together. When it is full a closed flow makes room, else
	// the one that has been idle longest, else the new flow is refused.
	maxFlows = 1 << 17
	// From minFlows on it is also full when the heap is.
	minFlows = 1024
	// maxTentative bounds the flows that no peer has answered; the oldest makes
	// room. Together they add at most tentativeSlots to the target.
	maxTentative   = 8192
	tentativeSlots = 256
	// synMemory is how many of the peers' SYNs are remembered, for their MSS.
	synMemory = 1024
)

// lifetime is how long a flow stays in a stage without a packet. An active flow
// then turns idle, and the others are forgotten. A census renews an idle flow.
var lifetime = [stages]time.Duration{
	tentative: 5 * time.Second,
	active:    5 * time.Second,
	idle:      15 * time.Minute,
	closed:    5 * time.Second,
}

// flowList holds the flows of one stage in the order in which they expire.
type flowList struct {
	oldest, newest *flow
	len            int
	total          share
}

func (l *flowList) push(f *flow) {
	f.older, f.newer = l.newest, nil
	if l.newest != nil {
		l.newest.newer = f
	} else {
		l.oldest = f
	}
	l.newest = f
	l.len++
	l.total.add(f.share, 1)
}

func (l *flowList) remove(f *flow) {
	if f.older != nil {
		f.older.newer = f.newer
	} else {
		l.oldest = f.newer
	}
	if f.newer != nil {
		f.newer.older = f.older
	} else {
		l.newest = f.older
	}
	l.len--
	l.total.add(f.share, -1)
}

// ledger keeps the open window of each TCP flow, and their sum. Only the host's
// segments and the census make entries.
type ledger struct {
	flows   map[flowKey]*flow
	all     *atomic.Int64  // counts the flows of every part
	peers   map[Peer]*flow // the first of each peer's flows
	lists   [stages]flowList
	most    int    // the most entries that flows has held
	refused uint64 // flows left out or pushed out for want of room
	budget  *budget.Budget

	// windowed has the peers whose windows call for buffers. If it is nil, those of all do.
	windowed map[Peer]struct{}

	unscaled bool   // a flow of unknown scale has appeared since a census was asked for
	census   uint32 // counts the censuses applied

	syns [synMemory]struct {
		key flowKey
		mss uint16
	}
}

func newLedger(all *atomic.Int64, credits bool) *ledger {
	l := &ledger{all: all, flows: map[flowKey]*flow{}, peers: map[Peer]*flow{}}
	if credits {
		l.windowed = map[Peer]struct{}{}
	}
	return l
}

func (l *ledger) countsAny() bool { return l.windowed == nil || len(l.windowed) > 0 }

func (l *ledger) counts(peer Peer) bool {
	_, listed := l.windowed[peer]
	return listed || l.windowed == nil
}

func (l *ledger) setWindowed(peer Peer, windowed bool) {
	if l.windowed == nil || l.counts(peer) == windowed {
		return
	}
	l.windowed[peer] = struct{}{}
	if !windowed {
		delete(l.windowed, peer)
	}
	for f := l.peers[peer]; f != nil; f = f.nextPeer {
		f.credited = !windowed
		l.recount(f, f.shareAt(f.stage))
	}
}

// reserve takes room for a flow that is about to be added, if there is any.
func (l *ledger) reserve() bool {
	if all := l.all.Add(1); all > maxFlows || all > minFlows && l.budget.HeapFull() {
		l.all.Add(-1)
		return false
	}
	return true
}

// slots returns how many buffers the flows call for.
func (l *ledger) slots() int64 {
	return l.lists[active].total.slots + l.lists[idle].total.slots + min(l.lists[tentative].total.slots, tentativeSlots)
}

func (l *ledger) total() share {
	var sum share
	for i := range l.lists {
		sum.add(l.lists[i].total, 1)
	}
	return sum
}

// open returns how many flows have not closed.
func (l *ledger) open() int { return len(l.flows) - l.lists[closed].len }

// sent takes in a segment from the host, and returns its flow if it has one.
// Given an allowance, it clamps the segment's window to that.
func (l *ledger) sent(now time.Time, peer Peer, s *segment, b *allowance) *flow {
	key := flowKey{local: s.src, remote: s.dst}
	f := l.flows[key]
	advanced := f == nil || s.ack != f.acked
	switch {
	case s.has(flagRST):
		if f == nil {
			return nil
		}
		f.reset = true
	case s.has(flagSYN):
		var owed seq
		if f != nil {
			if f.una == s.seq+1 && f.stage != closed {
				owed = f.promised - f.acked
			}
			l.remove(f) // the port is in use again, or the SYN is repeated
		}
		if f = l.admit(key, peer, f); f == nil {
			return nil
		}
		f.connection = opened(s)
		f.promised = s.ack + owed
		if syn := &l.syns[key.synIndex()]; s.has(flagACK) && syn.key == key {
			f.mss = min(f.mss, syn.mss)
		}
	case !s.has(flagACK), f == nil && s.has(flagFIN):
		return nil
	case f == nil:
		if f = l.admit(key, peer, nil); f == nil {
			return nil
		}
		f.scale, l.unscaled = noScale, true
		f.startAt(s.ack)
		f.hostSent(s)
	default:
		l.unscaled = l.unscaled || f.synSent
		f.hostSent(s)
	}
	if b != nil && !s.has(flagRST) {
		l.clamp(f, s, *b, advanced)
	} else if b == nil {
		f.clamped, f.promised = false, f.edge // for when memory runs short
	}
	if f.peer != peer {
		l.leavePeer(f)
		l.joinPeer(f, peer)
	}
	f.heard = now
	l.move(now, f, f.stageNow())
	return f
}

// received takes in a segment from a peer, and reports whether the target had
// provided for it, as an ACK or as a large segment within a window.
func (l *ledger) received(now time.Time, peer Peer, s *segment) bool {
	key := flowKey{local: s.dst, remote: s.src}
	if s.flags&(flagSYN|flagACK|flagRST) == flagSYN {
		syn := &l.syns[key.synIndex()]
		syn.key, syn.mss = key, s.mss
		return false
	}
	f := l.flows[key]
	if f == nil || !f.peerSent(s) {
		return false
	}
	if f.peer == UnknownPeer {
		l.leavePeer(f)
		l.joinPeer(f, peer)
	}
	f.heard = now
	l.move(now, f, f.stageNow())
	return f.scale != noScale && !s.partial && (s.length == 0 || s.length >= int(f.mss/2))
}

// synIndex spreads connections over the remembered SYNs. A collision costs only
// the peer's MSS, which a census makes good.
func (k *flowKey) synIndex() uint32 {
	host := uint32(k.remote.addr[14])<<8 | uint32(k.remote.addr[15])
	return (uint32(k.remote.port) + 31*uint32(k.local.port) + 521*host) % synMemory
}

// admit makes room for a tentative flow and adds it, or returns nil. It uses the
// memory of spare or of a flow that it pushes out, so that a flood allocates nothing.
func (l *ledger) admit(key flowKey, peer Peer, spare *flow) *flow {
	var victim *flow
	switch {
	case l.lists[tentative].len >= maxTentative:
		victim = l.lists[tentative].oldest
		l.refused++
	case l.reserve():
	case l.lists[closed].len > 0:
		victim = l.lists[closed].oldest
	default:
		l.refused++
		if victim = l.lists[idle].oldest; victim == nil {
			return nil
		}
	}
	if victim != nil {
		l.unlink(victim)
		spare = victim
	}
	if spare == nil {
		spare = new(flow)
	}
	l.add(spare, key, peer)
	return spare
}

// add enters f as a blank flow, which the caller fills in and then moves.
func (l *ledger) add(f *flow, key flowKey, peer Peer) {
	*f = flow{key: key}
	l.flows[key] = f
	l.most = max(l.most, len(l.flows))
	l.lists[tentative].push(f)
	l.joinPeer(f, peer)
}

// move puts f at the back of a stage's list, with its share brought up to date.
func (l *ledger) move(now time.Time, f *flow, to stage) {
	l.lists[f.stage].remove(f)
	f.stage, f.since, f.share = to, now, f.shareAt(to)
	l.lists[to].push(f)
}

// recount changes what f adds to the totals. That is no activity, so it keeps its place.
func (l *ledger) recount(f *flow, s share) {
	total := &l.lists[f.stage].total
	total.add(f.share, -1)
	total.add(s, 1)
	f.share = s
}

func (l *ledger) remove(f *flow) {
	l.unlink(f)
	l.all.Add(-1)
}

// unlink takes f out, and keeps its room for another.
func (l *ledger) unlink(f *flow) {
	l.lists[f.stage].remove(f)
	l.leavePeer(f)
	delete(l.flows, f.key)
}

func (l *ledger) joinPeer(f *flow, peer Peer) {
	f.peer, f.prevPeer, f.nextPeer = peer, nil, l.peers[peer]
	f.credited = !l.counts(peer)
	if f.nextPeer != nil {
		f.nextPeer.prevPeer = f
	}
	l.peers[peer] = f
}

func (l *ledger) leavePeer(f *flow) {
	if f.nextPeer != nil {
		f.nextPeer.prevPeer = f.prevPeer
	}
	switch {
	case f.prevPeer != nil:
		f.prevPeer.nextPeer = f.nextPeer
	case f.nextPeer != nil:
		l.peers[f.peer] = f.nextPeer
	default:
		delete(l.peers, f.peer)
	}
}

func (l *ledger) forgetPeer(peer Peer) {
	for f := l.peers[peer]; f != nil; f = f.nextPeer {
		l.remove(f)
	}
}

func (l *ledger) deadline() time.Time {
	var at time.Time
	for st := range stages {
		if f := l.lists[st].oldest; f != nil {
			at = timer.Earliest(at, f.since.Add(lifetime[st]))
		}
	}
	return at
}

func (l *ledger) expire(now time.Time) {
	for st := range stages {
		list := &l.lists[st]
		for list.oldest != nil && now.Sub(list.oldest.since) >= lifetime[st] {
			if st == active {
				l.move(now, list.oldest, idle)
			} else {
				l.remove(list.oldest)
			}
		}
	}
	// A Go map keeps the memory of its largest size.
	if l.most > 1024 && len(l.flows) < l.most/16 {
		flows := make(map[flowKey]*flow, len(l.flows))
		for key, f := range l.flows {
			flows[key] = f
		}
		l.flows, l.most = flows, len(flows)
	}
}
