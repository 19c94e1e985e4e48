package tuntap

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/sys/ifaddr"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/test/need"
)

var (
	hostMAC, peerMAC = packet.MAC{2, 0, 0, 0, 0, 1}, packet.MAC{2, 0, 0, 0, 0, 2}
	host4, peer4     = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	host6, peer6     = netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("2001:db8::2")
	hostLinkLocal    = netip.MustParseAddr("fe80::ff:fe00:1")
)

func config() Config {
	return Config{Name: "tap0", MAC: hostMAC, MTU: 65520, Addrs: []netip.Prefix{netip.PrefixFrom(host4, 24), netip.PrefixFrom(host6, 64)}}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newHost(t testing.TB) *host.Host {
	t.Helper()
	need.Root(t)
	need.Tools(t, "ip")
	h, err := host.New()
	must(t, err)
	t.Cleanup(h.Close)
	return h
}

func ip(t testing.TB, h *host.Host, args string) string {
	t.Helper()
	out, err := h.Run("ip", strings.Fields(args)...)
	must(t, err)
	return out
}

func open(t testing.TB, h *host.Host, c Config) (d *Device) {
	t.Helper()
	must(t, h.Do(func() (err error) { d, err = Open(c); return err }))
	t.Cleanup(func() { _ = d.Close() })
	return d
}

// refused checks that Open fails, after prepare has run on its thread, with one
// line that has all the words.
func refused(t *testing.T, h *host.Host, c Config, prepare func() error, words ...string) {
	t.Helper()
	var failure error
	must(t, h.Do(func() error {
		if prepare != nil {
			if err := prepare(); err != nil {
				return err
			}
		}
		var d *Device
		if d, failure = Open(c); failure == nil {
			_ = d.Close()
			return fmt.Errorf("opened %+v", c)
		}
		return nil
	}))
	for _, word := range words {
		if text := failure.Error(); !strings.Contains(text, word) || strings.Contains(text, "\n") {
			t.Errorf("%q is not one line with %q", text, word)
		}
	}
}

func exists(h *host.Host) bool {
	_, err := h.Netlink().LinkByName("tap0")
	return err == nil
}

func wantAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

func TestReadyWhenOpenReturnsAndGoneAtClose(t *testing.T) {
	h := newHost(t)
	d := open(t, h, config())
	for _, addr := range []netip.Addr{host4, host6, hostLinkLocal} {
		must(t, h.Do(func() error {
			local := &net.UDPAddr{IP: addr.AsSlice()}
			if addr.IsLinkLocalUnicast() {
				local.Zone = fmt.Sprint(d.Index())
			}
			conn, err := net.ListenUDP("udp", local)
			if err != nil {
				return err
			}
			return conn.Close()
		}))
	}
	shown := ip(t, h, "-d addr show tap0")
	wantAll(t, shown, "UP,LOWER_UP", "mtu 65520", hostMAC.String(), "192.0.2.1/24 brd 192.0.2.255", "vnet_hdr on", "numqueues 1 ", "persist off")
	if strings.Contains(shown, "tentative") || strings.Count(shown, "fe80:") != 1 {
		t.Errorf("want one link-local address and nothing tentative:\n%s", shown)
	}
	ip(t, h, "addr add 2001:db8::99/64 dev tap0")
	wantAll(t, ip(t, h, "addr show tap0 tentative"), "2001:db8::99")

	must(t, d.Close())
	if exists(h) {
		t.Error("the device outlived Close")
	}
}

func TestStaysDownWithoutAddresses(t *testing.T) {
	h := newHost(t)
	d := open(t, h, Config{Name: "tap0"})
	if err := d.Write(&Header{}, make([]byte, 50)); !errors.Is(err, ErrDown) {
		t.Errorf("Write: %v", err)
	}
}

func TestNeighborsAndAddressesOutlastFlaps(t *testing.T) {
	h := newHost(t)
	d := open(t, h, config())
	for _, peer := range []netip.Addr{peer4, peer6} {
		ip(t, h, fmt.Sprintf("neigh add %v lladdr %v dev tap0 nud reachable", peer, peerMAC))
	}
	must(t, d.SetCarrier(false))
	for !strings.Contains(ip(t, h, "link show tap0"), "state DOWN") {
		time.Sleep(10 * time.Millisecond)
	}
	must(t, d.SetCarrier(true))
	wantAll(t, ip(t, h, "neigh"), peer4.String(), peer6.String())
	ip(t, h, "link set tap0 down")
	ip(t, h, "link set tap0 up")
	wantAll(t, ip(t, h, "addr show tap0 -tentative"), "192.0.2.1/24", "2001:db8::1/64")
}

func TestPersistentDeviceIsTakenOverAndStays(t *testing.T) {
	for name, create := range map[string]string{"kept": "", "single queue": "tuntap add tap0 mode tap", "multi-queue": "tuntap add tap0 mode tap multi_queue pi"} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t), config()
			if c.Keep = create == ""; !c.Keep {
				ip(t, h, create)
			}
			d := open(t, h, c)
			ip(t, h, "route add 203.0.113.0/24 via 192.0.2.2")
			refused(t, h, c, nil, "in use", "stop that")
			echo(t, h, d, 100)
			must(t, d.Close())
			wantAll(t, ip(t, h, "addr show tap0"), "NO-CARRIER", "192.0.2.1/24", "2001:db8::1/64")

			again := open(t, h, config())
			if again.Index() != d.Index() {
				t.Errorf("index went from %d to %d", d.Index(), again.Index())
			}
			echo(t, h, again, 100)
			must(t, again.Close())
			wantAll(t, ip(t, h, "route"), "203.0.113.0/24")
		})
	}
}

