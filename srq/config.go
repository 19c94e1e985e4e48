package srq

import (
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/verbs"
)

// Policy decides how many buffers are posted.
type Policy string

// The policies.
const (
	// Credits grants ipoibd peers the buffers that they may fill, and is Windows for the others.
	Credits Policy = "credits"
	// Windows follows the open TCP windows, above a floor.
	Windows Policy = "windows"
	// Fixed keeps one number of buffers, as the kernel's driver does.
	Fixed Policy = "fixed"
	// Clamp is Windows, but holds back the windows that the memory limit cannot cover.
	Clamp Policy = "clamp"
)

// ParsePolicy reads the name of a policy.
func ParsePolicy(text string) (Policy, error) {
	switch p := Policy(strings.ToLower(strings.TrimSpace(text))); p {
	case Credits, Windows, Fixed, Clamp:
		return p, nil
	case "flight": // its other name
		return Credits, nil
	}
	return "", fmt.Errorf("%q is not an SRQ policy: use %s, %s, %s or %s", text, Credits, Windows, Clamp, Fixed)
}

// What the zero fields of a [Config] mean.
const (
	DefaultSize        = 256
	DefaultMemoryLimit = 256 << 20
)

// Config describes a [Queue].
type Config struct {
	Policy      Policy // Credits if empty
	Size        int    // in buffers: the fixed count, or the floor
	MemoryLimit int64  // in bytes

	// ID marks the SRQ's limit events, and must be unique on the device.
	ID uint64
	// LoopbackKey returns a P_Key of the port for the loopback QP. That must be a full member's, as
	// two limited ones do not match, and it reports false if there is none. Nil is the default P_Key.
	LoopbackKey func() (verbs.PKey, bool)
	Setup       Setup
	// Budget, unless nil, may allow less than MemoryLimit. [Queue.Fit] is to follow each of its changes.
	Budget *budget.Member
	// Census, if set, is called from Tick when the Queue wants a census of the
	// host's sockets. It must not block. The result goes to [Queue.ApplyCensus].
	Census func()

	// Of a part: the slots that it has for itself, the further ones that all parts share, and the whole's limit and count of flows.
	own    int
	shared *atomic.Int64
	whole  int64
	flows  *atomic.Int64
}
