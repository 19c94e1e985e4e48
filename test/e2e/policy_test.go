package e2e

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// sockopt sets an option on a socket before it connects or listens.
type sockopt func(fd int) error

func (set sockopt) control(_, _ string, raw syscall.RawConn) (err error) {
	if set == nil {
		return nil
	}
	return errors.Join(raw.Control(func(fd uintptr) { err = set(int(fd)) }), err)
}

// connectWith returns both ends of a TCP connection over IPv4.
func connectWith(from, to *node, atSender, atReceiver sockopt) (tx, rx net.Conn) {
	from.t.Helper()
	config, dialer := net.ListenConfig{Control: atReceiver.control}, net.Dialer{Timeout: patience, Control: atSender.control}
	config.SetMultipathTCP(false)
	listener := open(to, func() (net.Listener, error) { return config.Listen(context.Background(), "tcp4", to.v4+":0") })
	tx = open(from, func() (net.Conn, error) { return dialer.Dial("tcp4", listener.Addr().String()) })
	return tx, open(to, listener.Accept)
}

// carry sends size bytes, calls each before every read, and compares the hashes.
func carry(t *testing.T, tx, rx net.Conn, size int64, each func(received int64)) {
	t.Helper()
	limit := time.Now().Add(4 * patience)
	lab.Check(t, errors.Join(tx.SetDeadline(limit), rx.SetDeadline(limit)))
	sent, received, done := sha256.New(), sha256.New(), make(chan error, 1)
	go func() {
		_, err := io.CopyBuffer(io.MultiWriter(sent, tx), io.LimitReader(noise(2), size), make([]byte, units.MiB))
		done <- err
	}()
	for at := int64(0); at < size; at += units.MiB {
		each(at)
		_, err := io.CopyN(received, rx, min(units.MiB, size-at))
		lab.Check(t, err)
	}
	if lab.Check(t, <-done); !bytes.Equal(sent.Sum(nil), received.Sum(nil)) {
		t.Fatalf("sent hash %x, received %x", sent.Sum(nil), received.Sum(nil))
	}
}

func sendWindows(n *node) (sum int64) {
	n.t.Helper()
	for _, w := range numbers(n.t, `snd_wnd:(\d+)`, n.run("ss -tinH state established")) {
		sum += w
	}
	return sum
}

// sawNoTrouble requires that RC never ran short, and that Linux found no checksum or signature wrong.
func sawNoTrouble(from, to *node) {
	t := from.t
	t.Helper()
	if tx, rx := from.status().Counters, to.status().Counters; *rx.RNRNaksSent+tx.RNRRetryExceeded > 0 || tx.Reconnects > tx.RetryExceeded {
		t.Errorf("%d RNR NAKs; the sender has %+v", *rx.RNRNaksSent, tx)
	}
	const counters = "nstat -asz TcpInCsumErrors TcpExtTCPMD5Failure"
	for _, n := range numbers(t, `Tcp\w+ +(\d+)`, from.run(counters)) {
		if n != 0 {
			t.Errorf("the sender refused segments:\n%s", from.run(counters))
		}
	}
}

