package datapath

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/dhcp4"
	"github.com/ipoibd/ipoibd/internal/packet"
)

// dhcp is an interface's state for DHCP.
type dhcp = dhcp4.Translator

// dhcpToFabric gives the IP packet in buf[:n] its IPoIB form if it is DHCP, and returns its length.
// It is called for every IP packet from the host, and may make eth.Dst the broadcast address.
func (i *Interface) dhcpToFabric(_ time.Time, eth *packet.Ethernet, buf []byte, n int) (int, error) {
	if !dhcp4.Concerns(buf[:n]) {
		return n, nil
	}
	if i.dhcp.AnswersBroadcast(buf[:n]) {
		if _, known := i.peers.address(eth.Dst); !known {
			eth.Dst = packet.Broadcast
		}
		return n, nil
	}
	return i.dhcp.ToFabric(dhcp4.Link{Address: i.address, PKey: i.pkey, MAC: i.link.MAC}, *eth, buf, n)
}

// dhcpToHost gives ip its Ethernet form if it is DHCP. It is called for every IP packet from the fabric.
// A MAC that is not zero is the client's, to which a packet that came by unicast must go.
func (i *Interface) dhcpToHost(_ time.Time, ip packet.IP) (packet.IP, packet.MAC) {
	if !dhcp4.Concerns(ip) {
		return ip, packet.MAC{}
	}
	return i.dhcp.ToHost(ip)
}
