package conn

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
)

const (
	// A class without a connection gets datagrams, and asks again after minRefusal. That doubles
	// up to maxRefusal while the cause is a shortage, of whose end nobody would tell.
	minRefusal = time.Second
	maxRefusal = 4 * time.Second
	// For a peer that takes no connections, it grows fourfold up to maxProbe. One that comes to take them shows it by its own MADs.
	maxProbe = 5 * time.Minute
)

// fallback is the state of a class that has datagrams in place of a connection. The zero value has not.
type fallback struct {
	datagramOnly bool
	refusals     int
	// ignored says that the peer was there and left a request unanswered, as a kernel does. Until
	// that is known, it may only be paused or cut off, and the host must not hear "too big".
	ignored, unsure bool
	probedAt        time.Time // the first dial, or the last that was declined
}

// refused follows a failure for want of resources, at either end.
func (k *class) refused(now time.Time, why string) {
	k.ignored, k.unsure = false, false
	k.fallBack(now, why, loop.Backoff(k.refusals, minRefusal, maxRefusal))
	k.refusals++
}

// declined follows the sign that the peer takes no connections.
func (k *class) declined(now time.Time, why string, ignored bool) {
	k.ignored, k.unsure, k.probedAt = ignored, false, now
	k.fallBack(now, why, loop.Backoff(2*k.refusals, minRefusal, maxProbe))
	k.refusals++
}

// unanswered follows an in-band request to which nothing came back.
func (k *class) unanswered(now time.Time, why string) {
	p := k.peer
	if p.HeardSince(k.probedAt) {
		k.declined(now, why, true)
		return
	}
	k.unsure = k.refusals == 0
	k.fallBack(now, why, minRefusal)
	p.service.config.Solicit(now, p.Peer)
}

func (k *class) fallBack(now time.Time, why string, wait time.Duration) {
	if !k.datagramOnly {
		k.datagramOnly, k.failures = true, 0
	}
	k.dialAt, k.timeouts = now.Add(wait), 0
	k.failed(now, "no connection, so using datagrams", why)
}

// spokeInBand takes a MAD that only an ipoibd sends, however late it is.
func (s *Service) spokeInBand(now time.Time, known *neigh.Peer) {
	p := s.peers[known]
	if p == nil {
		return
	}
	for _, k := range p.classes {
		if k.ignored || k.unsure {
			k.ignored, k.refusals, k.dialAt = false, 0, now
			p.publish()
		}
	}
}
