package tx

import (
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

// Virtio returns how a TAP is told of the work that is left on u.
func Virtio(u *packet.Offloaded) tuntap.Virtio {
	inFrame := func(offset int) uint16 { return uint16(packet.EthernetLen + offset) }
	v := tuntap.Virtio{
		Flags: unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, HeaderLen: inFrame(u.Data),
		ChecksumStart: inFrame(u.Header), ChecksumOffset: uint16(u.ChecksumAt()),
	}
	if u.Kinds == packet.OffloadTCP && u.Offload == packet.ChecksumPartial {
		return v
	}
	v.GSOSize = u.Offload.Size()
	switch {
	case u.Kinds.Has(packet.OffloadUDP):
		v.GSOType = unix.VIRTIO_NET_HDR_GSO_UDP_L4
	case u.Carried().Is4():
		v.GSOType = unix.VIRTIO_NET_HDR_GSO_TCPV4
	default:
		v.GSOType = unix.VIRTIO_NET_HDR_GSO_TCPV6
	}
	if u.ReducesWindow() {
		v.GSOType |= unix.VIRTIO_NET_HDR_GSO_ECN
	}
	if u.Tunnel == 0 {
		return v
	}
	v.OuterTransport, v.InnerNetwork = inFrame(u.Tunnel), inFrame(int(u.Offload.Inner()))
	if u.Is4() {
		v.GSOType |= tuntap.GSOTunnelIPv4
	} else {
		v.GSOType |= tuntap.GSOTunnelIPv6
	}
	if u.TunnelChecksum() {
		v.Flags |= tuntap.FlagTunnelChecksum
	}
	return v
}

// offloadedBy returns a frame's packet with the work that v describes, if the packet bears v out.
func offloadedBy(v *tuntap.Virtio, t packet.EtherType, body []byte) (u packet.Offloaded, ok bool) {
	ip, err := packet.ParseIP(t, body)
	if err != nil {
		return u, false
	}
	work, tunnel := packet.ChecksumPartial, 0
	switch {
	case v.GSOType&(tuntap.GSOTunnelIPv4|tuntap.GSOTunnelIPv6) != 0:
		work, tunnel = packet.GSO(v.GSOSize, v.InnerNetwork-packet.EthernetLen), int(v.OuterTransport)-packet.EthernetLen
	case v.GSOType != unix.VIRTIO_NET_HDR_GSO_NONE:
		work = packet.GSO(v.GSOSize, 0)
	}
	u, ok = ip.Offloaded(work)
	return u, ok && u.Header == int(v.ChecksumStart)-packet.EthernetLen && u.ChecksumAt() == int(v.ChecksumOffset) &&
		u.Tunnel == tunnel && u.TunnelChecksum() == (v.Flags&tuntap.FlagTunnelChecksum != 0)
}
