// Package rig puts guests that run Linux's own RDMA stack, and plain hosts, on
// one Ethernet, and runs commands on either kind in the same way.
//
// A guest takes seconds to boot, so all the tests of a package share the guests.
// They run one after another, and each leaves a guest as it found it.
package rig

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// Patience bounds a wait for what must happen, under emulation on a busy machine.
const Patience = 2 * time.Minute

const (
	linkMTU = 4200 // room for a path MTU of 4096
	// guestLife ends a guest whose tests have hung.
	guestLife = "3600"
)

// Entries of a guest's GID table.
const (
	GIDv4 = 1
	GIDv6 = 2
)

var shared struct {
	network  *host.Network
	console  *Machine // where guests are reached from
	machines int
	guests   []*Machine
	cable    *Cable
	rigs     []*exec.Cmd
}

// Main is for TestMain. It calls run, which runs the tests, and then ends the guests.
func Main(run func()) {
	playRole()
	run()
	for _, rig := range shared.rigs {
		_ = rig.Process.Signal(syscall.SIGTERM)
		_ = rig.Wait()
	}
}

// Machine is a guest or a host. Its eth0 has both addresses.
type Machine struct {
	IPv4, IPv6 netip.Addr
	// Host is the machine itself or, for a guest, the host that controls it.
	Host  *host.Host
	guest bool
}

func newMachine(t testing.TB) *Machine {
	t.Helper()
	if shared.machines++; shared.machines > 254 {
		t.Fatal("the network has no address left: repeat the command, rather than use -count")
	}
	return &Machine{
		IPv4: netip.AddrFrom4([4]byte{192, 0, 2, byte(shared.machines)}),
		IPv6: netip.MustParseAddr(fmt.Sprintf("2001:db8::%d", shared.machines)),
	}
}

func (m *Machine) prefixes() []netip.Prefix {
	return []netip.Prefix{netip.PrefixFrom(m.IPv4, 24), netip.PrefixFrom(m.IPv6, 64)}
}

// Switch returns the host that holds the bridge, where traffic can be captured or filtered.
func Switch(t testing.TB) *Machine {
	t.Helper()
	if shared.network == nil {
		need.Root(t)
		network, err := host.NewNetwork(linkMTU)
		lab.Check(t, err)
		shared.network = network
		shared.console = addHost(t)
	}
	return &Machine{Host: shared.network.Switch}
}

func addHost(t testing.TB) (m *Machine) {
	t.Helper()
	m = newMachine(t)
	h, err := shared.network.AddHost(m.prefixes()...)
	lab.Check(t, err)
	m.Host = h
	return m
}

// Host returns a host that lasts for the test, at addresses that no guest has seen.
func Host(t testing.TB) *Machine {
	t.Helper()
	Switch(t)
	m := addHost(t)
	t.Cleanup(m.Host.Close)
	return m
}

// Guest returns the first guest. Its RDMA device is rxe0, and ib_cm is loaded.
func Guest(t testing.TB) *Machine {
	t.Helper()
	return guests(t, 1)[0]
}

// Guests returns the first guest and a second.
func Guests(t testing.TB) (a, b *Machine) {
	t.Helper()
	both := guests(t, 2)
	return both[0], both[1]
}

// SmallGuest boots a further guest like the first, with so much memory.
func SmallGuest(t testing.TB, mib int) *Machine {
	t.Helper()
	Switch(t)
	need.Tools(t, "qemu-system-x86_64")
	t.Setenv("VM_MEMORY", fmt.Sprint(mib, "M"))
	guest, await := boot(t, "rxe-vm")
	await()
	return guest
}

func guests(t testing.TB, n int) []*Machine {
	t.Helper()
	Switch(t)
	need.Tools(t, "qemu-system-x86_64")
	for len(shared.guests) < n {
		guest, await := boot(t, "rxe-vm")
		await()
		shared.guests = append(shared.guests, guest)
	}
	return shared.guests
}

