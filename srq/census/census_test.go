package census

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/test/need"
)

func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

// rig is two hosts whose window scales differ, and a census.
type rig struct {
	*host.Pair
	census *Census
}

func newRig(t *testing.T) rig {
	need.Root(t)
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err != nil {
		need.Missing(t, "a kernel with BTF")
	}
	c := must(Open())(t)
	t.Cleanup(func() { _ = c.Close() })
	pair := must(host.NewPair(9000,
		[]netip.Prefix{netip.MustParsePrefix("192.0.2.1/24"), netip.MustParsePrefix("2001:db8::1/64")},
		[]netip.Prefix{netip.MustParsePrefix("192.0.2.2/24"), netip.MustParsePrefix("2001:db8::2/64")}))(t)
	t.Cleanup(pair.Close)
	if err := pair.A.Sysctl("ipv4/tcp_rmem", "4096 131072 268435456"); err != nil {
		t.Fatal(err)
	}
	return rig{pair, c}
}

func inside[T any](t *testing.T, h *host.Host, f func() (T, error)) (v T) {
	t.Helper()
	if err := h.Do(func() (err error) { v, err = f(); return err }); err != nil {
		t.Fatal(err)
	}
	return v
}

func (r rig) listen(t *testing.T, network string) net.Listener {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	l := inside(t, r.A, func() (net.Listener, error) { return config.Listen(t.Context(), network, ":0") })
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// connect returns the ends, in A and in B, of a new connection.
func (r rig) connect(t *testing.T, l net.Listener, addr string) (a, b *net.TCPConn) {
	to := &net.TCPAddr{IP: net.ParseIP(addr), Port: l.Addr().(*net.TCPAddr).Port}
	b = inside(t, r.B, func() (*net.TCPConn, error) { return net.DialTCP("tcp", nil, to) })
	a = must(l.Accept())(t).(*net.TCPConn)
	t.Cleanup(func() { _, _ = a.Close(), b.Close() })
	return a, b
}

func (r rig) only(t *testing.T) srq.Socket {
	t.Helper()
	sockets := inside(t, r.A, r.census.Take)
	if len(sockets) != 1 {
		t.Fatalf("census is %+v, want one socket", sockets)
	}
	return sockets[0]
}

// eventually waits for ACKs that the kernel has delayed.
func eventually(t *testing.T, what string, f func() bool) {
	t.Helper()
	for end := time.Now().Add(10 * time.Second); !f(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func TestCensusAgreesWithTheSender(t *testing.T) {
	need.Tools(t, "ss")
	for _, tc := range []struct {
		name, network, addr string
		mss                 uint16
	}{
		{"IPv4", "tcp4", "192.0.2.1", 8960},
		{"IPv6", "tcp6", "2001:db8::1", 8940},
		{"IPv4 on an IPv6 socket", "tcp", "192.0.2.1", 8960},
	} {
		t.Run(tc.name, func(t *testing.T) {
			r := newRig(t)
			a, b := r.connect(t, r.listen(t, tc.network), tc.addr)
			before := r.only(t)

			const size = 8 << 20
			go func() { _, _ = b.Write(make([]byte, size)) }()
			must(io.CopyN(io.Discard, a, size))(t)

			var info string
			field := func(name string) int {
				m := regexp.MustCompile(`\b` + name + `:(\d+)`).FindStringSubmatch(info)
				if m == nil {
					t.Fatalf("ss shows no %s: %s", name, info)
				}
				return must(strconv.Atoi(m[1]))(t)
			}
			eventually(t, "all is acknowledged, and the window is the sender's snd_wnd", func() bool {
				info = must(r.B.Run("ss", "-tin"))(t)
				s := r.only(t)
				return field("bytes_acked") == size+1 && int(s.Edge-s.Next) == field("snd_wnd")
			})

			got := r.only(t)
			want := srq.Socket{
				Local: netip.MustParseAddrPort(b.RemoteAddr().String()), Remote: netip.MustParseAddrPort(b.LocalAddr().String()),
				Next: before.Next + size, Edge: got.Edge, Scale: uint8(field("wscale")), MSS: got.MSS,
			}
			if got != want {
				t.Errorf("got  %+v\nwant %+v", got, want)
			}
			// Linux takes the timestamp option off its own MSS, and not off the peer's.
			if got.MSS != tc.mss-12 || int(got.MSS) != field("mss") {
				t.Errorf("MSS is %d, want %d; the sender's is %d", got.MSS, tc.mss-12, field("mss"))
			}
		})
	}
}

func TestCensusFollowsAClose(t *testing.T) {
	r := newRig(t)
	a, b := r.connect(t, r.listen(t, "tcp"), "192.0.2.1")
	open := r.only(t)
	if err := b.CloseWrite(); err != nil {
		t.Fatal(err)
	}
	must(io.ReadAll(a))(t)
	if s := r.only(t); open.PeerClosed || !s.PeerClosed || s.Next != open.Next+1 {
		t.Errorf("before the FIN %+v, after it %+v", open, s)
	}
	if s := inside(t, r.B, r.census.Take); len(s) != 1 || s[0].PeerClosed || s[0].Local != open.Remote {
		t.Errorf("the end that sent the FIN is %+v", s)
	}
	_ = a.Close()
	eventually(t, "neither the listener nor TIME-WAIT is listed", func() bool {
		return len(inside(t, r.A, r.census.Take))+len(inside(t, r.B, r.census.Take)) == 0
	})
}

func TestCensusLongerThanOneRead(t *testing.T) {
	r := newRig(t)
	l := r.listen(t, "tcp")
	want := map[netip.AddrPort]bool{}
	for range 1000 {
		_, b := r.connect(t, l, "192.0.2.1")
		want[netip.MustParseAddrPort(b.LocalAddr().String())] = true
	}
	start := time.Now()
	sockets := inside(t, r.A, r.census.Take)
	t.Logf("%d sockets in %v", len(sockets), time.Since(start))
	for _, s := range sockets {
		if !want[s.Remote] {
			t.Fatalf("%+v is unknown, or listed twice", s)
		}
		delete(want, s.Remote)
	}
	if len(want) > 0 {
		t.Errorf("%d sockets are missing", len(want))
	}
}

func TestOpenWithoutPrivilege(t *testing.T) {
	need.Root(t)
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked: the thread ends with the goroutine
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		err := unix.Capset(&header, &new([2]unix.CapUserData)[0])
		if err == nil {
			_, err = Open()
		}
		result <- err
	}()
	err := <-result
	if !errors.Is(err, os.ErrPermission) || !strings.Contains(err.Error(), "CAP_BPF") || strings.Contains(err.Error(), "\n") {
		t.Errorf("got %v, want one line that names the capabilities", err)
	}
}
