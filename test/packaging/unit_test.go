//go:build packaging

package packaging

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/app/traffic"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const patience = 30 * time.Second

// setting returns the value of a key in the packaged unit.
func setting(t *testing.T, root, key string) string {
	t.Helper()
	unit, err := os.ReadFile(root + unitPath)
	lab.Check(t, err)
	match := regexp.MustCompile(`(?m)^` + key + `=(.*)$`).FindSubmatch(unit)
	if match == nil {
		t.Fatalf("the unit has no %s", key)
	}
	return string(match[1])
}

func TestSystemdAcceptsTheUnit(t *testing.T) {
	need.Tools(t, "systemd-analyze")
	root := unpacked(t, runtime.GOARCH)
	// What an installed system has beside the package.
	run(t, "cp", "--recursive", "--no-clobber", "/lib/systemd/system", root+"/usr/lib/systemd")
	run(t, "install", "-D", "/bin/sh", root+"/bin/sh")
	if out := run(t, "systemd-analyze", "verify", "--man=no", "--root", root, "ipoibd.service"); out != "" {
		t.Errorf("systemd-analyze verify says:\n%s", out)
	}
	report := run(t, "systemd-analyze", "security", "--offline=yes", "--threshold=30", root+unitPath)
	t.Log(report[strings.LastIndex(report, "Overall"):])
}

// manager stands in for systemd, as far as a test can without installing.
type manager struct {
	*lab.Process
	t      *testing.T
	socket net.PacketConn
}

// startUnit runs the unit's command with the example config, as nobody with these capabilities and no others.
func startUnit(t *testing.T, h *host.Host, root, capabilities string) *manager {
	t.Helper()
	need.Tools(t, "unshare", "setpriv", "mount")
	socket, err := net.ListenPacket("unixgram", root+"/notify")
	lab.Check(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	lab.Check(t, os.Chmod(root+"/notify", 0o777))
	if held, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_RESOURCE, 0, 0, 0); held == 0 {
		capabilities = strings.ReplaceAll(capabilities, " CAP_SYS_RESOURCE", "") // a sandbox may have none to give
	}
	set := "-all" + strings.ReplaceAll(strings.ToLower(" "+capabilities), " cap_", ",+")
	// udev gives the TAP driver's file this mode.
	script := fmt.Sprintf(`mount -t tmpfs tmpfs /dev/net && mknod -m 666 /dev/net/tun c 10 200 &&
		NOTIFY_SOCKET=%s/notify WATCHDOG_USEC=400000 exec setpriv --reuid 65534 --regid 65534 --clear-groups --pdeathsig keep \
		--no-new-privs --inh-caps %[2]s --ambient-caps %[2]s --bounding-set %[2]s %s`,
		root, set, strings.NewReplacer(binaryPath, root+binaryPath, configPath, root+configPath).Replace(setting(t, root, "ExecStart")))
	return &manager{lab.Start(t, h, "unshare", "--mount", "--propagation", "private", "sh", "-c", script), t, socket}
}

// next returns the first line of the next notification, or "" if none comes in time.
func (m *manager) next(limit time.Duration) string {
	message := make([]byte, 256)
	_ = m.socket.SetDeadline(time.Now().Add(limit))
	n, _, _ := m.socket.ReadFrom(message)
	line, _, _ := strings.Cut(string(message[:max(n, 0)]), "\n")
	return line
}

// expect requires these notifications in order, with only the watchdog's between them.
func (m *manager) expect(states ...string) {
	m.t.Helper()
	for _, want := range states {
		got, end := m.next(patience), time.Now().Add(patience)
		for got != want && got == "WATCHDOG=1" && time.Now().Before(end) {
			got = m.next(patience)
		}
		if got != want {
			m.t.Fatalf("the daemon notified %q, want %s", got, want)
		}
	}
}

// network returns a host for the unit, and one with a daemon that runs as root.
func network(t *testing.T, root string) (own, peer *host.Host) {
	t.Helper()
	need.Root(t)
	need.Tools(t, "ip")
	pair, err := host.NewPair(9000, lab.Prefixes("192.0.2.1/24"), lab.Prefixes("192.0.2.2/24"))
	lab.Check(t, err)
	t.Cleanup(pair.Close)
	lab.Binary = root + binaryPath
	lab.Daemon(t, pair.B, "--device eth0 --addr 198.51.100.2/24")
	return pair.A, pair.B
}

