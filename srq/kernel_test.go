package srq

import (
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/need"
)

// The ledger watches Linux's own TCP, and must arrive at the windows that the senders see.
func TestLedgerAgreesWithLinux(t *testing.T) {
	need.Root(t)
	need.Tools(t, "ss")
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	pair, err := host.NewPair(65520,
		[]netip.Prefix{netip.MustParsePrefix("192.0.2.1/24"), netip.MustParsePrefix("2001:db8::1/64")},
		[]netip.Prefix{netip.MustParsePrefix("192.0.2.2/24"), netip.MustParsePrefix("2001:db8::2/64")})
	check(err)
	defer pair.Close()

	var tap int
	check(pair.A.Do(func() (err error) {
		all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
		tap, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, int(all))
		return err
	}))
	defer func() { _ = unix.Close(tap) }()
	check(unix.SetsockoptInt(tap, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 128<<20))

	r := plainRig(t)
	packet := make([]byte, 2*SlotSize)
	watch := func() Stats {
		for {
			n, from, err := unix.Recvfrom(tap, packet, 0)
			switch {
			case err != nil:
				return r.Stats()
			case from.(*unix.SockaddrLinklayer).Pkttype == unix.PACKET_OUTGOING:
				r.out(packet[:n])
			default:
				r.in(packet[:n])
			}
		}
	}

	// A receives on all eight: over both families, and as both caller and callee.
	var receivers, senders []*net.TCPConn
	for n := range 8 {
		callee, caller, ip := pair.A, pair.B, []string{"192.0.2.1", "2001:db8::1", "192.0.2.2", "2001:db8::2"}[n%4]
		if n%4 >= 2 {
			callee, caller = caller, callee
		}
		var l *net.TCPListener
		var a, b *net.TCPConn
		check(callee.Do(func() (err error) { l, err = net.ListenTCP("tcp", &net.TCPAddr{IP: net.ParseIP(ip)}); return err }))
		check(caller.Do(func() (err error) { b, err = net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr)); return err }))
		a, err = l.AcceptTCP()
		check(err)
		check(l.Close())
		if callee != pair.A {
			a, b = b, a
		}
		receivers, senders = append(receivers, a), append(senders, b)
		go func() { _, _ = b.Write(make([]byte, 8<<20)) }()
		_, err = io.CopyN(io.Discard, a, 8<<20)
		check(err)
		watch()
	}

	agree := func(flows int) {
		t.Helper()
		for end := time.Now().Add(10 * time.Second); ; time.Sleep(20 * time.Millisecond) {
			info, err := pair.B.Run("ss", "-tin", "state", "established")
			check(err)
			var want int64
			for _, m := range regexp.MustCompile(`snd_wnd:(\d+)`).FindAllStringSubmatch(info, -1) {
				window, _ := strconv.ParseInt(m[1], 10, 64)
				want += window
			}
			s := watch()
			if s.OpenWindowBytes == want && s.Flows == flows && int64(s.Posted-s.Floor)*SlotSize >= want {
				t.Logf("%+v", s)
				return
			}
			if time.Now().After(end) {
				t.Fatalf("got %+v, want %d flows and %d bytes:\n%s", s, flows, want, info)
			}
		}
	}
	agree(8)
	for _, c := range senders[:4] {
		check(c.CloseWrite())
	}
	agree(8)
	for n := 4; n < 8; n++ {
		check(senders[n].SetLinger(0)) // ends with a reset
	}
	for n := range 8 {
		check(senders[n].Close())
		check(receivers[n].Close())
	}
	agree(0)
	r.expect(0, 0)
}
