package e2e

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/test/lab"
)

// open makes a socket in a node, which is closed when the test ends.
func open[S io.Closer](n *node, f func() (S, error)) (socket S) {
	n.t.Helper()
	lab.Check(n.t, n.Do(func() (err error) {
		socket, err = f()
		return err
	}))
	n.t.Cleanup(func() { _ = socket.Close() })
	return socket
}

func (n *node) dial(network, address string) net.Conn {
	n.t.Helper()
	return open(n, func() (net.Conn, error) { return net.DialTimeout(network, address, patience) })
}

// connect returns both ends of a TCP connection to addr, which is to's.
func connect(from, to *node, addr string) (tx, rx net.Conn) {
	from.t.Helper()
	listener := open(to, func() (net.Listener, error) { return net.Listen("tcp", net.JoinHostPort(addr, "0")) })
	tx = from.dial("tcp", listener.Addr().String())
	return tx, open(to, listener.Accept)
}

// noise returns an endless stream that follows from seed.
func noise(seed byte) io.Reader { return rand.NewChaCha8([32]byte{seed}) }

// transfer sends size bytes by TCP to addr, which is to's, and compares their hashes.
func transfer(from, to *node, addr string, size int64) {
	t := from.t
	t.Helper()
	tx, rx := connect(from, to, addr)
	began := time.Now()
	limit := began.Add(patience + time.Duration(size/units.MiB)*time.Second/4)
	lab.Check(t, errors.Join(tx.SetDeadline(limit), rx.SetDeadline(limit)))

	sent, received, done := sha256.New(), sha256.New(), make(chan error, 1)
	go func() {
		_, err := io.CopyBuffer(io.MultiWriter(sent, tx), io.LimitReader(noise(1), size), make([]byte, units.MiB))
		done <- errors.Join(err, tx.Close())
	}()
	n, err := io.Copy(received, rx)
	lab.Check(t, errors.Join(err, <-done))
	if n != size || !bytes.Equal(sent.Sum(nil), received.Sum(nil)) {
		t.Fatalf("sent %d bytes with hash %x, received %d with %x", size, sent.Sum(nil), n, received.Sum(nil))
	}
	t.Logf("%s to %s in %v, with the same hash", units.BytesSize(float64(size)), addr, time.Since(began).Round(time.Millisecond))
}

// member is a UDP socket that has joined a group on ibcm0. It hears broadcasts to its port too.
func (n *node) member(group netip.AddrPort) *net.UDPConn {
	n.t.Helper()
	return open(n, func() (*net.UDPConn, error) {
		ibcm0, err := net.InterfaceByName("ibcm0")
		if err != nil {
			return nil, err
		}
		return net.ListenMulticastUDP("udp", ibcm0, net.UDPAddrFromAddrPort(group))
	})
}

// spread sends a datagram of each size to dst, and requires that each is the next
// that every receiver gets. So a duplicate of any but the last one fails.
func spread(t *testing.T, sender *net.UDPConn, dst netip.AddrPort, receivers []*net.UDPConn, sizes ...int) {
	t.Helper()
	got := make([]byte, 1<<16)
	for i, size := range sizes {
		want := make([]byte, size)
		_, _ = noise(byte(i)).Read(want)
		_, err := sender.WriteToUDPAddrPort(want, dst)
		lab.Check(t, err)
		for _, r := range receivers {
			lab.Check(t, r.SetDeadline(time.Now().Add(patience)))
			n, err := r.Read(got)
			if err != nil || !bytes.Equal(got[:n], want) {
				t.Fatalf("datagram %d, of %d bytes to %v: got %d other bytes (%v)", i, size, dst, n, err)
			}
		}
	}
}
