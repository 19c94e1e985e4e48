package worker

import (
	"encoding/binary"
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

// SetTunnels says which packets of UDP tunnels may be written to the TAP without being segmented.
func (t *Team) SetTunnels(to tuntap.Tunnels) { t.orderAll(func(l *Link) { l.host.tunnels = to }) }

// deliverTunnelled takes a tunnel's packet that stands for several. Unless the host's kernel ends that tunnel, it
// is segmented here: a program's socket would get it as it is, even behind a bridge or a router, by way of a veth.
func (l *Link) deliverTunnelled(now time.Time, p *peer, eth packet.Ethernet, a arrival) {
	port := binary.BigEndian.Uint16(a.IP[a.work.OuterTransport-packet.EthernetLen+2:])
	if l.host.tunnels.End(netip.AddrPortFrom(a.Dst(), port)) {
		l.deliverIP(now, p, eth, a)
		return
	}
	scratch, ok := l.account.New(now)
	if !ok {
		l.account.Drops[drop.QueueFull]++
		return
	}
	u, _ := a.Offloaded(packet.GSO(a.work.GSOSize, a.work.InnerNetwork-packet.EthernetLen)) // as ToVirtio has checked
	for n := range u.Segments() {
		l.deliverIP(now, p, eth, arrival{IP: u.Segment(scratch.Body(), n)})
	}
	scratch.Free()
}
