package umad

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/dl"
	"github.com/ipoibd/ipoibd/verbs"
)

// ErrNoPort means that [ReadPort] found no such port.
var ErrNoPort = errors.New("no such RDMA port")

// Port is a port as libibumad sees it.
type Port struct {
	Device    string
	Number    int
	LinkLayer verbs.LinkLayer
	// State has the largest MTU, since the library does not know the link's.
	State verbs.PortState
}

// ReadPort describes a port. Given no device, or the number 0, the library
// chooses one, and prefers an active InfiniBand port.
func ReadPort(device string, number int) (Port, error) {
	name, err := prepare(device)
	if err != nil {
		return Port{}, err
	}
	if device == "" {
		name = nil
	}
	var info portInfo
	if _, err := result(lib.getPort.Call(uintptr(unsafe.Pointer(name)), uintptr(number), uintptr(unsafe.Pointer(&info)))); err != nil {
		return Port{}, fmt.Errorf("%w: %w", ErrNoPort, err)
	}
	defer func() { _, _ = lib.releasePort.Call(uintptr(unsafe.Pointer(&info))) }()

	const stateActive = 4
	p := Port{
		Device:    unix.ByteSliceToString(info.device[:]),
		Number:    int(info.number),
		LinkLayer: verbs.InfiniBand,
		State: verbs.PortState{
			Active: info.state == stateActive,
			GID:    verbs.GID(append(info.prefix[:], info.guid[:]...)),
			LID:    verbs.LID(info.lid),
			MTU:    verbs.MTU4096,
			SMLID:  verbs.LID(info.smLID),
			SMSL:   uint8(info.smSL),
			PKeys:  append([]verbs.PKey(nil), unsafe.Slice(dl.Pointer[verbs.PKey](info.pkeys), info.pkeyCount)...),
		},
	}
	if unix.ByteSliceToString(info.linkLayer[:]) == "Ethernet" {
		p.LinkLayer = verbs.Ethernet
	}
	return p, nil
}
