package underlay

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

// socket is a non-blocking UDP socket. This file and message.go hold the kernel's ABI for it.
type socket struct {
	fd    int
	addr  netip.Addr // what it is bound to, and so the destination of all that it receives
	port  uint16
	scope int        // the interface's index
	ready bool       // the last Wait found it readable
	class roce.Class // that it sends with
	sendMemory
}

type option struct{ level, name, value int }

// openSocket makes a socket for addr, which is e's own address or a group, and has bind give it a port.
func openSocket(e Endpoint, addr netip.Addr, sendBuffer int, bind func(*socket) error) (_ *socket, err error) {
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
	if e.VRF != 0 {
		options = append(options, option{unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, e.VRF})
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
	for _, b := range []struct{ forced, plain, size int }{{unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, unicastBuffer}, {unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, sendBuffer}} {
		if s.set(option{unix.SOL_SOCKET, b.forced, b.size}) != nil {
			if err := s.set(option{unix.SOL_SOCKET, b.plain, b.size}); err != nil {
				return nil, err
			}
		}
	}
	s.buffer = int(s.memory()[unix.SK_MEMINFO_SNDBUF])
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

// explainRoCE adds the cure to the error of binding the RoCEv2 port.
func (s *socket) explainRoCE(err error) error {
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
		for _, index := range []int{e.Index, e.Ingress} {
			if index != 0 && err == nil {
				err = unix.SetsockoptIPMreqn(s.fd, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, &unix.IPMreqn{Multiaddr: s.addr.As4(), Ifindex: int32(index)})
			}
		}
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
