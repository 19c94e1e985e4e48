package soft

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/roce"
	"github.com/ipoibd/ipoibd/internal/underlay"
	"github.com/ipoibd/ipoibd/verbs"
)

// groups is what multicast needs beyond the link's own: the hosts that get
// unicast copies, and a memory of recent datagrams. A host that is listed as a
// peer on an underlay that does carry multicast gets each one both ways.
type groups struct {
	peers  []netip.Addr
	recent [1024]sighting
}

type sighting struct {
	src     netip.Addr
	qpn     verbs.QPN
	psn     verbs.PSN
	unicast bool
	at      time.Time
}

// twinWindow is the longest that the two copies of a datagram are apart.
const twinWindow = time.Second

// isTwin reports whether the same datagram has just come the other way.
func (g *groups) isTwin(s sighting) bool {
	src := s.src.As16()
	slot := &g.recent[(binary.BigEndian.Uint32(src[12:])*0x9e3779b1>>16+uint32(s.qpn)+uint32(s.psn))%uint32(len(g.recent))]
	if slot.src == s.src && slot.qpn == s.qpn && slot.psn == s.psn && slot.unicast != s.unicast && s.at.Sub(slot.at) < twinWindow {
		*slot = sighting{}
		return true
	}
	*slot = s
	return false
}

// receiveMulticast hands a datagram to the QPs of its group. A unicast copy names
// no group, and goes to every attached QP of its partition.
func (d *Device) receiveMulticast(now time.Time, p *underlay.Packet, h *roce.Header, payload []byte) {
	unicast := !p.Dst.IsMulticast()
	if d.groups.isTwin(sighting{p.Src, h.SrcQPN, h.PSN, unicast, now}) {
		return
	}
	attached, admitted := false, false
	for _, q := range d.uds {
		if unicast && len(q.groups) > 0 || slices.Contains(q.groups, p.Dst) {
			attached = true
			if q.admits(h.PKey) {
				admitted = true
				q.deliver(p.Src, h, payload)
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