// stream starts TCP from the peer to the unit's host. The result waits for 16 MiB more of it.
func stream(t *testing.T, own, peer *host.Host) (flows func()) {
	t.Helper()
	s, err := traffic.TCP{}.Open(t.Context(), peer, own, netip.MustParseAddr("198.51.100.1"))
	lab.Check(t, err)
	t.Cleanup(s.Abort)
	go s.Send(t.Context(), 1<<16)
	return func() {
		t.Helper()
		want := s.Received() + 16<<20
		lab.Eventually(t, patience, func() error {
			if lab.Check(t, s.Err()); s.Received() < want {
				return fmt.Errorf("%d of %d bytes have arrived", s.Received(), want)
			}
			return nil
		})
	}
}

func TestServiceFromBootToShutdown(t *testing.T) {
	root := unpacked(t, runtime.GOARCH)
	own, peer := network(t, root)

	// As before DHCP has answered: the device has only a link-local address.
	lab.Run(t, own, "ip addr replace fe80::1/64 dev eth0 nodad")
	lab.Run(t, own, "ip addr del 192.0.2.1/24 dev eth0")
	m := startUnit(t, own, root, setting(t, root, "AmbientCapabilities"))
	m.Await(t, patience, "gid=fe80::")
	m.expect("WATCHDOG=1", "WATCHDOG=1", "WATCHDOG=1", "WATCHDOG=1") // and no readiness
	lab.Run(t, own, "ip addr add 192.0.2.1/24 dev eth0")
	m.expect("READY=1")
	contains(t, lab.Run(t, own, "ip addr show ibcm0"), "LOWER_UP", "198.51.100.1/24")
	m.expect("WATCHDOG=1", "WATCHDOG=1")

	// Linux asks for CAP_NET_RAW before it gives a QP a Q_Key with the high bit set.
	var effective uint64
	_, line, _ := strings.Cut(lab.Run(t, own, fmt.Sprintf("cat /proc/%d/status", m.Cmd.Process.Pid)), "CapEff:")
	if _, err := fmt.Sscanf(line, "%x", &effective); err != nil || effective&(1<<unix.CAP_NET_RAW) == 0 {
		t.Errorf("the daemon has the capabilities %#x: %v", effective, err)
	}
	if ambient, bound := setting(t, root, "AmbientCapabilities"), setting(t, root, "CapabilityBoundingSet"); ambient != bound {
		t.Errorf("the unit grants %s, and allows %s", ambient, bound)
	}

	flows := stream(t, own, peer)
	flows()
	contains(t, lab.Run(t, own, lab.Binary+" status"), "192.0.2.1")
	contains(t, lab.Run(t, own, "cat /proc/sys/net/ipv6/conf/ibcm0/keep_addr_on_down"), "1")
	lab.Check(t, m.Cmd.Process.Signal(syscall.SIGHUP))
	m.expect("RELOADING=1", "READY=1")
	flows()
	lab.Check(t, m.Cmd.Process.Signal(syscall.SIGTERM))
	m.expect("STOPPING=1")
	lab.Check(t, m.Wait())
	if strings.Contains(m.Output(), "level=WARN") || strings.Contains(m.Output(), "level=ERROR") {
		t.Error("with the unit's capabilities it should miss nothing")
	}

	// The connection outlasts a restart. It is then older than the daemon, which calls for a census.
	for _, c := range []struct {
		capabilities string
		complaints   int
	}{{setting(t, root, "AmbientCapabilities"), 0}, {"CAP_NET_ADMIN", 1}, {"CAP_NET_ADMIN CAP_BPF", 1}, {"CAP_NET_ADMIN CAP_PERFMON", 1}} {
		lab.Check(t, os.Remove(root+"/notify"))
		m = startUnit(t, own, root, c.capabilities)
		m.expect("READY=1")
		flows()
		if c.complaints > 0 {
			m.Await(t, patience, "CAP_BPF and CAP_PERFMON")
		}
		flows()
		lab.Check(t, m.Stop(syscall.SIGTERM))
		if got := strings.Count(m.Output(), "socket census failed") + strings.Count(m.Output(), "no socket census"); got != c.complaints {
			t.Errorf("with %s it speaks of the census %d times, want %d", c.capabilities, got, c.complaints)
		}
	}
}
