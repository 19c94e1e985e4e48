// Package pathd is the path cache service. Its [Server] stands between the hosts of
// a subnet and the SA, watches the subnet, and tells hosts which paths have gone
// stale. A [Client] puts it in front of the SA for one port.
//
// Neither does I/O. Each has one owner, which feeds it with Receive and Tick, and
// after any call drains NextMAD.
package pathd

import (
	"errors"

	"github.com/ipoibd/ipoibd/fabric/internal/pathmad"
	"github.com/ipoibd/ipoibd/verbs"
)

// What an agent for the service's MADs registers. RMPP is done here, so the agent
// must pass segments on as they are.
const (
	Class        = pathmad.Class
	ClassVersion = pathmad.Version
	OUI          = pathmad.OUI
)

// Errors for the caller to count.
var (
	// ErrMalformed means a MAD that breaks the format.
	ErrMalformed = pathmad.ErrMalformed
	// ErrStray means a MAD that answers nothing, or is from the wrong sender.
	ErrStray = errors.New("MAD answers nothing, or is from the wrong sender")
)

// maxTable bounds the records of a table that a client gets.
const maxTable = 4096

// sameSubnet reports whether two GIDs have one prefix. The service knows no routes.
func sameSubnet(a, b verbs.GID) bool { return [8]byte(a[:]) == [8]byte(b[:]) }
