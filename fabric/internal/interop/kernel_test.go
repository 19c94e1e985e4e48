//go:build interop

package interop

import (
	"encoding/binary"
	"errors"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/verbs"
)

// kernelAgent is a umad agent for which Linux does RMPP. It shares no code with fabric/umad.
type kernelAgent struct {
	t    *testing.T
	fd   int
	id   uint32
	peer verbs.GID
}

// The ABI of rdma/ib_user_mad.h.
const (
	registerAgent2 = 0xc0281b04
	umadHeaderLen  = 64
)

type registration struct {
	id, qpn        uint32
	class, version uint8
	_              uint16
	flags          uint32
	methods        [2]uint64
	oui            uint32
	rmppVersion    uint8
	_              [3]uint8
}

func openKernelAgent(t *testing.T, c class, peer verbs.GID, methods ...mad.Method) *kernelAgent {
	fd, err := unix.Open("/dev/infiniband/umad0", unix.O_RDWR|unix.O_NONBLOCK, 0)
	lab.Check(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	r := registration{qpn: 1, class: uint8(c.number), version: c.version, oui: c.oui, rmppVersion: 1}
	for _, m := range methods {
		r.methods[0] |= 1 << m
	}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), registerAgent2, uintptr(unsafe.Pointer(&r))); errno != 0 {
		t.Fatalf("registering: %v", errno)
	}
	return &kernelAgent{t, fd, r.id, peer}
}

// send has the kernel segment a message.
func (k *kernelAgent) send(message []byte) {
	const retries, responseMilliseconds = 5, 60000
	b := append(make([]byte, umadHeaderLen), message...)
	binary.NativeEndian.PutUint32(b, k.id)
	if !mad.Method(message[3]).IsResponse() {
		binary.NativeEndian.PutUint32(b[8:], responseMilliseconds)
	}
	binary.NativeEndian.PutUint32(b[12:], retries)
	binary.BigEndian.PutUint32(b[20:], uint32(verbs.GSIQPN))
	binary.BigEndian.PutUint32(b[24:], uint32(verbs.GSIQKey))
	b[32], b[33], b[34] = 1, rig.GIDv6, 64 // a GRH, its source, its hop limit
	copy(b[36:], k.peer[:])
	copy(b[umadHeaderLen+24:], []byte{1, 1, 1}) // RMPP's version, DATA, active
	_, err := unix.Write(k.fd, b)
	lab.Check(k.t, err)
}

// receive returns a message that the kernel has assembled, or nil.
func (k *kernelAgent) receive(buffer []byte) []byte {
	n, err := unix.Read(k.fd, buffer)
	if errors.Is(err, unix.EAGAIN) {
		return nil
	}
	lab.Check(k.t, err)
	if status := binary.NativeEndian.Uint32(buffer[4:]); status != 0 {
		k.t.Fatalf("the kernel gave up: %v", unix.Errno(status))
	}
	return buffer[umadHeaderLen:n]
}
