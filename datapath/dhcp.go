package datapath

import (
	"time"

	"github.com/ipoibd/ipoibd/internal/packet"
)

// dhcp is an interface's state for DHCP.
type dhcp struct{}

// dhcpToFabric gives the IP packet in buf[:n] its IPoIB form if it is DHCP, and returns its length.
// It is called for every IP packet from the host, and may make eth.Dst the broadcast address.
func (*Interface) dhcpToFabric(_ time.Time, _ *packet.Ethernet, _ []byte, n int) (int, error) {
	return n, nil
}

// dhcpToHost gives ip its Ethernet form if it is DHCP. It is called for every IP packet from the fabric.
// A MAC that is not zero is the client's, to which a packet that came by unicast must go.
func (*Interface) dhcpToHost(_ time.Time, ip packet.IP) (packet.IP, packet.MAC) {
	return ip, packet.MAC{}
}
