package datapath

import (
	"time"

	"github.com/ipoibd/ipoibd/arp"
)

// named returns the peer whose address an ARP request or a neighbour solicitation
// asks for, if that is one of [Config].Neighbors. The request then goes to it
// alone, so it passes routers, and both hosts learn from it as from any other.
func (i *Interface) named(now time.Time, m message) *peer {
	wire := i.port.wire(m).Data
	address, ok := i.config.Neighbors[arp.Sought(etherType(wire), wire[headerLen:])]
	if !ok {
		return nil
	}
	if p := i.peers.find(address.MAC()); p != nil && p.resolved() {
		return p // with the flags that it has given itself
	}
	return i.learn(now, address)
}
