package underlay

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

// Plain is a UDP socket on any port, whose packets have the IP headers that an
// ICRC assumes. One goroutine may receive while another sends.
type Plain struct {
	conn     *net.UDPConn
	endpoint Endpoint
	self     netip.AddrPort

	mu sync.Mutex // against Close
	// sender has the same port. It is apart because Go's poller would take its timestamps for errors.
	sender    *socket
	neighbors neighbors
	single    single
}

// ListenPlain opens a port of e, or any free one for 0, in the calling thread's
// namespace. Its error wraps EADDRINUSE if the port is taken.
func ListenPlain(e Endpoint, port uint16) (*Plain, error) {
	s, err := openSocket(e, e.Addr, unicastBuffer, func(s *socket) error { return s.bindFirst(port) })
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(s.fd), e.Name)
	defer func() { _ = file.Close() }()
	conn, err := net.FilePacketConn(file)
	if err != nil {
		return nil, fmt.Errorf("use a UDP socket on %s: %w", e.Name, err)
	}
	p := &Plain{conn: conn.(*net.UDPConn), endpoint: e}
	p.self = netip.AddrPortFrom(e.Addr, conn.LocalAddr().(*net.UDPAddr).AddrPort().Port())
	p.neighbors.init(e.Addr)
	p.sender, err = openSocket(e, e.Addr, unicastBuffer, func(s *socket) error { return s.bindNext(p.self.Port()) })
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return p, nil
}

// Self returns what the socket is bound to.
func (p *Plain) Self() netip.AddrPort { return p.self }

// Send never waits: it fails if the socket is full, and with EHOSTUNREACH for a host that is absent. The packet is not empty.
func (p *Plain) Send(to netip.AddrPort, class roce.Class, packet []byte) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.sender == nil {
		return net.ErrClosed
	}
	p.sender.setClass(class)
	return p.single.send(p.sender, &p.endpoint, &p.neighbors, to, packet)
}

// Receive waits for a packet, or until Close.
func (p *Plain) Receive(buffer []byte) (from netip.AddrPort, packet []byte, err error) {
	n, from, err := p.conn.ReadFromUDPAddrPort(buffer)
	return netip.AddrPortFrom(from.Addr().WithZone(""), from.Port()), buffer[:max(n, 0)], err
}

// Close closes the socket.
func (p *Plain) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	err := p.conn.Close()
	if p.sender != nil {
		err, p.sender = errors.Join(err, p.sender.close()), nil
	}
	return err
}
