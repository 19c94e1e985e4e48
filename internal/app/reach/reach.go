// Package reach finds out what crosses the IP network between this host and another's RoCE port.
//
// It works the same with and without a local daemon. It asks from a port of its own, and sees what
// comes to the RoCEv2 port through raw sockets, which take nothing away from that port's owner.
package reach

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/probe"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

const (
	// firstRound outlasts the three seconds after which Linux gives up on ARP.
	firstRound = 4 * time.Second
	// The later rounds take as long together.
	laterRounds = 4 * time.Second
	// An ICMP error ends the first round after this long, in which a daemon that is starting can still answer.
	afterError = time.Second
	// A Linux router charges its "no route" twice to an allowance of one ICMP error a second. So once
	// that is used up, it says nothing until it has been left alone for this long.
	routerRest = 2100 * time.Millisecond
	// maxPKeys keeps a round within a responder's allowance.
	maxPKeys = 16
)

// Config says which path to test.
type Config struct {
	From underlay.Endpoint
	To   netip.Addr
	// Aliases are the other host's addresses of the other family, if they are known.
	Aliases []netip.Addr
	// PKeys are this host's. The first that the other host shares is tested.
	PKeys []verbs.PKey
	// Card says that hardware takes what comes to the RoCEv2 port.
	Card bool
}

// Result is what came of one question, which was repeated until it was answered.
type Result struct {
	Answered bool
	// Filtered says that an answer came in from the wire, and did not get through this host's IP stack.
	Filtered bool
	// Refusal is why this host would not send the question, the last time.
	Refusal error
	Source  netip.Addr
	RTT     time.Duration
	Answer  probe.Answer
}

// Path is all that was seen. What follows from an answer is zero without that answer.
type Path struct {
	Route Route
	// Deaf is why nothing that comes to the RoCEv2 port could be seen, nor a ping be sent.
	Deaf error
	Ping Result

	// Probe is the question in the partition PKey.
	PKey  verbs.PKey
	Probe Result
	// Back is answered to the RoCEv2 port, Multicast is asked through the group, and MulticastBack is answered through it.
	Back, Multicast, MulticastBack Result
	Group                          netip.Addr

	// Without an answer to Probe there may be an ICMP error, or an answer from a connection manager
	// in the partition CMKey, or a daemon on an address of the other family.
	Error     *ICMPError
	CM        Result
	CMKey     verbs.PKey
	Elsewhere netip.Addr

	// Carried is the largest path MTU, up to Tried, whose packets came back. TooBig is what a router said of a larger.
	Tried, Carried verbs.MTU
	TooBig         *ICMPError
}

// Survey tests a path, in the calling thread's network namespace, in under nine seconds.
func Survey(ctx context.Context, c Config) (Path, error) {
	a, err := newAsker(c.From, c.To, c.Card)
	if err != nil {
		return Path{}, err
	}
	defer a.close()
	c.PKeys = c.PKeys[:min(len(c.PKeys), maxPKeys)]
	s := survey{Config: c, asker: a, path: Path{Deaf: a.deaf}}
	s.greet(ctx)
	s.path.Route = FindRoute(c.From, c.To)
	switch p := &s.path; {
	case Admits(p.Probe.Answer, p.PKey) && p.Probe.Answer.Seen.Addr() == c.From.Addr:
		s.explore(ctx)
	case !p.Probe.Answered:
		s.search(ctx)
	}
	s.path.Error, s.path.TooBig = a.rejection, a.tooBig
	return s.path, context.Cause(ctx)
}

// Admits reports whether an answer is from an engine that takes the asker's packets in a partition.
func Admits(a probe.Answer, key verbs.PKey) bool { return slices.ContainsFunc(a.PKeys, key.Admits) }

type survey struct {
	Config
	asker *asker
	path  Path
}

// greet asks in each partition, and picks the one that has got furthest.
func (s *survey) greet(ctx context.Context) {
	results := make([]Result, len(s.PKeys))
	var probes []*trial
	for i, key := range s.PKeys {
		probes = append(probes, s.asker.probe(&results[i], s.To, probe.Question{PKey: key}))
	}
	began := time.Now()
	s.asker.round(ctx, firstRound, slices.Concat(probes, s.asker.ping(&s.path.Ping, 0)), func() bool {
		hopeless := s.asker.rejection != nil || results[0].Refusal != nil
		return allAnswered(probes) || hopeless && time.Since(began) > afterError
	})
	progress := func(i int) int {
		r := results[i]
		return slices.Index([]bool{Admits(r.Answer, s.PKeys[i]), r.Answered && !r.Answer.Refused, r.Answered, true}, true)
	}
	best := 0
	for i := range results {
		if progress(i) < progress(best) {
			best = i
		}
	}
	s.path.PKey, s.path.Probe = s.PKeys[best], results[best]
}