// boot starts a guest by one of the scripts in test/rigs. The guest takes commands once await has returned.
func boot(t testing.TB, script string, options ...string) (m *Machine, await func()) {
	t.Helper()
	m, sw := newMachine(t), &Machine{Host: shared.network.Switch}
	m.Host, m.guest = shared.console.Host, true
	tap := fmt.Sprintf("tap%d", shared.machines)
	sw.Run(t, "ip tuntap add %s mode tap && ip link set %[1]s mtu %d master %s up", tap, linkMTU, host.Bridge)

	_, source, _, _ := runtime.Caller(0)
	script = filepath.Join(filepath.Dir(source), "..", "..", "rigs", script)
	// The switch's namespace cannot download a kernel.
	if out, err := exec.Command(script, "--prepare").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}

	addrs := m.prefixes()
	rig := exec.Command(script, append(options,
		"--tap", tap, "--addr", addrs[0].String(), "--addr", addrs[1].String(), "--timeout", guestLife,
		"--", self(t), agentRole)...)
	rig.Stderr = os.Stderr
	rig.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM} // so that it can end QEMU
	out, err := rig.StdoutPipe()
	lab.Check(t, err)
	lab.Check(t, sw.Host.Start(rig))
	shared.rigs = append(shared.rigs, rig)
	return m, func() {
		t.Helper()
		if _, err := fmt.Fscanln(out, new(string)); err != nil {
			t.Fatalf("the guest did not start: %v", rig.Wait())
		}
	}
}

func self(t testing.TB) string {
	t.Helper()
	path, err := os.Executable()
	lab.Check(t, err)
	return path
}

// Start starts a shell command, which is formatted as by Printf. In a guest, it
// can be stopped by SIGINT, SIGTERM and [Kill].
func (m *Machine) Start(t testing.TB, format string, args ...any) *lab.Process {
	t.Helper()
	command := fmt.Sprintf(format, args...)
	if !m.guest {
		return lab.Start(t, m.Host, "sh", "-c", command)
	}
	p := lab.Start(t, m.Host, self(t), proxyRole, m.IPv4.String(), command)
	t.Cleanup(func() { _ = p.Stop(Kill) }) // the next test needs what it holds
	return p
}

// Try runs a shell command, and returns what it wrote to both its outputs.
func (m *Machine) Try(t testing.TB, format string, args ...any) (string, error) {
	t.Helper()
	command := fmt.Sprintf(format, args...)
	if !m.guest {
		return m.Host.Run("sh", "-c", command)
	}
	return m.Host.Run(self(t), proxyRole, m.IPv4.String(), command)
}

// Run is Try for a command that must succeed.
func (m *Machine) Run(t testing.TB, format string, args ...any) string {
	t.Helper()
	out, err := m.Try(t, format, args...)
	lab.Check(t, err)
	return out
}

// Finish waits for a program to end well, and returns its output.
func Finish(t testing.TB, p *lab.Process) string {
	t.Helper()
	lab.Eventually(t, Patience, func() error {
		if !p.Ended() {
			return fmt.Errorf("%v has not ended", p.Cmd.Args)
		}
		return nil
	})
	lab.Check(t, p.Wait())
	return p.Output()
}

// SendFile sends size random bytes by TCP to an address of another machine, and compares their digest there.
func (m *Machine) SendFile(t testing.TB, to *Machine, addr netip.Addr, size int) {
	t.Helper()
	need.Tools(t, "socat")
	data := make([]byte, size)
	_, _ = rand.Read(data)
	// A guest sees the host's files, but keeps what it has seen of a name.
	path := filepath.Join(filepath.Dir(lab.Binary), rand.Text())
	lab.Check(t, os.WriteFile(path, data, 0o644))
	defer func() { _ = os.Remove(path) }()

	receiver := to.Start(t, "socat -b 262144 -u TCP6-LISTEN:5001,ipv6only=0,reuseaddr - | sha256sum")
	Finish(t, m.Start(t, "socat -b 262144 -u OPEN:%s TCP:%v,retry=1000,interval=0.1", path, netip.AddrPortFrom(addr, 5001)))
	want := sha256.Sum256(data)
	if got := Finish(t, receiver); !strings.HasPrefix(got, hex.EncodeToString(want[:])) {
		t.Fatalf("sent %x, and got %s", want, got)
	}
}

// Dial connects a host to a TCP port, as soon as that listens.
func (m *Machine) Dial(t testing.TB, addr netip.Addr, port uint16) (conn net.Conn) {
	t.Helper()
	lab.Eventually(t, Patience, func() error {
		return m.Host.Do(func() (err error) {
			conn, err = net.DialTimeout("tcp", netip.AddrPortFrom(addr, port).String(), Patience)
			return err
		})
	})
	t.Cleanup(func() { _ = conn.Close() })
	lab.Check(t, conn.SetDeadline(time.Now().Add(Patience)))
	return conn
}
