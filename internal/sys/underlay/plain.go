package underlay

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Plain is a UDP socket on any port, whose packets have the IP headers that an
// ICRC assumes. One goroutine may receive while another sends.
type Plain struct {
	conn  *net.UDPConn
	raw   syscall.RawConn
	self  netip.AddrPort
	index int
}

// ListenPlain opens a port of e, or any free one for 0, in the calling thread's
// namespace. Its error wraps EADDRINUSE if the port is taken.
func ListenPlain(e Endpoint, port uint16) (*Plain, error) {
	s, err := openSocket(e, e.Addr, unicastBuffer, func(s *socket) error { return s.bind(port) })
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(s.fd), e.Name)
	defer func() { _ = file.Close() }()
	conn, err := net.FilePacketConn(file)
	if err != nil {
		return nil, fmt.Errorf("use a UDP socket on %s: %w", e.Name, err)
	}
	p := &Plain{conn: conn.(*net.UDPConn), index: e.Index}
	p.self = netip.AddrPortFrom(e.Addr, conn.LocalAddr().(*net.UDPAddr).AddrPort().Port())
	p.raw, _ = p.conn.SyscallConn() // it fails only if there is no socket
	return p, nil
}

// Self returns what the socket is bound to.
func (p *Plain) Self() netip.AddrPort { return p.self }

// Send never waits: it fails if the socket is full.
func (p *Plain) Send(to netip.AddrPort, packet []byte) (err error) {
	if closed := p.raw.Control(func(fd uintptr) { err = unix.Sendto(int(fd), packet, 0, sockaddr(to, p.index)) }); closed != nil {
		return closed
	}
	return err
}

// Receive waits for a packet, or until Close.
func (p *Plain) Receive(buffer []byte) (from netip.AddrPort, packet []byte, err error) {
	n, from, err := p.conn.ReadFromUDPAddrPort(buffer)
	return netip.AddrPortFrom(from.Addr().WithZone(""), from.Port()), buffer[:max(n, 0)], err
}

// Close closes the socket.
func (p *Plain) Close() error { return p.conn.Close() }
