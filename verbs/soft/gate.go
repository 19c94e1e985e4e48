package soft

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

var _ verbs.GatedUD = (*ud)(nil)

func (q *ud) SetGate(g verbs.Gate) { q.gate = g }

func (q *ud) SetQoS(qos verbs.QoS) { q.class = roce.ClassOf(qos.Apply(verbs.Path{})) }

func (q *ud) SetPeers(peers []verbs.GID) {
	q.peers = nil
	for _, gid := range peers {
		q.peers = append(q.peers, gid.Addr())
	}
}

// refuses reports whether a packet's sender is refused, and tells the gate if so.
// That is the gate of the packet's partition. In a partition that has none, a
// sender is refused if every other gate refuses it.
func (d *Device) refuses(now time.Time, src netip.Addr, key verbs.PKey) bool {
	from, known := verbs.GIDFromAddr(src), false
	var refuser verbs.Gate
	for _, q := range d.uds {
		if q.gate != nil && q.config.PKey.Full() == key.Full() {
			refuser, known = q.gate, q.gate.Admits(from)
			break
		}
	}
	if refuser == nil {
		for _, q := range d.uds {
			if q.gate != nil {
				refuser, known = q.gate, known || q.gate.Admits(from)
			}
		}
	}
	if refuser == nil || known {
		return false
	}
	refuser.Refused(now, from)
	return true
}
