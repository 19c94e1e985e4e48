package probe

import (
	"iter"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// Answers a second, and at once. Refusals have an allowance of their own, so that strangers cannot use up the other.
const (
	answerRate  = 100
	refusalRate = 20
)

// firstUserPort keeps a forged question from aiming an answer at a host's services.
const firstUserPort = 1024

// Partition is one of an engine's, as it bears on one host.
type Partition struct {
	PKey  verbs.PKey
	Group netip.Addr
	Class roce.Class
	// Admits says that the host is let in, and Lists that it gets unicast copies of multicast.
	Admits, Lists bool
}

// Responder answers for one engine. It remembers nothing of a question but that it has used up an answer.
type Responder struct {
	self              netip.Addr
	mtu               verbs.MTU
	partitions        func(host netip.Addr) iter.Seq[Partition]
	answers, refusals *rate.Limiter
}

// NewResponder returns the responder of the engine at an address.
func NewResponder(self netip.Addr, mtu verbs.MTU, partitions func(host netip.Addr) iter.Seq[Partition]) *Responder {
	return &Responder{self, mtu, partitions, rate.NewLimiter(answerRate, answerRate), rate.NewLimiter(refusalRate, refusalRate)}
}

// Arrival is a packet for which [Is] holds.
type Arrival struct {
	From   netip.AddrPort
	Dst    netip.Addr
	Packet []byte
	Intact bool // its ICRC is right
}

// Reply is an answer that is ready to be sent. It is never larger than its question.
type Reply struct {
	To      netip.AddrPort
	Way     Way
	Class   roce.Class // of the partition that was asked for
	pkey    verbs.PKey
	payload []byte
}

// Packet returns the reply as a UDP payload.
func (r *Reply) Packet(from netip.AddrPort) []byte { return seal(from, r.To, r.pkey, r.payload) }

// Respond returns the reply to a probe, or nil. Unless it is also done with the packet, the engine
// is to count that as it would any datagram from the same host for a QP that does not exist.
func (r *Responder) Respond(now time.Time, in Arrival) (_ *Reply, done bool) {
	q, err := ParseQuestion(in.Packet)
	if err != nil {
		_, err = ParseAnswer(in.Packet) // it is for a doctor, who reads it beside the engine
		return nil, err == nil
	}
	if in.Dst.IsMulticast() && q.Target.IsValid() && q.Target != r.self {
		return nil, true
	}
	if in.From.Port() < firstUserPort {
		return nil, false
	}
	a, group, class := r.judge(q, in)
	reply := Reply{To: in.From, Way: q.Way, Class: class, pkey: q.PKey}
	allowance, size := r.answers, MinSize
	switch {
	case a.Refused && (in.Dst.IsMulticast() || q.Way != ToSourcePort), q.Way == ToGroup && !group.IsValid():
		return nil, false
	case a.Refused:
		allowance = r.refusals
	case q.Way == ToRoCEPort:
		reply.To = netip.AddrPortFrom(in.From.Addr(), roce.UDPPort)
	case q.Way == ToGroup:
		reply.To = netip.AddrPortFrom(group, roce.UDPPort)
	case q.Padded:
		size = q.Size
	}
	allowed := allowance.AllowN(now, 1)
	if !allowed {
		return nil, false
	}
	reply.payload = a.payload(size)
	return &reply, !a.Refused
}

// judge returns the answer, the group of the question's partition if the asker may send to that, and its class.
func (r *Responder) judge(q Question, in Arrival) (a Answer, group netip.Addr, class roce.Class) {
	a = Answer{Token: q.Token, Seen: in.From, Self: r.self, Intact: in.Intact, MTU: r.mtu}
	for p := range r.partitions(in.From.Addr()) {
		switch asked := p.PKey.Full() == q.PKey.Full(); {
		case asked && !p.Admits:
			a.Refused, class = true, p.Class
		case asked:
			a.PKeys, a.Listed, class = slices.Insert(a.PKeys, 0, p.PKey), p.Lists, p.Class
			if p.PKey.Admits(q.PKey) {
				group = p.Group
			}
		case p.Admits && len(a.PKeys) < MaxPKeys:
			a.PKeys = append(a.PKeys, p.PKey)
		}
	}
	a.Refused = a.Refused || len(a.PKeys) == 0
	return a, group, class
}
