package datapath

import (
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/verbs"
)

// A peer is familiar once the host has sent it an IP packet, or it has completed a
// connection. No flood of requests or of ARP takes a familiar peer's place.

const (
	// On Ethernet, a packet for an address where nobody is waits 3 s for the kernel's ARP
	// and holds part of the socket's memory, which all peers share. So strangers get
	// a burst of strangerBurst answers, and then one every strangerEvery.
	strangerBurst = 4096
	strangerEvery = time.Millisecond
	// A stranger that turns familiar gives back what it can have taken, so many real peers can come at once.
	strangerRefund = 2
	// ARP and NDP cost far more to pass to the host than to drop, and existing peers would wait behind
	// a flood of them until their connections timed out. So strangers are heard at this rate.
	questionBurst = maxPeers
	questionEvery = 250 * time.Microsecond
	// spareFor is how long an idle familiar peer keeps its place in a full table.
	spareFor = time.Minute
)

// strangers is a port's means to tell them from familiar peers, and to limit what they cost.
type strangers struct {
	familiar map[verbs.GID]int // how many peers of each port are

	answers, questions allowance
}

// allowance is a token bucket.
type allowance struct {
	paidAt time.Time // when the whole burst is to be had again
}

func (a *allowance) take(now time.Time, burst int, every time.Duration) bool {
	owed := max(a.paidAt.Sub(now), 0)
	if owed >= time.Duration(burst)*every {
		return false
	}
	a.paidAt = now.Add(owed + every)
	return true
}

func (s *strangers) knows(gid verbs.GID) bool { return s.familiar[gid] > 0 }

// mayAnswer reports whether a MAD, ARP or NDP may be sent to a port now.
func (p *Port) mayAnswer(now time.Time, to verbs.GID) bool {
	s := &p.strangers
	return p.info.LinkLayer != verbs.Ethernet || s.knows(to) || s.answers.take(now, strangerBurst, strangerEvery)
}

// mayHear reports whether ARP or NDP is to be looked at now. Its peer may be nil.
// A reply by unicast always is, since the host has probably asked for it.
func (s *strangers) mayHear(now time.Time, p *peer, from *verbs.Source, said arp.Message) bool {
	return p != nil && p.familiar || s.knows(from.GID) || !from.Multicast && !said.Seeks.IsValid() ||
		s.questions.take(now, questionBurst, questionEvery)
}

func (p *peer) befriend() {
	if s := &p.ifc.port.strangers; !p.familiar && p.resolved() {
		p.familiar, s.answers.paidAt = true, s.answers.paidAt.Add(-strangerRefund*strangerEvery)
		s.familiar[p.address.GID]++
	}
}

func (p *peer) estrange() {
	if s, gid := &p.ifc.port.strangers, p.address.GID; p.familiar {
		if s.familiar[gid]--; s.familiar[gid] == 0 {
			delete(s.familiar, gid)
		}
	}
}

// expendable reports whether the peer may make room for another.
func (p *peer) expendable(now time.Time) bool {
	return p.idle() && (!p.familiar || now.Sub(p.usedAt) >= spareFor)
}
