package traffic

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/ipoibd/ipoibd/internal/app/host"
)

// udpBuffer lets a socket hold what a stalled receiver delivers all at once, as far as net.core.rmem_max allows.
const udpBuffer = 4 << 20

// ConnectUDP returns a UDP socket on each of two hosts, connected to each other.
func ConnectUDP(from, to *host.Host, fromAddr, toAddr netip.Addr) (near, far *net.UDPConn, err error) {
	// Each is to be told the other's port, so that is chosen beforehand.
	port := uint16(firstPort + nextPort.Add(1)%ports)
	a, b := net.UDPAddrFromAddrPort(netip.AddrPortFrom(fromAddr, port)), net.UDPAddrFromAddrPort(netip.AddrPortFrom(toAddr, port))
	if near, err = dialUDP(from, a, b); err != nil {
		return nil, nil, err
	}
	if far, err = dialUDP(to, b, a); err != nil {
		return nil, nil, errors.Join(err, near.Close())
	}
	return near, far, nil
}

const firstPort, ports = 10000, 20000

var nextPort atomic.Uint32

func dialUDP(h *host.Host, local, remote *net.UDPAddr) (c *net.UDPConn, err error) {
	if err = h.Do(func() error {
		c, err = net.DialUDP("udp4", local, remote)
		return err
	}); err == nil {
		_ = c.SetReadBuffer(udpBuffer) // the kernel takes any size, and grants what it will
	}
	return c, err
}

// Flood is a UDP socket whose far end reads all that comes.
type Flood struct {
	tx, rx   *net.UDPConn
	received atomic.Int64
}

// OpenFlood makes a flood from one host to another.
func OpenFlood(from, to *host.Host, fromAddr, toAddr netip.Addr) (*Flood, error) {
	tx, rx, err := ConnectUDP(from, to, fromAddr, toAddr)
	if err != nil {
		return nil, err
	}
	f := &Flood{tx: tx, rx: rx}
	go func() {
		for block := make([]byte, 1<<16); ; {
			n, err := rx.Read(block)
			if errors.Is(err, net.ErrClosed) {
				return
			}
			f.received.Add(int64(n))
		}
	}()
	return f, nil
}

// Send writes datagrams of size bytes as fast as the kernel takes them, until ctx ends.
func (f *Flood) Send(ctx context.Context, size int) {
	_ = f.tx.SetWriteDeadline(time.Time{})
	defer context.AfterFunc(ctx, func() { _ = f.tx.SetWriteDeadline(time.Now()) })() // a full link makes a write wait
	for ctx.Err() == nil {
		_, _ = f.tx.Write(zeros[:size]) // a flood does not care
	}
}

// Received returns how many bytes the far end has read.
func (f *Flood) Received() int64 { return f.received.Load() }

// Abort closes the sockets.
func (f *Flood) Abort() { _, _ = f.tx.Close(), f.rx.Close() }
