// Package advice is what a QP that runs its own transport can tell its owner about
// the path. A card's QP knows none of it, so it is no part of [verbs.RC].
package advice

import (
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// Source is a [verbs.RC] that watches its path.
type Source interface {
	// Backlogged reports that one more message would only wait. Until it is
	// posted, its owner can still drop it or let another pass. A completion follows.
	Backlogged() bool
	// Established gives a QP that was connected before its handshake ended the time that this took, as [verbs.RCParams].Handshake does.
	Established(handshake time.Duration)
	// Advice returns, once, what the QP has found wrong, or nil. It comes before a completion.
	Advice() *Finding
}

// Finding is a fault of the network.
type Finding struct {
	// Text names the fault and its cure, for the operator.
	Text string
	// PathMTU, unless 0, is what the next connection should use. This one has failed.
	PathMTU verbs.MTU
}
