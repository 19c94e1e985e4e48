package reach

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	ipv4Len = 20
	ipv6Len = 40
	udpLen  = 8
	// maxReads bounds the packets that are taken from a socket at a time, so that a flood cannot stretch a round.
	maxReads = 64
)

var be = binary.BigEndian

// sockets are those of one address. All but udp need CAP_NET_RAW, and are -1 without it.
type sockets struct {
	from underlay.Endpoint
	udp  underlay.Asker
	echo int
	// The datagrams for QPs 0 and 1 are seen on the wire, and again if they have passed the firewall.
	wire, passed int
	deaf         error // why those two are not open
	buffer       [ipv6Len + udpLen + roce.MaxPacketLen]byte
}

// listener hears what sockets receive.
type listener interface {
	onDatagram(source netip.Addr, packet []byte, delivered bool)
	onICMP(source netip.Addr, message []byte)
	onError(dst netip.Addr, e ICMPError)
}

// family has the numbers in which IPv4 and IPv6 differ.
type family struct {
	domain, etherType, level, icmp int
	recvErr, discover, probe       int
	headerLen                      int
	rawHeaderLen                   int // how much of that a raw socket shows
}

var (
	family4 = family{unix.AF_INET, unix.ETH_P_IP, unix.IPPROTO_IP, unix.IPPROTO_ICMP, unix.IP_RECVERR, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE, ipv4Len, ipv4Len}
	family6 = family{unix.AF_INET6, unix.ETH_P_IPV6, unix.IPPROTO_IPV6, unix.IPPROTO_ICMPV6, unix.IPV6_RECVERR, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE, ipv6Len, 0}
)

func (s *sockets) family() *family {
	if s.from.Addr.Is4() {
		return &family4
	}
	return &family6
}

func openSockets(from underlay.Endpoint, card bool) (_ *sockets, err error) {
	s := &sockets{from: from, echo: -1, wire: -1, passed: -1}
	s.udp, err = underlay.OpenAsker(from)
	if err != nil {
		return nil, err
	}
	f := s.family()
	// What the kernel remembers of the path's MTU is left out, as that is to be measured.
	err = errors.Join(unix.SetsockoptInt(s.udp.FD(), f.level, f.recvErr, 1), unix.SetsockoptInt(s.udp.FD(), f.level, f.discover, f.probe))
	if err != nil {
		s.close()
		return nil, err
	}
	err = s.openEcho()
	if err == nil && !card {
		err = s.openTaps()
	}
	switch {
	case card:
		s.deaf = ErrCard
	case errors.Is(err, unix.EPERM):
		s.deaf = errors.New("that needs CAP_NET_RAW: run as root")
	case err != nil:
		s.deaf = fmt.Errorf("a raw socket does not open: %w", err)
	}
	return s, nil
}

func (s *sockets) openRaw(protocol int) (int, error) {
	return unix.Socket(s.family().domain, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
}

func (s *sockets) openEcho() (err error) {
	f := s.family()
	s.echo, err = s.openRaw(f.icmp)
	if err != nil {
		return err
	}
	return errors.Join(unix.SetsockoptInt(s.echo, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, s.from.VRF),
		unix.SetsockoptInt(s.echo, f.level, f.discover, f.probe), unix.Bind(s.echo, s.sockaddr(s.from.Addr)))
}

func (s *sockets) openTaps() (err error) {
	f := s.family()
	s.passed, err = s.openRaw(unix.IPPROTO_UDP)
	if err != nil {
		return err
	}
	err = filter(s.passed, f.rawHeaderLen)
	if err != nil {
		return err
	}
	// It has no protocol, and so gets nothing, until it has its filter.
	s.wire, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	err = filter(s.wire, f.headerLen)
	if err != nil {
		return err
	}
	return unix.Bind(s.wire, &unix.SockaddrLinklayer{Protocol: binary.NativeEndian.Uint16(be.AppendUint16(nil, uint16(f.etherType)))})
}

// filter has the kernel drop all but what would be a datagram for QP 0 or 1, with its UDP header at an offset.
// A running link's data then costs a few instructions a packet.
func filter(fd, offset int) error {
	bth := uint32(offset + udpLen)
	program := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: bth},
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: uint32(roce.UDSend), Jf: 4},
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: bth + 4},
		{Code: unix.BPF_ALU | unix.BPF_AND, K: uint32(verbs.MulticastQPN)},
		{Code: unix.BPF_JMP | unix.BPF_JGT, K: uint32(verbs.GSIQPN), Jt: 1},
		{Code: unix.BPF_RET, K: 1 << 16},
		{Code: unix.BPF_RET, K: 0},
	}
	return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]})
}