func TestFormatOfTheLastUserIsReset(t *testing.T) {
	h := newHost(t)
	c := config()
	c.Keep = true
	d := open(t, h, c)
	must(t, unix.IoctlSetPointerInt(d.FD(), unix.TUNSETVNETHDRSZ, 12))
	must(t, unix.IoctlSetInt(d.FD(), unix.TUNSETOFFLOAD, unix.TUN_F_CSUM))
	must(t, d.Close())
	echo(t, h, open(t, h, c), 100)
}

func TestKilledProcess(t *testing.T) {
	const role = "TUNTAP_TEST_KEEP"
	if keep := os.Getenv(role); keep != "" {
		c := config()
		c.Keep = keep == "true"
		_, err := Open(c)
		must(t, err)
		must(t, unix.Kill(os.Getpid(), unix.SIGKILL))
	}
	for _, keep := range []bool{false, true} {
		h := newHost(t)
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), fmt.Sprint(role, "=", keep))
		must(t, h.Start(cmd))
		if err := cmd.Wait(); err == nil || err.Error() != "signal: killed" {
			t.Fatalf("child ended with %v", err)
		}
		if exists(h) != keep {
			t.Errorf("Keep is %v, but device exists is %v", keep, !keep)
		}
		echo(t, h, open(t, h, config()), 100)
	}
}

func TestFailedOpenLeavesTheHostAsItWas(t *testing.T) {
	h, c := newHost(t), config()
	c.Keep = true
	must(t, h.Sysctl("ipv6/conf/default/disable_ipv6", "1"))
	refused(t, h, c, nil, "IPv6 is switched off", "disable_ipv6")
	if exists(h) {
		t.Fatal("a device was left behind")
	}
	ip(t, h, "tuntap add tap0 mode tap multi_queue")
	ip(t, h, "addr add 198.51.100.1/24 dev tap0")
	before := ip(t, h, "addr show tap0")
	refused(t, h, c, nil, "IPv6 is switched off")
	if after := ip(t, h, "addr show tap0"); after != before {
		t.Errorf("before:\n%safter:\n%s", before, after)
	}
}

func dropCapabilities() error {
	var none [2]unix.CapUserData
	return unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
}

func hideCloneDevice() error { return mountOver(filepath.Dir(cloneDevice), "tmpfs") }

// mountOver gives the calling thread a mount namespace with a new file system at dir.
func mountOver(dir, kind string) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	return unix.Mount("none", dir, kind, 0, "")
}

func TestRefusalsNameCauseAndCure(t *testing.T) {
	h := newHost(t)
	for _, name := range []string{"", "sixteen-bytes-xx", "a b", "a/b", "a:1", "tap%d", "a\x00b", "a\nb", "..", "all"} {
		refused(t, h, Config{Name: name}, nil, "cannot name an interface")
	}
	for _, mtu := range []int{-1, 67, 65522} {
		refused(t, h, Config{Name: "tap0", MTU: mtu}, nil, "68 to 65521")
	}
	for _, prefix := range []netip.Prefix{{}, netip.MustParsePrefix("224.0.0.1/24"), netip.MustParsePrefix("::/64")} {
		refused(t, h, Config{Name: "tap0", Addrs: []netip.Prefix{prefix}}, nil, "use a unicast one")
	}
	refused(t, h, Config{Name: "tap0", MTU: 1020, Addrs: config().Addrs}, nil, "1280 or more")
	refused(t, h, Config{Name: "tap0", MAC: packet.Broadcast}, nil, "group's MAC")
	ip(t, h, "link add br0 type bridge")
	refused(t, h, Config{Name: "br0"}, nil, "bridge", "another name")
	ip(t, h, "tuntap add tun0 mode tun")
	refused(t, h, Config{Name: "tun0"}, nil, "type is tun", "another name")
	refused(t, h, config(), dropCapabilities, "not permitted", "CAP_NET_ADMIN")
	refused(t, h, config(), hideCloneDevice, "/dev/net/tun", "modprobe tun")
	if exists(h) {
		t.Error("a device was left behind")
	}
}

