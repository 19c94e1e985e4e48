// Package umad sends and receives management datagrams on QP 1 of an RDMA port,
// through libibumad, which it loads at run time.
package umad

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"github.com/ipoibd/ipoibd/internal/dl"
	"github.com/ipoibd/ipoibd/verbs"
)

// Errors of [Open], which wraps them.
var (
	// ErrUnavailable means that libibumad or the port's umad device cannot be used.
	ErrUnavailable = errors.New("cannot reach QP 1 through umad")
	// ErrInUse means that another agent on the port receives one of the methods.
	ErrInUse = errors.New("another agent receives these MADs")
)

// Config says which MADs an [Agent] handles.
type Config struct {
	Device  string // mlx5_0
	Port    int    // from 1
	Class   uint8
	Version uint8
	// Methods are the requests to receive, each below 128. A port has one
	// receiver for each. An agent that only sends lists none.
	Methods []uint8
}

// Address is the far end of a MAD, and the entries of the local port's tables
// by which it is reached.
type Address struct {
	QPN       verbs.QPN
	QKey      verbs.QKey
	LID       verbs.LID
	SL        uint8
	PKeyIndex uint16

	// Global says that there is a GRH, which the fields below describe.
	Global       bool
	GID          verbs.GID
	GIDIndex     uint8
	HopLimit     uint8
	TrafficClass uint8
	FlowLabel    uint32
}

// Agent is a registration for one class of MADs. It is for one goroutine at a time.
type Agent struct {
	port, id uintptr
	packet   packet
}

// Open registers an agent on a descriptor of its own.
func Open(c Config) (*Agent, error) {
	var methods [2]uint64
	for _, m := range c.Methods {
		if m >= 128 {
			return nil, fmt.Errorf("method %#x is a response, which cannot be registered", m)
		}
		methods[m/64] |= 1 << (m % 64)
	}
	name, err := syscall.BytePtrFromString(c.Device)
	if err != nil {
		return nil, fmt.Errorf("%q is not a device name", c.Device)
	}
	if err := load(); err != nil {
		return nil, fmt.Errorf("%w: %w: install libibumad3 (Debian, Ubuntu) or libibumad (Fedora, RHEL)", ErrUnavailable, err)
	}
	port, err := result(lib.openPort.Call(uintptr(unsafe.Pointer(name)), uintptr(c.Port)))
	if err != nil {
		return nil, fmt.Errorf("%w: opening %s:%d: %w", ErrUnavailable, c.Device, c.Port, err)
	}
	id, err := result(lib.register.Call(port, uintptr(c.Class), uintptr(c.Version), 0, uintptr(unsafe.Pointer(&methods))))
	if err != nil {
		_, _ = lib.closePort.Call(port)
		if errors.Is(err, syscall.EINVAL) && len(c.Methods) > 0 { // all that the kernel says of a method in use
			err = ErrInUse
		}
		return nil, fmt.Errorf("registering class %#x on %s:%d: %w", c.Class, c.Device, c.Port, err)
	}
	return &Agent{port: port, id: id}, nil
}

// FD returns a descriptor that polls readable while a MAD is waiting.
func (a *Agent) FD() int {
	fd, _ := lib.getFD.Call(a.port)
	return dl.Int(fd)
}

// Send sends a MAD once, and awaits no response. Unless it is itself a response,
// the kernel replaces the top half of its transaction ID. On RoCE, Send can
// block for a second while the kernel looks for the peer's Ethernet address.
func (a *Agent) Send(mad []byte, to Address) error {
	if len(mad) < minMAD || len(mad) > maxMAD {
		return fmt.Errorf("%d bytes are not a MAD", len(mad))
	}
	a.packet.header = header{addr: to.c()}
	copy(a.packet.data[:], mad)

	// The kernel refuses a MAD while another of its class and transaction ID is
	// still leaving, as a REQ may be when its RTU or its own retry comes.
	const firstPause, lastPause = 50 * time.Microsecond, 50 * time.Millisecond
	for pause := firstPause; ; pause *= 2 {
		_, err := result(lib.send.Call(a.port, a.id, uintptr(unsafe.Pointer(&a.packet)), uintptr(len(mad)), 0, 0))
		if !errors.Is(err, syscall.EINVAL) || pause > lastPause {
			return os.NewSyscallError("umad_send", err)
		}
		time.Sleep(pause)
	}
}

// Recv returns the next MAD, which is valid until the agent is used again. It
// does not block, and returns nil if none is waiting.
func (a *Agent) Recv() ([]byte, Address, error) {
	length := int32(len(a.packet.data))
	_, err := result(lib.recv.Call(a.port, uintptr(unsafe.Pointer(&a.packet)), uintptr(unsafe.Pointer(&length)), 0))
	switch {
	case errors.Is(err, syscall.EAGAIN):
		return nil, Address{}, nil
	case err != nil:
		return nil, Address{}, os.NewSyscallError("umad_recv", err)
	}
	return a.packet.data[:length], a.packet.addr.address(), nil
}

// Close ends the registration.
func (a *Agent) Close() error {
	_, err := result(lib.closePort.Call(a.port))
	return os.NewSyscallError("umad_close_port", err)
}
