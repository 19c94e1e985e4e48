package datapath

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/reentry"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// maxRouteChecks bounds the peers whose routes are looked up in a search for a loop, beside those that are listed.
const maxRouteChecks = 256

func (l *link) newReentry(a Attachment) *reentry.Watch {
	c := reentry.Config{Jobs: l.jobs, Log: l.log, Name: func() string { return l.state.Name }, Hosts: l.underlayHosts}
	if port := l.owner.port.info; a.FindLoop != nil && port.Provider == verbs.Soft {
		c.Find = func(hosts []netip.Addr) tuntap.Loop { return a.FindLoop(port.GID.Addr(), hosts) }
	}
	w := reentry.New(c)
	w.Logged = a.Known.loop
	return w
}

func (l *link) underlayHosts() (hosts []netip.Addr) {
	peers := l.peers.All()
	for _, p := range peers[:min(len(peers), maxRouteChecks)] {
		if p.Resolved() {
			hosts = append(hosts, p.Address.GID.Addr())
		}
	}
	return append(hosts, l.listed...)
}

// loops takes an event that may tell of a loop, and reports whether that is the end of it.
func (l *link) loops(now time.Time, e *worker.Event, packet []byte) bool {
	switch {
	case e.Kind == worker.Looped:
		l.reentry.Looped(now, e.Dst)
		return true
	case l.reentry.Bridged() && (e.Kind == worker.Frame || e.Kind == worker.Resolution):
		l.drops[drop.Loop]++
		return true
	case e.Kind == worker.Frame && e.Header.Dst.IsMulticast() && arp.Describe(e.Header.Type, packet).Seeks.IsValid():
		l.reentry.Suspect(now)
	}
	return false
}
