package underlay

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/verbs"
)

// message is struct mmsghdr.
type message struct {
	unix.Msghdr
	n uint32
}

// gather returns a copy of all that m would send.
func (m *message) gather() (data []byte) {
	for _, v := range unsafe.Slice(m.Iov, m.Iovlen) {
		data = append(data, unsafe.Slice(v.Base, v.Len)...)
	}
	return data
}

// move calls sendmmsg or recvmmsg. The socket never blocks, so the scheduler need not hear of it.
func (s *socket) move(call uintptr, messages []message, flags uintptr) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(s.fd), uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)), flags, 0, 0)
	return int(n), errno
}

// envelope is the address and the control messages that go with one message.
type envelope struct {
	name    [unix.SizeofSockaddrInet6]byte
	control struct {
		unix.Cmsghdr // the first
		data         [72]byte
	}
}

// enclose points m at the whole of v, to receive.
func (v *envelope) enclose(m *message) {
	m.Name, m.Namelen = &v.name[0], uint32(len(v.name))
	m.Control = (*byte)(unsafe.Pointer(&v.control))
	m.SetControllen(int(unsafe.Sizeof(v.control)))
}

// address readies m to be sent from e to dst, with no control message but that for its egress.
func (v *envelope) address(m *message, e *Endpoint, dst netip.AddrPort) {
	v.enclose(m)
	v.setDestination(dst, e.Index)
	m.SetControllen(0)
	switch index := e.egress(dst.Addr()); {
	case index == 0:
	case e.Addr.Is4():
		appendControl(v, m, unix.IPPROTO_IP, unix.IP_PKTINFO, unix.Inet4Pktinfo{Ifindex: int32(index), Spec_dst: e.Addr.As4()})
	default:
		appendControl(v, m, unix.IPPROTO_IPV6, unix.IPV6_PKTINFO, unix.Inet6Pktinfo{Ifindex: uint32(index)})
	}
}

// askForStamp has the kernel say when m reaches the device.
func (v *envelope) askForStamp(m *message) {
	appendControl(v, m, unix.SOL_SOCKET, unix.SO_TIMESTAMPING, uint32(unix.SOF_TIMESTAMPING_TX_SCHED))
}

// appendControl gives m one more control message. There is room for one of each kind.
func appendControl[T uint16 | uint32 | unix.Inet4Pktinfo | unix.Inet6Pktinfo](v *envelope, m *message, level, kind int32, value T) {
	size := int(unsafe.Sizeof(value))
	room := unsafe.Slice((*byte)(unsafe.Pointer(&v.control)), unsafe.Sizeof(v.control))[m.Controllen:][:unix.CmsgSpace(size)]
	header := (*unix.Cmsghdr)(unsafe.Pointer(&room[0]))
	header.Level, header.Type = level, kind
	header.SetLen(unix.CmsgLen(size))
	*(*T)(unsafe.Pointer(&room[unix.CmsgLen(0)])) = value
	m.SetControllen(int(m.Controllen) + len(room))
}

func (v *envelope) setDestination(dst netip.AddrPort, scope int) {
	addr := dst.Addr()
	v.name = [len(v.name)]byte{}
	binary.BigEndian.PutUint16(v.name[2:], dst.Port())
	if addr.Is4() {
		binary.NativeEndian.PutUint16(v.name[:], unix.AF_INET)
		*(*[4]byte)(v.name[4:]) = addr.As4()
		return
	}
	binary.NativeEndian.PutUint16(v.name[:], unix.AF_INET6)
	*(*[16]byte)(v.name[8:]) = addr.As16()
	binary.NativeEndian.PutUint32(v.name[24:], uint32(scope))
}

func (v *envelope) source() netip.AddrPort {
	port := binary.BigEndian.Uint16(v.name[2:])
	if binary.NativeEndian.Uint16(v.name[:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(v.name[4:])), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(v.name[8:])), port)
}

// received returns the size of the datagrams that the kernel merged into m, and their ECN field. It merges none that differ in that.
func (v *envelope) received(m *message) (size int, ecn verbs.ECN) {
	size = int(m.n)
	all := unsafe.Slice((*byte)(unsafe.Pointer(&v.control)), unsafe.Sizeof(v.control))
	for at := 0; at < int(m.Controllen); {
		header, data := (*unix.Cmsghdr)(unsafe.Pointer(&all[at])), all[at+unix.CmsgLen(0):]
		switch {
		case header.Level == unix.IPPROTO_UDP && header.Type == unix.UDP_GRO:
			size = int(binary.NativeEndian.Uint32(data))
		case header.Level == unix.IPPROTO_IP && header.Type == unix.IP_TOS:
			ecn = verbs.ECNOf(data[0])
		case header.Level == unix.IPPROTO_IPV6 && header.Type == unix.IPV6_TCLASS:
			ecn = verbs.ECNOf(uint8(binary.NativeEndian.Uint32(data)))
		}
		at += unix.CmsgSpace(int(header.Len) - unix.CmsgLen(0))
	}
	return size, ecn
}
