package tuntap

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// What Read and Write return in the ordinary course of things, unwrapped.
var (
	ErrEmpty = errors.New("no frame to read")
	ErrDown  = errors.New("link is down")
	ErrGone  = errors.New("device is gone")
)

// Virtio is the kernel's struct virtio_net_hdr_v1_hash_tunnel, which describes work on a frame that is left
// to its receiver. It is zero while the device offers no offloads. Linux before 6.17 skips all after ChecksumOffset.
type Virtio struct {
	Flags          uint8
	GSOType        uint8
	HeaderLen      uint16
	GSOSize        uint16
	ChecksumStart  uint16
	ChecksumOffset uint16
	_              [5]uint16 // a count of buffers and a hash, which a TAP does not use
	// These are offsets in the frame, if GSOType names a tunnel.
	OuterTransport uint16
	InnerNetwork   uint16
}

// The bits of a Virtio that tell of a UDP tunnel, which package unix lacks.
const (
	FlagTunnelChecksum = 0x08 // VIRTIO_NET_HDR_F_UDP_TUNNEL_CSUM
	GSOTunnelIPv4      = 0x20 // VIRTIO_NET_HDR_GSO_UDP_TUNNEL_IPV4
	GSOTunnelIPv6      = 0x40
)

// Header is all that comes before a frame's payload.
type Header struct {
	Virtio Virtio
	packet.Ethernet
}

// wireHeader is a Header as the queue carries it.
type wireHeader struct {
	virtio   Virtio
	ethernet [packet.EthernetLen]byte
}

const (
	virtioLen     = int(unsafe.Sizeof(Virtio{}))
	wireHeaderLen = int(unsafe.Sizeof(wireHeader{}))
)

// FD returns the queue's descriptor, for poll alone. It is readable when Read has
// a frame, and reports POLLERR once the device is gone.
func (q *Queue) FD() int { return q.fd }

// Read takes one frame that the host sent, and returns the length of its payload.
// It never blocks. What does not fit in payload is lost without notice.
func (q *Queue) Read(h *Header, payload []byte) (int, error) {
	var wire wireHeader
	n, err := q.transfer(unix.SYS_READV, &wire, payload)
	if err != nil {
		return 0, err
	}
	if n < wireHeaderLen {
		return 0, unix.EBADMSG
	}
	h.Virtio = wire.virtio
	h.Decode(&wire.ethernet)
	return n - wireHeaderLen, nil
}

// Discard drops the frames that wait, and returns how many. A host that keeps sending cannot hold it for ever.
func (q *Queue) Discard() (frames int) {
	const most = 1 << 16
	for h := new(Header); frames < most; frames++ {
		if _, err := q.Read(h, nil); err != nil {
			break
		}
	}
	return frames
}

// Write gives the host one frame. It never blocks.
func (q *Queue) Write(h *Header, payload []byte) error {
	wire := wireHeader{virtio: h.Virtio}
	h.Encode(&wire.ethernet)
	_, err := q.transfer(unix.SYS_WRITEV, &wire, payload)
	return err
}

// transfer calls readv or writev. Neither can sleep here, so the scheduler is not told.
func (q *Queue) transfer(call uintptr, wire *wireHeader, payload []byte) (int, error) {
	parts := [2]unix.Iovec{{Base: (*byte)(unsafe.Pointer(wire))}, {Base: unsafe.SliceData(payload)}}
	parts[0].SetLen(wireHeaderLen)
	parts[1].SetLen(len(payload))
	n, _, errno := unix.RawSyscall(call, uintptr(q.fd), uintptr(unsafe.Pointer(&parts)), uintptr(len(parts)))
	switch {
	case errno == 0:
		return int(n), nil
	case errno == unix.EAGAIN && call == unix.SYS_READV:
		return 0, ErrEmpty
	case errno == unix.EIO:
		return 0, ErrDown
	case errno == unix.EBADFD:
		return 0, ErrGone
	}
	return 0, errno
}
