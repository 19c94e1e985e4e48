package underlay

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

// socket is a non-blocking UDP socket. This file holds the kernel's ABI for it.
type socket struct {
	fd    int
	addr  netip.Addr // what it is bound to, and so the destination of all that it receives
	port  uint16
	scope int  // the interface's index
	ready bool // the last Wait found it readable
}

type option struct{ level, name, value int }

// openSocket makes a socket for addr, which is e's own address or a group, and has bind give it a port.
func openSocket(e Endpoint, addr netip.Addr, buffer int, bind func(*socket) error) (_ *socket, err error) {
	family := unix.AF_INET
	var options []option
	if addr.Is4() {
		options = []option{
			// The ICRC covers the IP ID. Only on an unconnected socket that never
			// fragments is that predictable: 0, 1, 2... within each send.
			// Paths are probed, so what ICMP told the kernel up to ten minutes ago is left out.
			{unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE},
			{unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, 0},
		}
	} else {
		family = unix.AF_INET6
		options = []option{
			{unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE},
			{unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_IF, e.Index},
			{unix.IPPROTO_IPV6, unix.IPV6_FREEBIND, 1},   // the address may still be tentative
			{unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1}, // RoCE peers send a UDP checksum of 0
		}
	}
	if addr.IsMulticast() {
		options = append(options, option{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1})
	}

	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	s := &socket{fd: fd, addr: addr, scope: e.Index}
	defer func() {
		if err != nil {
			_ = s.close()
		}
	}()
	for _, o := range options {
		if err := s.set(o); err != nil {
			return nil, err
		}
	}
	// The forced forms pass net.core.rmem_max and wmem_max, but need privilege.
	for _, names := range [][2]int{{unix.SO_RCVBUFFORCE, unix.SO_RCVBUF}, {unix.SO_SNDBUFFORCE, unix.SO_SNDBUF}} {
		if s.set(option{unix.SOL_SOCKET, names[0], buffer}) != nil {
			if err := s.set(option{unix.SOL_SOCKET, names[1], buffer}); err != nil {
				return nil, err
			}
		}
	}
	if err := bind(s); err != nil {
		return nil, err
	}
	return s, s.useInterface(e)
}

func sockaddr(a netip.AddrPort, scope int) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Port: int(a.Port()), Addr: a.Addr().As4()}
	}
	return &unix.SockaddrInet6{Port: int(a.Port()), Addr: a.Addr().As16(), ZoneId: uint32(scope)}
}

func (s *socket) name() netip.AddrPort { return netip.AddrPortFrom(s.addr, s.port) }

func (s *socket) tryBind(port uint16) error {
	s.port = port
	if err := unix.Bind(s.fd, sockaddr(s.name(), s.scope)); err != nil {
		return fmt.Errorf("bind to %v: %w", s.name(), err)
	}
	return nil
}

// bind waits up to half a second for a port that is taken. A process that is being killed still
// holds its sockets, and so does a child between fork and exec.
func (s *socket) bind(port uint16) error {
	for try := 0; ; try++ {
		if err := s.tryBind(port); !errors.Is(err, unix.EADDRINUSE) || try == 50 {
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (s *socket) bindRoCE() error {
	err := s.bind(roce.UDPPort)
	if errors.Is(err, unix.EADDRINUSE) {
		return fmt.Errorf("UDP port %d on %v is taken, by another ipoibd or by the kernel's rdma_rxe: "+
			"stop that one (`ss -ulpn` and `rdma link` show it), or give --device its RDMA port or another address of this host", roce.UDPPort, s.addr)
	}
	return err
}

// useInterface joins the socket's group on e, or has multicast leave by e. Either works without a route.
func (s *socket) useInterface(e Endpoint) error {
	var err error
	switch {
	case s.addr.Is4() && s.addr.IsMulticast():
		err = unix.SetsockoptIPMreqn(s.fd, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, &unix.IPMreqn{Multiaddr: s.addr.As4(), Ifindex: int32(e.Index)})
	case s.addr.Is4():
		err = unix.SetsockoptIPMreqn(s.fd, unix.IPPROTO_IP, unix.IP_MULTICAST_IF, &unix.IPMreqn{Address: s.addr.As4(), Ifindex: int32(e.Index)})
	case s.addr.IsMulticast():
		err = unix.SetsockoptIPv6Mreq(s.fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: s.addr.As16(), Interface: uint32(e.Index)})
	}
	if err != nil {
		return fmt.Errorf("multicast for %v on %s: %w", s.addr, e.Name, err)
	}
	return nil
}

func (s *socket) set(o option) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(s.fd, o.level, o.name, o.value))
}

func (s *socket) close() error { return os.NewSyscallError("close", unix.Close(s.fd)) }

// memory returns the kernel's accounts of the socket, indexed by unix.SK_MEMINFO_*.
func (s *socket) memory() (info [unix.SK_MEMINFO_VARS]uint32) {
	size := uint32(unsafe.Sizeof(info))
	// This cannot fail on an open socket.
	_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(s.fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return info
}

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
func (s *socket) move(call uintptr, messages []message) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(s.fd), uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)), 0, 0, 0)
	return int(n), errno
}

// envelope is the address and the segment size that go with one message.
type envelope struct {
	name    [unix.SizeofSockaddrInet6]byte
	control struct {
		unix.Cmsghdr
		size [8]byte // a uint16 for UDP_SEGMENT, an int32 for UDP_GRO
	}
}

// enclose points m at the whole of v.
func (v *envelope) enclose(m *message) {
	m.Name, m.Namelen = &v.name[0], uint32(len(v.name))
	m.Control = (*byte)(unsafe.Pointer(&v.control))
	m.SetControllen(int(unsafe.Sizeof(v.control)))
}

func (v *envelope) setDestination(addr netip.Addr, scope int) {
	v.name = [len(v.name)]byte{}
	binary.BigEndian.PutUint16(v.name[2:], roce.UDPPort)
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

func (v *envelope) setSegmentSize(size int) {
	v.control.Level, v.control.Type = unix.IPPROTO_UDP, unix.UDP_SEGMENT
	v.control.SetLen(unix.CmsgLen(2))
	binary.NativeEndian.PutUint16(v.control.size[:], uint16(size))
}

// segmentSize returns the size of the datagrams that the kernel merged into m.
func (v *envelope) segmentSize(m *message) int {
	if m.Controllen > 0 && v.control.Level == unix.IPPROTO_UDP && v.control.Type == unix.UDP_GRO {
		return int(binary.NativeEndian.Uint32(v.control.size[:]))
	}
	return int(m.n)
}
