package verbs

import (
	"slices"
	"time"
)

// SubnetDevice is a [Device] whose port a subnet manager configures, and may
// change at any time. Every device on InfiniBand is one.
type SubnetDevice interface {
	Device

	// State reads the port as it is now. PortChanged and Reregister events say
	// when to read it again. Set-up call.
	State() PortState
	// OpenAgent takes a share of QP 1 for one class of MADs, which works beside
	// any connection manager. It receives the responses to what it sends, and
	// the requests that it lists. Its QPN is a number beyond 24 bits, which
	// tells its completions from others'. Set-up call.
	OpenAgent(AgentConfig) (UD, error)
	// ReserveUD makes a datagram QP that has its number, and no keys yet. Set-up call.
	ReserveUD(sendDepth, recvDepth int) (ReservedUD, error)
}

// PortState is what a subnet manager has made of a port.
type PortState struct {
	Active bool
	GID    GID
	LID    LID
	MTU    MTU // the link's, which may be below [Port].MTU
	// SMLID and SMSL lead to the subnet manager and its administrator.
	SMLID LID
	SMSL  uint8
	// PKeys is the partition table, unused entries included.
	PKeys []PKey
}

// PKeyIndex finds key's partition in the table, or returns -1. The subnet manager
// decides the membership, so the other kind will do if it is the only one there.
func (s PortState) PKeyIndex(key PKey) int {
	if i := slices.Index(s.PKeys, key); i >= 0 && key.Admits(key.Full()) {
		return i
	}
	return slices.IndexFunc(s.PKeys, key.Full().Admits)
}

// AgentConfig describes a share of QP 1.
type AgentConfig struct {
	Class, Version uint8
	OUI            uint32 // for a vendor's class of range 2
	// Methods are the requests to receive. A port has one receiver for each, and
	// OpenAgent fails with ErrGSIBusy if that is another.
	Methods []uint8
	Depth   int // of each work queue
	// Window is how long after a request its response is still taken.
	Window time.Duration
}

// ReservedUD is a datagram QP that keeps its number, and its groups, while its
// keys come and go. It takes posts only between Bind and Unbind. Its owner may go
// on using it during Attach and Detach. The QP of CreateUD is one too, already bound,
// and Unbind and Bind are also the way back from the error state.
type ReservedUD interface {
	UD
	// Bind makes the QP ready, with the entry that the port's table now has for
	// the partition. All earlier posts must have completed. Set-up call.
	Bind(PKey, QKey) error
	// Unbind stops the QP. What it holds completes, as Flushed if need be. Set-up
	// call, during which the owner may poll and flush.
	Unbind() error
}
