package doctor_test

import (
	"errors"
	"net"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestMain(m *testing.M) { lab.Main(m) }

// A user is the words that go before the binary.
type user []string

// withTUN gives a command a /dev/net of its own, whose tun has a mode, or is missing.
func withTUN(mode string, command string) user {
	script := "mount -t tmpfs none /dev/net && "
	if mode != "" {
		script += "mknod -m " + mode + " /dev/net/tun c 10 200 && "
	}
	return user{"unshare", "--mount", "sh", "-c", script + "exec " + command + ` "$@"`, "sh"}
}

const asNobody = "setpriv --reuid 65534 --regid 65534 --clear-groups"

var (
	root   user
	nobody = withTUN("666", asNobody)
)

func (u user) start(t *testing.T, h *host.Host, args ...string) *lab.Process {
	t.Helper()
	words := slices.Concat(u, []string{lab.Binary}, args)
	return lab.Start(t, h, words[0], words[1:]...)
}

// doctor returns the command's output, with single spaces, and whether it found the host ready.
func (u user) doctor(t *testing.T, h *host.Host, args ...string) (string, bool) {
	t.Helper()
	p := u.start(t, h, append([]string{"doctor"}, args...)...)
	err := p.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); err != nil && (!ok || exit.ExitCode() != 1) {
		t.Fatal(err)
	}
	return regexp.MustCompile(" +").ReplaceAllString(p.Output(), " "), err == nil
}

// runs reports whether the daemon gets ready, rather than ending or waiting.
func (u user) runs(t *testing.T, h *host.Host, device string) bool {
	t.Helper()
	p := u.start(t, h, "run", "--device", device)
	ready := func() bool { return strings.Contains(p.Output(), "msg=ready") }
	lab.Eventually(t, time.Minute, func() error {
		if p.Ended() || ready() || strings.Contains(p.Output(), "waiting for the device") {
			return nil
		}
		return errors.New("run has neither started nor ended")
	})
	_ = p.Stop(syscall.SIGTERM)
	return ready()
}

func newPair(t *testing.T) *host.Pair {
	t.Helper()
	need.Root(t)
	need.Tools(t, "ip", "unshare", "setpriv", "mount")
	pair, err := host.NewPair(9000, lab.Prefixes("192.0.2.1/24", "2001:db8::1/64"), nil)
	lab.Check(t, err)
	t.Cleanup(pair.Close)
	return pair
}

func TestVerdictAgreesWithRun(t *testing.T) {
	do := func(command string) func(*testing.T, *host.Pair) {
		return func(t *testing.T, p *host.Pair) { lab.Run(t, p.A, command) }
	}
	for _, tc := range []struct {
		name    string
		user    user
		prepare func(*testing.T, *host.Pair)
		device  string
		ready   bool
		says    string
	}{
		{"root", root, nil, "eth0", true, "ok MTU: path MTU 4096"},
		{"spaces around the name", root, nil, " eth0\r\n", true, "ok Address: 192.0.2.1 on eth0"},
		{"an IPv6 address", root, nil, "2001:DB8::1", true, "ok Address: 2001:db8::1 on eth0"},
		{"loopback", root, nil, "lo", true, "ok Address: 127.0.0.1 on lo"},
		{"another host's address", root, nil, "192.0.2.9", false, "FAIL Address: no interface here has"},
		{"an unknown interface", root, nil, "eth9", false, "one of lo,"},
		{"an unknown port", root, nil, "absent_0:1", false, `FAIL Port: no RDMA port "absent_0:1"`},
		{"link down", root, do("ip link set eth0 down"), "eth0", false, "ip link set eth0 up"},
		{"no address", root, do("ip addr flush dev eth0"), "eth0", false, "ip addr add"},
		{"the least MTU", root, do("ip link set eth0 mtu 336"), "eth0", true, "warn MTU: path MTU 256"},
		{"less than that", root, do("ip link set eth0 mtu 335"), "eth0", false, "at least 336"},
		{"no carrier", root, func(t *testing.T, p *host.Pair) { lab.Run(t, p.B, "ip link set eth0 down") }, "eth0", true, "warn Carrier"},
		{"a daemon has the UDP port on another address", root, func(t *testing.T, p *host.Pair) { lab.Daemon(t, p.A, "first --device eth0") }, "2001:db8::1", true, "ok Running: first on eth0"},
		{"another program has it", root, func(t *testing.T, p *host.Pair) {
			var conn net.PacketConn
			lab.Check(t, p.A.Do(func() (err error) { conn, err = net.ListenPacket("udp4", ":4791"); return err }))
			t.Cleanup(func() { _ = conn.Close() })
		}, "eth0", false, "ss -ulpn"},
		{"a port of a bridge", root, func(t *testing.T, p *host.Pair) {
			for _, command := range []string{"link add br0 up type bridge", "addr flush dev eth0", "link set eth0 master br0", "addr add 192.0.2.1/24 dev br0"} {
				lab.Run(t, p.A, "ip "+command)
			}
		}, "eth0", true, "ok Address: 192.0.2.1 on br0"},
		{"no TAP driver", withTUN("", ""), nil, "eth0", false, "modprobe tun"},
		{"nobody", nobody, nil, "eth0", false, "FAIL Rights"},
		{"nobody with CAP_NET_ADMIN", withTUN("666", asNobody+" --inh-caps +net_admin --ambient-caps +net_admin"), nil, "eth0", true, "warn eBPF"},
		{"the same, but the driver is root's", withTUN("600", asNobody+" --inh-caps +net_admin --ambient-caps +net_admin"), nil, "eth0", false, "mode 0666"},
		{"root of a user namespace that does not own the network", withTUN("666", "unshare --map-root-user"), nil, "eth0", false, "FAIL Rights"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			pair := newPair(t)
			if tc.prepare != nil {
				tc.prepare(t, pair)
			}
			out, ready := tc.user.doctor(t, pair.A, tc.device)
			if runs := tc.user.runs(t, pair.A, tc.device); ready != tc.ready || runs != tc.ready || !strings.Contains(out, tc.says) {
				t.Errorf("ready: the doctor says %v and run %v; want %v, and the words %q", ready, runs, tc.ready, tc.says)
			}
		})
	}
}

