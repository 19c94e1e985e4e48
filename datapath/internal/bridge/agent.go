package bridge

import (
	"net/netip"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// Agent is the station as which an interface speaks to its own guests. It cannot use the
// TAP's MAC, which a bridge keeps for the host.
type Agent struct {
	MAC packet.MAC
	// IP is an IPv6 address for questions that are in no station's name.
	IP netip.Addr
}

var agentPrefix = [4]byte{0x02, 'i', 'b', 'd'}

// IsAgent reports whether mac is that of any interface's agent.
func IsAgent(mac packet.MAC) bool { return [4]byte(mac[:]) == agentPrefix }

// AgentOf returns the agent of the interface with that address.
func AgentOf(address arp.Address) Agent {
	mac, ip := address.MAC(), [16]byte{0xfe, 0x80, 8: 'i', 'b'}
	copy(ip[10:], mac[:])
	copy(mac[:], agentPrefix[:])
	return Agent{mac, netip.AddrFrom16(ip)}
}

// Source returns the source of a question for target that is in no station's name.
func (a Agent) Source(target netip.Addr) netip.Addr {
	if target.Is4() {
		return netip.IPv4Unspecified()
	}
	return a.IP
}
