package soft

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/duplicate"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// groups is what multicast needs beyond the link's own: the hosts that get
// unicast copies, and a memory of recent datagrams.
type groups struct {
	peers  []netip.Addr
	recent duplicate.Filter
}

// receiveMulticast hands a datagram to the QPs of its group. A unicast copy names
// no group, and goes to every attached QP of its partition.
func (d *Device) receiveMulticast(now time.Time, p *underlay.Packet, h *roce.Header, payload []byte) {
	unicast := !p.Dst.IsMulticast()
	if d.groups.recent.Repeats(now, verbs.Source{GID: verbs.GIDFromAddr(p.Src), QPN: h.SrcQPN}, payload, unicast) {
		return
	}
	attached, admitted := false, false
	for _, q := range d.uds {
		if unicast && len(q.groups) > 0 || slices.Contains(q.groups, p.Dst) {
			attached = true
			if q.admits(h.PKey) {
				admitted = true
				q.deliver(p, h, payload)
			}
		}
	}
	if !attached {
		d.drops[drop.UnknownQP]++
	} else if !admitted && p.Src != d.link.self { // a limited member does not admit its own
		d.drops[drop.BadPKey]++
	}
}

func (d *Device) joined(group netip.Addr) bool {
	return slices.ContainsFunc(d.uds, func(q *ud) bool { return slices.Contains(q.groups, group) })
}

func (q *ud) Attach(gid verbs.GID, _ verbs.LID) error {
	group := gid.Addr()
	if !q.device.joined(group) {
		if err := q.device.link.Join(group); err != nil {
			return err
		}
	}
	if !slices.Contains(q.groups, group) {
		q.groups = append(q.groups, group)
	}
	return nil
}

func (q *ud) Detach(gid verbs.GID, _ verbs.LID) error {
	group := gid.Addr()
	i := slices.Index(q.groups, group)
	if i < 0 {
		return fmt.Errorf("QP %v is not attached to %v", q.qpn, gid)
	}
	q.groups = slices.Delete(q.groups, i, i+1)
	if !q.device.joined(group) {
		q.device.link.Leave(group)
	}
	return nil
}