func TestCureForOwnTAPWorks(t *testing.T) {
	h := newPair(t).A
	lab.Run(t, h, "ip tuntap add ibcm0 mode tap user 65534")
	out, ready := nobody.doctor(t, h, "eth0")
	cure := regexp.MustCompile("warn Own TAP: .*`(.*)`").FindStringSubmatch(out)
	if !ready || cure == nil || !nobody.runs(t, h, "eth0") {
		t.Fatal("a TAP with a small MTU must draw a warning, and work")
	}
	lab.Run(t, h, cure[1])
	if out, ready := nobody.doctor(t, h, "eth0"); !ready || strings.Contains(out, "warn Own TAP") || !nobody.runs(t, h, "eth0") {
		t.Error("the cure must satisfy both commands")
	}
}

func TestWithoutDevice(t *testing.T) {
	h := newPair(t).A
	lab.Run(t, h, "ip link add spare type bridge")
	lab.Run(t, h, "ip link add member master spare type veth peer name far")
	lab.Daemon(t, h, "--device lo --addr 198.51.100.1/24")
	out, ready := root.doctor(t, h)
	if !ready || !strings.Contains(out, "spare is down") || !strings.HasSuffix(out, " eth0.\n") {
		t.Error("one good device is enough, and the others' faults are shown")
	}
	for _, name := range []string{"lo", "member", "ibcm0"} {
		if strings.Contains(out, "\n"+name+" (") {
			t.Errorf("%s is no candidate", name)
		}
	}

	// RDMA ports show in every namespace, so the rest needs a machine without any.
	if strings.Contains(out, "(RDMA port)") {
		return
	}
	lab.Run(t, h, "ip link set eth0 down")
	if _, ready := root.doctor(t, h); ready {
		t.Error("no device is up")
	}
	bare, err := host.New()
	lab.Check(t, err)
	defer bare.Close()
	if _, ready := root.doctor(t, bare); ready {
		t.Error("loopback reaches no other host")
	}
}

func TestARPFilterBesideKernelIPoIB(t *testing.T) {
	h := newPair(t).A
	need.Tools(t, "nft")
	// A TUN can take any link type, which makes one that looks like the kernel's ib0.
	lab.Check(t, h.Do(func() error {
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		t.Cleanup(func() { _ = unix.Close(fd) })
		request, _ := unix.NewIfreq("ib0.8001")
		request.SetUint16(unix.IFF_TUN)
		return errors.Join(unix.IoctlIfreq(fd, unix.TUNSETIFF, request), unix.IoctlSetInt(fd, unix.TUNSETLINK, unix.ARPHRD_INFINIBAND))
	}))
	if out, ready := root.doctor(t, h, "eth0"); !ready || !strings.Contains(out, "ok Kernel IPoIB: the ARP filter loads") {
		t.Error("want a ready host, whose filter loads")
	}
	if out, _ := nobody.doctor(t, h, "eth0"); !strings.Contains(out, "no right to filter ARP") {
		t.Error("want the cure for a user without rights")
	}
	if left := lab.Run(t, h, "nft list ruleset"); left != "" {
		t.Errorf("left behind:\n%s", left)
	}
}

func TestChangesAndSendsNothing(t *testing.T) {
	h := newPair(t).A
	lab.Check(t, h.Sysctl("ipv6/conf/eth0/disable_ipv6", "1")) // or the kernel itself would send
	state := func() string {
		return lab.Run(t, h, "ip addr") + lab.Run(t, h, "ip maddr") + lab.Run(t, h, "grep -E ^(Ip|Udp): /proc/net/snmp")
	}
	before := state()
	if _, ready := root.doctor(t, h); !ready {
		t.Fatal("the host is not ready")
	}
	if after := state(); after != before {
		t.Errorf("before:\n%s\nafter:\n%s", before, after)
	}
	// Indexes are not reused, so an interface that came and went would leave a gap.
	index := func(name string) int {
		lab.Run(t, h, "ip link add "+name+" type bridge")
		link, err := h.Netlink().LinkByName(name)
		lab.Check(t, err)
		return link.Attrs().Index
	}
	first := index("first")
	root.doctor(t, h)
	if second := index("second"); second != first+1 {
		t.Errorf("%d interfaces were made", second-first-1)
	}
}
