package soft

import (
	"iter"
	"net/netip"
	"slices"

	"github.com/ipoibd/ipoibd/internal/wire/probe"
	"github.com/ipoibd/ipoibd/verbs"
)

// responder returns what answers `ipoibd doctor --peer` for the device.
func (d *Device) responder() *probe.Responder {
	return probe.NewResponder(d.link.self, d.port.MTU, d.partitions)
}

// partitions yields those whose gates say who gets in.
func (d *Device) partitions(host netip.Addr) iter.Seq[probe.Partition] {
	return func(yield func(probe.Partition) bool) {
		for _, q := range d.uds {
			if q.gate == nil || q.config.PKey == 0 {
				continue
			}
			p := probe.Partition{PKey: q.config.PKey, Class: q.class, Admits: q.gate.Admits(verbs.GIDFromAddr(host))}
			p.Lists = p.Admits && slices.Contains(q.peers, host)
			if len(q.groups) > 0 {
				p.Group = q.groups[0]
			}
			if !yield(p) {
				return
			}
		}
	}
}
