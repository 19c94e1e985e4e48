package worker

import (
	"encoding/binary"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/internal/wire/relay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// looped reports whether a packet from the TAP is one of those that carry the link: the port's own, or
// multicast of another host's engine that a bridge has flooded. To send it would make more of its kind.
func (l *Link) looped(now time.Time, h *tuntap.Header, ip packet.IP) bool {
	if l.admits == nil || ip.Protocol() != packet.UDP {
		return false
	}
	t, ok := ip.Transport()
	if !ok || len(ip) < t.Offset+4 {
		return false
	}
	if port := binary.BigEndian.Uint16(ip[t.Offset+2:]); port != roce.UDPPort && port != relay.CardPort {
		return false
	}
	src := verbs.GIDFromAddr(ip.Src())
	if src != l.worker.port.GID && (!h.Dst.IsMulticast() || h.Src == l.settings.MAC || !l.admits(src)) {
		return false
	}
	if l.loops.due(now, SampleEvery) {
		l.report(Event{Kind: Looped, Dst: ip.Dst()}, nil)
	}
	return true
}
