// Package umad sends and receives management datagrams on QP 1 of an RDMA port,
// through libibumad, which it loads at run time.
package umad

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"
	"unsafe"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/sys/dl"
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
	// OUI is the vendor of a class from 0x30 to 0x4f, whose Version must be 1.
	OUI uint32
	// Timeout is for how long the kernel lets the response to a request through.
	// With 0 it drops all that are not part of an RMPP transfer.
	Timeout time.Duration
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

// Agent is a registration for one class of MADs, or a few. One goroutine may send while another receives.
type Agent struct {
	port    uintptr
	classes []registration
	out, in packet
}

type registration struct {
	class   uint8
	id      uintptr
	timeout time.Duration
}

// Open registers an agent on a descriptor of its own. Any further classes share
// that descriptor, and so the first one's port.
func Open(c Config, more ...Config) (*Agent, error) {
	all := append([]Config{c}, more...)
	for _, c := range all {
		if err := c.check(); err != nil {
			return nil, err
		}
	}
	name, err := prepare(c.Device)
	if err != nil {
		return nil, err
	}
	port, err := result(lib.openPort.Call(uintptr(unsafe.Pointer(name)), uintptr(c.Port)))
	if err != nil {
		return nil, fmt.Errorf("%w: opening %s:%d: %w", ErrUnavailable, c.Device, c.Port, err)
	}
	a := &Agent{port: port}
	for _, class := range all {
		if err := a.register(class); err != nil {
			_ = a.Close()
			return nil, fmt.Errorf("registering class %#x on %s:%d: %w", class.Class, c.Device, c.Port, err)
		}
	}
	return a, nil
}

func (c Config) check() error {
	for _, m := range c.Methods {
		if m >= 128 {
			return fmt.Errorf("method %#x is a response, which cannot be registered", m)
		}
	}
	if c.OUI != 0 && (c.OUI >= 1<<24 || c.Version != 1) {
		return fmt.Errorf("libibumad cannot register OUI %#x with version %d", c.OUI, c.Version)
	}
	return nil
}

func (a *Agent) register(c Config) (err error) {
	var methods [2]uint64
	for _, m := range c.Methods {
		methods[m/64] |= 1 << (m % 64)
	}
	const noKernelRMPP = 0
	var id uintptr
	if c.OUI == 0 {
		id, err = result(lib.register.Call(a.port, uintptr(c.Class), uintptr(c.Version), noKernelRMPP, uintptr(unsafe.Pointer(&methods))))
	} else {
		oui := [3]byte{byte(c.OUI >> 16), byte(c.OUI >> 8), byte(c.OUI)}
		id, err = result(lib.registerOUI.Call(a.port, uintptr(c.Class), noKernelRMPP, uintptr(unsafe.Pointer(&oui)), uintptr(unsafe.Pointer(&methods))))
	}
	if errors.Is(err, syscall.EINVAL) && len(c.Methods) > 0 { // all that the kernel says of a method in use
		return ErrInUse
	}
	a.classes = append(a.classes, registration{c.Class, id, c.Timeout})
	return err
}

// prepare loads the library, and returns a device's name for it.
func prepare(device string) (*byte, error) {
	name, err := syscall.BytePtrFromString(device)
	if err != nil {
		return nil, fmt.Errorf("%q is not a device name", device)
	}
	if err := load(); err != nil {
		return nil, fmt.Errorf("%w: %w: install libibumad3 (Debian, Ubuntu) or libibumad (Fedora, RHEL)", ErrUnavailable, err)
	}
	return name, nil
}

// FD returns a descriptor that polls readable while a MAD is waiting.
func (a *Agent) FD() int {
	fd, _ := lib.getFD.Call(a.port)
	return dl.Int(fd)
}

// Send sends a MAD once, and does not wait for a response. Unless it is itself a response,
// the kernel replaces the top half of its transaction ID. On RoCE, Send can
// block for a second while the kernel looks for the peer's Ethernet address.
func (a *Agent) Send(m []byte, to Address) error {
	if len(m) < minMAD || len(m) > maxMAD {
		return fmt.Errorf("%d bytes are not a MAD", len(m))
	}
	a.out.header = header{addr: to.c()}
	copy(a.out.data[:], m)
	class := a.classes[max(0, slices.IndexFunc(a.classes, func(r registration) bool { return r.class == m[1] }))]
	var timeout uintptr
	if takesResponse(m) {
		timeout = milliseconds(class.timeout)
	}

	// The kernel refuses a MAD while another of its class and transaction ID is
	// still leaving, as a REQ may be when its RTU or its own retry comes.
	const firstPause, lastPause = 50 * time.Microsecond, 50 * time.Millisecond
	for pause := firstPause; ; pause *= 2 {
		_, err := result(lib.send.Call(a.port, class.id, uintptr(unsafe.Pointer(&a.out)), uintptr(len(m)), timeout, 0))
		if !errors.Is(err, syscall.EINVAL) || pause > lastPause {
			return os.NewSyscallError("umad_send", err)
		}
		time.Sleep(pause)
	}
}

// takesResponse leaves out the parts of an RMPP transfer, which share one TID.
func takesResponse(m []byte) bool {
	const methodOffset, rmppFlagsOffset, rmppActive = 3, 26, 1
	method := mad.Method(m[methodOffset])
	return !method.IsResponse() && method != mad.MethodSend && m[rmppFlagsOffset]&rmppActive == 0
}

func milliseconds(d time.Duration) uintptr {
	return uintptr((min(d, time.Hour) + time.Millisecond - 1) / time.Millisecond)
}

// Recv returns the next MAD, which is valid until the agent receives again. It
// does not block, and returns nil if none is waiting.
func (a *Agent) Recv() ([]byte, Address, error) { return a.recv(0) }

// RecvWithin is Recv after a wait of up to about d, and may return nil earlier.
// Unlike FD and Recv, it also works under ibsim.
func (a *Agent) RecvWithin(d time.Duration) ([]byte, Address, error) {
	return a.recv(milliseconds(max(d, 1)))
}

func (a *Agent) recv(wait uintptr) ([]byte, Address, error) {
	for {
		length := int32(len(a.in.data))
		_, err := result(lib.recv.Call(a.port, uintptr(unsafe.Pointer(&a.in)), uintptr(unsafe.Pointer(&length)), wait))
		switch {
		case errors.Is(err, syscall.EAGAIN), errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.EINTR):
			return nil, Address{}, nil
		case err != nil:
			return nil, Address{}, os.NewSyscallError("umad_recv", err)
		case a.in.status == 0:
			return a.in.data[:length], a.in.addr.address(), nil
		case wait > 0:
			return nil, Address{}, nil
		}
	}
}

// Close ends the registration.
func (a *Agent) Close() error {
	_, err := result(lib.closePort.Call(a.port))
	return os.NewSyscallError("umad_close_port", err)
}
