package metrics

import (
	"cmp"
	"math"
	"slices"

	"github.com/ipoibd/ipoibd/datapath"
)

const (
	// An interface shows the troubled peers, up to maxTroubled, and then the busiest, up to maxPeers in all.
	maxPeers    = 64
	maxTroubled = 48
	// troubledFor is how long after its last error a peer counts as troubled, in seconds.
	troubledFor = 15 * 60
)

// shown returns the peers that get series of their own. Those that have only been heard
// from come last, so a flood of strangers displaces none that the host talks to.
func shown(all []datapath.PeerStatus) []*datapath.PeerStatus {
	peers := make([]*datapath.PeerStatus, len(all))
	for n := range all {
		peers[n] = &all[n]
	}
	errorAge := func(p *datapath.PeerStatus) float64 {
		if p.LastErrorAgeSeconds == nil || *p.LastErrorAgeSeconds > troubledFor {
			return math.Inf(1)
		}
		return *p.LastErrorAgeSeconds
	}
	slices.SortStableFunc(peers, func(a, b *datapath.PeerStatus) int {
		return cmp.Or(cmp.Compare(errorAge(a), errorAge(b)), cmp.Compare(b.Dropped, a.Dropped))
	})
	troubled := 0
	for troubled < min(len(peers), maxTroubled) && (!math.IsInf(errorAge(peers[troubled]), 1) || peers[troubled].Dropped > 0) {
		troubled++
	}
	slices.SortStableFunc(peers[troubled:], func(a, b *datapath.PeerStatus) int { return cmp.Compare(b.Sent.Bytes, a.Sent.Bytes) })
	return peers[:min(len(peers), maxPeers)]
}

func (m subject) ofPeers(all []datapath.PeerStatus) {
	for _, p := range shown(all) {
		m := m.with("peer", p.GID.Addr().String()).with("mac", p.MAC.String())
		m.put("peer_transmit_bytes_total", float64(p.Sent.Bytes), "Bytes of IP and ARP sent to a peer.")
		m.put("peer_receive_bytes_total", float64(p.Received.Bytes), "Bytes of IP and ARP received from a peer.")
		m.put("peer_drops_total", float64(p.Dropped), "Packets for a peer that found its queue full, or waited in vain.")
		const help = "QPs toward a peer that ran out of retries."
		m.with("reason", "rnr_retry_exceeded").put("peer_qp_failures_total", float64(p.RNRRetryExceeded), help)
		m.with("reason", "retry_exceeded").put("peer_qp_failures_total", float64(p.RetryExceeded), help)
	}
}