func TestClampKeepsLinuxWithinTheLimit(t *testing.T) {
	t.Parallel()
	need.Tools(t, "ss", "nstat")
	const limit = 32 * units.MiB
	a, b := jumbo.pair(t, "", "--srq-policy clamp --srq-memory 32MiB")
	a.run("ip route replace 198.51.100.0/24 dev ibcm0 congctl cubic")
	a.run("ip route replace 2001:db8:1b::/64 dev ibcm0 metric 1 congctl cubic")

	// One flow takes all that it can, and then 63 more start.
	first := startFlows(a, b, 1)
	first.resume()
	first.awaitReceived(256 * units.MiB)
	most, looks, clamped := sendWindows(a), 1, 0
	rest := startFlows(a, b, 63)
	for _, tx := range rest.senders {
		rest.sending.Go(func() { rest.pump(tx.Write, &rest.sent, &rest.paused) })
	}
	lab.Eventually(t, 4*patience, func() error {
		most, looks, clamped = max(most, sendWindows(a)), looks+1, max(clamped, b.status().SRQ.ClampedFlows)
		if got := rest.received.Load(); got < units.GiB || looks < 20 {
			return fmt.Errorf("%d bytes have arrived", got)
		}
		return nil
	})
	first.pause()
	rest.pause()
	t.Logf("in %d looks, snd_wnd added up to at most %s, and %d flows were clamped", looks, units.BytesSize(float64(most)), clamped)
	if most > limit || clamped < 32 {
		t.Error("want at most 32MiB, and most flows clamped")
	}
	lab.Eventually(t, patience, func() error {
		if sum, q := sendWindows(a), b.status().SRQ; sum != q.OpenWindowBytes {
			return fmt.Errorf("ss shows %d, and status %+v", sum, q)
		}
		return nil
	})
	contains(t, b.run(ipoibd("status")), "clamp: ", "flows held back")
	sawNoTrouble(a, b)
}

// tight has room for no more than the least window.
const tight = "--srq-policy clamp --srq-memory 128KiB"

func receiveBuffer(size int) sockopt {
	return func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, size) }
}

func tcpInfo(t *testing.T, c net.Conn) (info *unix.TCPInfo) {
	t.Helper()
	raw, err := c.(*net.TCPConn).SyscallConn()
	lab.Check(t, err)
	lab.Check(t, sockopt(func(fd int) (err error) {
		info, err = unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		return err
	}).control("", "", raw))
	return info
}

// The host's window closes and opens again, far above the one that the sender sees.
func TestClampedSlowReader(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", tight)
	tx, rx := connectWith(a, b, nil, receiveBuffer(units.MiB))
	const size = 32 * units.MiB
	carry(t, tx, rx, size, func(received int64) {
		lab.Eventually(t, patience, func() error {
			info := tcpInfo(t, tx)
			if info.Snd_wnd > 2*segment+16*units.KiB {
				t.Fatalf("the sender sees a window of %d", info.Snd_wnd)
			}
			if received%(8*units.MiB) == 0 && info.Snd_wnd >= info.Snd_mss {
				return fmt.Errorf("the window has not closed: %d", info.Snd_wnd)
			}
			return nil
		})
	})
}

func md5Key(peer string) sockopt {
	return func(fd int) error {
		sig := unix.TCPMD5Sig{Addr: unix.SockaddrStorage{Family: unix.AF_INET}}
		copy(sig.Addr.Data[2:], netip.MustParseAddr(peer).AsSlice())
		sig.Keylen = uint16(copy(sig.Key[:], "a test key"))
		return unix.SetsockoptTCPMD5Sig(fd, unix.IPPROTO_TCP, unix.TCP_MD5SIG, &sig)
	}
}

func TestClampLeavesSignedConnections(t *testing.T) {
	t.Parallel()
	need.Tools(t, "nstat")
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	lab.Check(t, err)
	if err := errors.Join(md5Key("192.0.2.1")(fd), unix.Close(fd)); err != nil {
		need.Missing(t, "a kernel with TCP_MD5SIG")
	}
	a, b := jumbo.pair(t, "", "--srq-policy clamp --srq-memory 1MiB")
	tx, rx := connectWith(a, b, md5Key(b.v4), func(fd int) error { return errors.Join(md5Key(a.v4)(fd), receiveBuffer(4*units.MiB)(fd)) })
	var widest uint32
	carry(t, tx, rx, 32*units.MiB, func(int64) { widest = max(widest, tcpInfo(t, tx).Snd_wnd) })
	if q := b.status().SRQ; widest <= units.MiB || q.ExcessBytes == 0 || q.ClampedFlows > 0 {
		t.Errorf("the sender saw at most %d; the receiver has %+v", widest, q)
	}
	contains(t, a.run("nstat -asz TcpExtTCPMD5Failure"), " 0 ")
}