func TestOwnerOfPreparedDeviceNeedsNoPrivilege(t *testing.T) {
	h := newHost(t)
	ip(t, h, "tuntap add tap0 mode tap multi_queue user 0")
	must(t, open(t, h, config()).Close())
	var d *Device
	must(t, h.Do(func() (err error) {
		if err = dropCapabilities(); err == nil {
			d, err = Open(config())
		}
		return err
	}))
	defer func() { _ = d.Close() }()
	echo(t, h, d, 100)
}

func TestDescriptorIsOursAlone(t *testing.T) {
	h := newHost(t)
	descriptors := func() []string { all, _ := filepath.Glob("/proc/self/fdinfo/*"); return all }
	before := len(descriptors())
	d := open(t, h, config())
	if flags, _ := unix.FcntlInt(uintptr(d.FD()), unix.F_GETFD, 0); flags&unix.FD_CLOEXEC == 0 {
		t.Error("not close-on-exec")
	}
	if flags, _ := unix.FcntlInt(uintptr(d.FD()), unix.F_GETFL, 0); flags&unix.O_NONBLOCK == 0 {
		t.Error("blocking")
	}
	// An epoll set lists the inode and device of each file that it holds.
	inEpoll := func(fd int) bool {
		var stat unix.Stat_t
		must(t, unix.Fstat(fd, &stat))
		entry := fmt.Sprintf(" ino:%x sdev:%x\n", stat.Ino, unix.Major(stat.Dev)<<20|unix.Minor(stat.Dev))
		return slices.ContainsFunc(descriptors(), func(path string) bool {
			info, _ := os.ReadFile(path)
			return strings.Contains(string(info), entry)
		})
	}
	if !inEpoll(int(d.watcher.sockets[0].Fd())) {
		t.Error("cannot see even the watcher in Go's poller")
	}
	if inEpoll(d.FD()) {
		t.Error("the queue is in Go's poller")
	}
	must(t, d.Close())
	if after := len(descriptors()); after > before {
		t.Errorf("%d descriptors before, %d after", before, after)
	}
}

func TestNeighbors(t *testing.T) {
	h, c := newHost(t), config()
	second := netip.MustParsePrefix("198.51.100.1/24")
	c.Addrs = append(c.Addrs, second)
	d := open(t, h, c)
	want := []Neighbor{
		{peer4, host4},
		{netip.MustParseAddr("198.51.100.7"), second.Addr()},
		{peer6, host6},
		{netip.MustParseAddr("2001:db8:ffff::2"), hostLinkLocal},
		{netip.MustParseAddr("fe80::2"), hostLinkLocal},
	}
	for _, n := range want {
		ip(t, h, fmt.Sprintf("neigh add %v lladdr %v dev tap0 nud stale", n.IP, peerMAC))
	}
	ip(t, h, "neigh add 192.0.2.3 lladdr 02:00:00:00:00:03 dev tap0")
	ip(t, h, "link add br0 type bridge")
	ip(t, h, fmt.Sprintf("neigh add 192.0.2.4 lladdr %v dev br0", peerMAC))

	got, err := d.Neighbors(peerMAC)
	must(t, err)
	slices.SortFunc(got, func(a, b Neighbor) int { return a.IP.Compare(b.IP) })
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}

	link := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: d.Index()}}
	must(t, errors.Join(ifaddr.Delete(h.Netlink(), link, c.Addrs[0]), ifaddr.Delete(h.Netlink(), link, second)))
	ip(t, h, "neigh replace 192.0.2.3 lladdr 02:00:00:00:00:03 dev tap0")
	got, err = d.Neighbors(packet.MAC{2, 0, 0, 0, 0, 3})
	must(t, err)
	if len(got) != 1 || got[0].Source != netip.IPv4Unspecified() {
		t.Errorf("with no IPv4 address: %v", got)
	}
}