// explore tries all the ways and sizes that a link uses.
func (s *survey) explore(ctx context.Context) {
	a, p := s.asker, &s.path
	p.Group = arp.UnderlayGroup(p.PKey, verbs.GIDFromAddr(s.From.Addr)).Addr()
	trials := []*trial{a.probe(&p.Multicast, p.Group, probe.Question{PKey: p.PKey, Target: p.Probe.Answer.Self})}
	if a.deaf == nil {
		p.MulticastBack.Refusal = a.join(p.Group)
		trials = append(trials, a.probe(&p.Back, s.To, probe.Question{PKey: p.PKey, Way: probe.ToRoCEPort}))
		if p.MulticastBack.Refusal == nil {
			trials = append(trials, a.probe(&p.MulticastBack, s.To, probe.Question{PKey: p.PKey, Way: probe.ToGroup}))
		}
	}
	s.measure(ctx, laterRounds, min(soft.PathMTU(s.From.MTU), p.Probe.Answer.MTU), trials, func(r *Result, size int) []*trial {
		return []*trial{a.probe(r, s.To, probe.Question{PKey: p.PKey, Size: size, Padded: true})}
	})
}

// measure runs a round of trials with one more for each path MTU.
func (s *survey) measure(ctx context.Context, limit time.Duration, largest verbs.MTU, trials []*trial, sized func(*Result, int) []*trial) {
	var results [verbs.MTU4096 + 1]Result
	for mtu := verbs.MTU256; mtu <= largest; mtu++ {
		trials = append(trials, sized(&results[mtu], mtu.Bytes())...)
	}
	s.asker.round(ctx, limit, trials, func() bool { return allAnswered(trials) })
	s.path.Tried = largest
	for mtu, r := range results {
		if r.Answered {
			s.path.Carried = verbs.MTU(mtu)
		}
	}
}

// search looks for a host that knows no probes, and then for a daemon on another address.
func (s *survey) search(ctx context.Context) {
	p := &s.path
	if s.asker.deaf == nil && s.unexplained() {
		s.askCM(ctx)
	}
	switch {
	case p.CM.Answered && p.Ping.Answered:
		s.measure(ctx, laterRounds/2, soft.PathMTU(s.From.MTU), nil, s.asker.ping)
	case !p.CM.Answered:
		rested := time.After(routerRest)
		p.Elsewhere = s.askOtherFamily(ctx)
		if !p.Elsewhere.IsValid() && !p.Ping.Answered && s.unexplained() {
			s.askRouters(ctx, rested)
		}
	}
}

// unexplained reports whether nothing has shown yet where the questions or their answers end.
func (s *survey) unexplained() bool {
	p := &s.path
	return s.asker.rejection == nil && p.Probe.Refusal == nil && !p.Probe.Filtered && !p.CM.Filtered && !p.Route.NoNeighbor
}

// askRouters sends one more question, for the ICMP error that it may draw.
func (s *survey) askRouters(ctx context.Context, rested <-chan time.Time) {
	select {
	case <-ctx.Done():
	case <-rested:
	}
	last := s.asker.probe(new(Result), s.To, probe.Question{PKey: s.path.PKey})
	s.asker.round(ctx, 2*repeatEvery, []*trial{last}, func() bool { return s.asker.rejection != nil })
}

// askCM tries the default partition too, since an answer there shows that the path is open.
func (s *survey) askCM(ctx context.Context) {
	keys := s.PKeys
	if !slices.Contains(keys, verbs.DefaultPKey) {
		keys = append(slices.Clone(keys), verbs.DefaultPKey)
	}
	results := make([]Result, len(keys))
	var trials []*trial
	for i, key := range keys {
		trials = append(trials, s.asker.disconnect(&results[i], key))
	}
	s.asker.round(ctx, laterRounds/2, trials, func() bool { return results[0].Answered })
	at := slices.IndexFunc(results, func(r Result) bool { return r.Answered })
	if at < 0 {
		at = max(slices.IndexFunc(results, func(r Result) bool { return r.Filtered }), 0)
	}
	s.path.CM, s.path.CMKey = results[at], keys[at]
	if at < len(s.PKeys) {
		s.path.PKey = keys[at]
	}
}

// askOtherFamily returns the address of a daemon that has one of the aliases, or the other host's MAC.
func (s *survey) askOtherFamily(ctx context.Context) netip.Addr {
	from, ok := otherFamily(s.From)
	if !ok {
		return netip.Addr{}
	}
	a, err := newAsker(from, netip.Addr{}, true)
	if err != nil {
		return netip.Addr{}
	}
	defer a.close()
	var found Result
	var trials []*trial
	for _, alias := range s.Aliases[:min(len(s.Aliases), maxPKeys)] {
		trials = append(trials, a.probe(&found, alias, probe.Question{PKey: s.path.PKey}))
	}
	if mac := macOf(s.From.Index, s.To); mac != nil {
		group := arp.UnderlayGroup(s.path.PKey, verbs.GIDFromAddr(from.Addr)).Addr()
		anyone := a.probe(&found, group, probe.Question{PKey: s.path.PKey})
		anyone.accepts = func(source netip.Addr) bool { return slices.Equal(macOf(from.Index, source), mac) }
		trials = append(trials, anyone)
	}
	a.round(ctx, laterRounds/2, trials, func() bool { return allAnswered(trials) })
	return found.Source
}

// ErrCard is the Deaf of a path from a card.
var ErrCard = errors.New("the card takes what comes to UDP port 4791")
