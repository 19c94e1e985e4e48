package worker

import (
	"cmp"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

// probeWait is how long datagrams wait to learn that their path carries them whole.
const probeWait = 20 * time.Millisecond

// dependsOnPath reports whether m is more than the narrowest path carries. ARP and NDP are of no use in fragments (RFC 6980).
func (l *Link) dependsOnPath(m *tx.Message) bool {
	return l.settings.BaseMTU != 0 && !m.Control && tx.HeaderLen+m.Largest() > verbs.MTU256.Bytes()
}

// noteLarge has the control loop probe the way to a peer or a group, if that is due.
func (l *Link) noteLarge(now time.Time, s *sample, dst packet.MAC) {
	if s.due(now, SampleEvery) {
		l.report(Event{Kind: Large, Header: toPeer(dst)}, nil)
	}
}

// pathMTU returns the largest IP packet that a datagram is sure to bring to the peer, and the largest that one probably would.
func (p *peer) pathMTU(now time.Time) (sure, likely int) {
	s := &p.link.settings
	likely = s.DatagramMTU
	if p.PathMTU != 0 {
		likely = min(likely, p.PathMTU.Bytes()-tx.HeaderLen)
	}
	if now.Before(p.PathMTUUntil) {
		return likely, likely
	}
	return min(likely, cmp.Or(s.BaseMTU, likely)), likely
}

// awaitsProbe reports whether m, which no connection takes, waits for a probe: the path's
// first, or one that may spare it being split. A peer that does not reply costs one such wait.
func (q *sendQueue) awaitsProbe(now time.Time, m *tx.Message) bool {
	p := q.peer
	sure, likely := p.pathMTU(now)
	if !p.link.dependsOnPath(m) || p.PathMTU != 0 && min(m.Largest(), likely) <= sure || !q.mustSegment(now, m) {
		return false
	}
	if p.probeDue.IsZero() {
		p.probeDue = now.Add(probeWait)
		p.link.noteLarge(now, &p.large, p.MAC)
	}
	return now.Before(p.probeDue)
}
