package verbs

import "time"

// GatedUD is a datagram QP of the embedded engine, which any host of an IP
// network could otherwise reach. A card cannot tell hosts apart.
type GatedUD interface {
	UD
	// SetGate has g decide whose packets the device takes in the QP's partition,
	// those for QP 1 included. It is not asked about the packets of a connected RC QP.
	SetGate(g Gate)
	// SetPeers names the hosts that get a unicast copy of the QP's multicast.
	SetPeers([]GID)
	// SetQoS gives the class of the answers that the device sends by itself in the QP's partition.
	SetQoS(QoS)
}

// Gate decides who gets in. The device's owner is called back, during Poll.
type Gate interface {
	Admits(GID) bool
	// Refused is told of each packet that was dropped because it said no. The device does not count those.
	Refused(now time.Time, from GID)
}