func (s *sockets) sockaddr(a netip.Addr) unix.Sockaddr {
	if a.Is4() {
		return &unix.SockaddrInet4{Addr: a.As4()}
	}
	return &unix.SockaddrInet6{Addr: a.As16(), ZoneId: uint32(s.from.Index)}
}

func addrOf(sa unix.Sockaddr) netip.Addr {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrFrom4(sa.Addr)
	case *unix.SockaddrInet6:
		return netip.AddrFrom16(sa.Addr)
	}
	return netip.Addr{}
}

func (s *sockets) sendEcho(dst netip.Addr, message []byte) error {
	return unix.Sendto(s.echo, message, 0, s.sockaddr(dst))
}

// join makes the host a member of a group, until close.
func (s *sockets) join(group netip.Addr) error {
	if group.Is4() {
		return unix.SetsockoptIPMreqn(s.passed, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, &unix.IPMreqn{Multiaddr: group.As4(), Ifindex: int32(s.from.Index)})
	}
	return unix.SetsockoptIPv6Mreq(s.passed, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: group.As16(), Interface: uint32(s.from.Index)})
}

// receive waits for up to limit, and tells l of what has come.
func (s *sockets) receive(limit time.Duration, l listener) {
	var fds []unix.PollFd
	for _, fd := range []int{s.udp.FD(), s.echo, s.wire, s.passed} {
		fds = append(fds, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	}
	_, _ = unix.Poll(fds, int(limit.Milliseconds())) // a signal only ends the wait early
	f := s.family()
	s.readErrors(l)
	s.read(s.wire, f.headerLen+udpLen, func(_ netip.Addr, packet []byte) { l.onDatagram(netip.Addr{}, packet, false) })
	s.read(s.udp.FD(), 0, func(source netip.Addr, packet []byte) { l.onDatagram(source, packet, true) })
	s.read(s.passed, f.rawHeaderLen+udpLen, func(source netip.Addr, packet []byte) { l.onDatagram(source, packet, true) })
	s.read(s.echo, f.rawHeaderLen, l.onICMP)
}

// read gives take each packet that waits, without its first bytes.
func (s *sockets) read(fd, skip int, take func(source netip.Addr, rest []byte)) {
	for range maxReads {
		n, from, err := unix.Recvfrom(fd, s.buffer[:], 0)
		if err != nil {
			return
		}
		if n > skip {
			take(addrOf(from), s.buffer[skip:n])
		}
	}
}

// readErrors reports whether there were any from ICMP.
func (s *sockets) readErrors(l listener) (found bool) {
	for range maxReads {
		var control [256]byte
		_, n, _, dst, err := unix.Recvmsg(s.udp.FD(), s.buffer[:], control[:], unix.MSG_ERRQUEUE)
		if err != nil {
			break
		}
		messages, _ := unix.ParseSocketControlMessage(control[:n]) // they are the kernel's
		for _, m := range messages {
			if e, ok := parseError(m.Data); ok {
				found = true
				l.onError(addrOf(dst), e)
			}
		}
	}
	return found
}

func (s *sockets) close() {
	s.udp.Close()
	for _, fd := range []int{s.echo, s.wire, s.passed} {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}
