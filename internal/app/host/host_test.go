package host

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/need"
)

func addrsOf(i int) []netip.Prefix {
	return []netip.Prefix{
		netip.MustParsePrefix(fmt.Sprintf("192.0.2.%d/24", i)),
		netip.MustParsePrefix(fmt.Sprintf("2001:db8::%d/64", i)),
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newHost(t *testing.T) *Host {
	t.Helper()
	need.Root(t)
	h, err := New()
	must(t, err)
	t.Cleanup(h.Close)
	return h
}

// sendOnce passes one datagram. Its deadline is short of the second after which a
// lost ARP request or solicitation would be repeated.
func sendOnce(t *testing.T, from, to *Host, dst netip.Addr, size int) {
	t.Helper()
	var in, out *net.UDPConn
	must(t, to.Do(func() (err error) {
		addr := net.UDPAddrFromAddrPort(netip.AddrPortFrom(dst, 7))
		in, err = net.ListenUDP("udp", addr)
		return err
	}))
	defer func() { _ = in.Close() }()
	must(t, from.Do(func() (err error) {
		out, err = net.DialUDP("udp", nil, in.LocalAddr().(*net.UDPAddr))
		return err
	}))
	defer func() { _ = out.Close() }()
	_, err := out.Write(make([]byte, size))
	must(t, err)
	must(t, in.SetReadDeadline(time.Now().Add(900*time.Millisecond)))
	if n, err := in.Read(make([]byte, size+1)); n != size {
		t.Fatalf("%v got %d of %d bytes: %v", dst, n, size, err)
	}
}

func TestNetworkCarriesTheFirstPacket(t *testing.T) {
	need.Root(t)
	n, err := NewNetwork(9000)
	must(t, err)
	defer n.Close()
	first, err := n.AddHost(addrsOf(1)...)
	must(t, err)
	for i := 2; i <= 4; i++ {
		h, err := n.AddHost(addrsOf(i)...)
		must(t, err)
		for _, prefix := range addrsOf(i) {
			sendOnce(t, first, h, prefix.Addr(), 8900)
		}
		port, err := n.Switch.Netlink().LinkByName(n.Port(h))
		must(t, err)
		if mtu := port.Attrs().MTU; mtu != 9000 {
			t.Errorf("port has MTU %d", mtu)
		}
	}
}

func TestPairCarriesTheFirstPacket(t *testing.T) {
	need.Root(t)
	p, err := NewPair(1500, addrsOf(1), addrsOf(2))
	must(t, err)
	defer p.Close()
	for _, prefix := range addrsOf(2) {
		sendOnce(t, p.A, p.B, prefix.Addr(), 1400)
	}
	sendOnce(t, p.A, p.A, netip.IPv6Loopback(), 1)
}

func TestBadMTUIsRefused(t *testing.T) {
	need.Root(t)
	if _, err := NewPair(1, nil, nil); err == nil || !strings.Contains(err.Error(), "MTU 1") {
		t.Errorf("got %v", err)
	}
}

// namespaces returns the network namespace of each thread of this process.
func namespaces() []string {
	paths, _ := filepath.Glob("/proc/self/task/*/ns/net")
	var all []string
	for _, path := range paths {
		if ns, err := os.Readlink(path); err == nil {
			all = append(all, ns)
		}
	}
	return all
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(10 * time.Second); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never true: %s", what)
		}
	}
}

func TestNoThreadStaysInside(t *testing.T) {
	outside, err := os.Readlink("/proc/self/ns/net")
	must(t, err)
	h := newHost(t)
	var wg sync.WaitGroup
	for range 200 {
		wg.Go(func() {
			err := h.Do(func() error {
				thread, _ := os.Readlink("/proc/thread-self/ns/net")
				process, _ := os.Readlink("/proc/self/ns/net")
				if thread == outside || process != outside {
					return fmt.Errorf("thread is in %s and process in %s, which began in %s", thread, process, outside)
				}
				return nil
			})
			if err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if h.Do(func() error { runtime.Goexit(); return nil }) == nil {
		t.Error("Goexit passed for success")
	}
	h.Close()
	eventually(t, "all threads are outside", func() bool {
		return !slices.ContainsFunc(namespaces(), func(ns string) bool { return ns != outside })
	})
	if err := h.Do(func() error { return nil }); !errors.Is(err, ErrClosed) {
		t.Errorf("Do after Close: %v", err)
	}
}

func TestCommandLivesInsideUntilClose(t *testing.T) {
	need.Tools(t, "sleep", "readlink")
	h := newHost(t)
	cmd := exec.Command("sleep", "60")
	must(t, h.Do(func() error { return h.Start(cmd) })) // from a thread that ends at once
	inside, err := h.Run("readlink", "/proc/self/ns/net")
	must(t, err)
	got, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", cmd.Process.Pid))
	must(t, err)
	if outside, _ := os.Readlink("/proc/self/ns/net"); got == outside || got != strings.TrimSpace(inside) {
		t.Errorf("command is in %s, the host is %s", got, inside)
	}
	h.Close()
	if err := cmd.Wait(); err == nil || err.Error() != "signal: killed" {
		t.Errorf("command ended with %v", err)
	}
}

func TestCommandDiesWithItsParent(t *testing.T) {
	const parentRole = "HOST_TEST_PARENT"
	need.Tools(t, "sleep")
	h := newHost(t)
	if os.Getenv(parentRole) != "" {
		cmd := exec.Command("sleep", "60")
		must(t, h.Start(cmd))
		fmt.Println(cmd.Process.Pid)
		must(t, cmd.Wait())
		return
	}
	parent := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	parent.Env = append(os.Environ(), parentRole+"=1")
	out, err := parent.StdoutPipe()
	must(t, err)
	must(t, h.Start(parent))
	pid, err := bufio.NewReader(out).ReadString('\n')
	must(t, err)
	ns := "/proc/" + strings.TrimSpace(pid) + "/ns/net"
	_, err = os.Readlink(ns)
	must(t, err)
	must(t, parent.Process.Kill())
	_ = parent.Wait()
	eventually(t, "the command is gone", func() bool { _, err := os.Readlink(ns); return err != nil })
}
