package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// The stock DHCP programs. None reads or writes the machine's own settings or leases.

// dhcpFile writes a file that lasts as long as the test.
func dhcpFile(t *testing.T, text string) string {
	t.Helper()
	name := filepath.Join(t.TempDir(), "dhcp")
	lab.Check(t, os.WriteFile(name, []byte(text), 0o755))
	return name
}

// dhcpProgram starts a command, which is split at spaces.
func (n *node) dhcpProgram(format string, args ...any) *lab.Process {
	n.t.Helper()
	words := strings.Fields(fmt.Sprintf(format, args...))
	need.Tools(n.t, words[0])
	return lab.Start(n.t, n.Host, words[0], words[1:]...)
}

// dhcpBoxed starts a program whose paths are fixed, with empty directories in their
// place, after the shell commands of setup. Its processes all end with the test.
func (n *node) dhcpBoxed(setup, command string) *lab.Process {
	n.t.Helper()
	need.Tools(n.t, "unshare", "mount", strings.Fields(command)[0])
	script := dhcpFile(n.t, "mount -t tmpfs none /run\nmount -t tmpfs none /var/lib\nmount -r -t sysfs none /sys\n"+setup+"\n"+command+"\nexit\n")
	return n.dhcpProgram("unshare --uts --pid --mount-proc --kill-child sh -e %s", script)
}

// dhcpServer starts a server on dev, with leases from .100 to .199 of the /24
// network subnet. They are to be renewed after 3 s, and rebound after 4 s.
type dhcpServer func(n *node, dev, subnet string) *lab.Process

func (n *node) dnsmasq(flags string) *lab.Process {
	n.t.Helper()
	p := n.dhcpProgram("dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --leasefile-ro --log-facility=- %s", flags)
	p.Await(n.t, patience, "DHCP")
	return p
}

func serveByDnsmasq(n *node, _, subnet string) *lab.Process {
	return n.dnsmasq(fmt.Sprintf("--dhcp-range=%[1]s.100,%[1]s.199,255.255.255.0,2m -O option:T1,3 -O option:T2,4", subnet))
}

func serveByISC(n *node, dev, subnet string) *lab.Process {
	config := dhcpFile(n.t, fmt.Sprintf(`ping-check false; option dhcp-renewal-time 3; option dhcp-rebinding-time 4;
		subnet %[1]s.0 netmask 255.255.255.0 { range %[1]s.100 %[1]s.199; }`, subnet))
	p := n.dhcpProgram("dhcpd -d --no-pid -cf %s -lf %s %s", config, dhcpFile(n.t, ""), dev)
	p.Await(n.t, patience, "Server starting service")
	return p
}

func serveByKea(n *node, dev, subnet string) *lab.Process {
	config := dhcpFile(n.t, fmt.Sprintf(`{"Dhcp4": {"interfaces-config": {"interfaces": [%q]}, "renew-timer": 3, "rebind-timer": 4,
		"lease-database": {"type": "memfile", "persist": false},
		"loggers": [{"name": "kea-dhcp4", "severity": "INFO", "output_options": [{"output": "stderr"}]}],
		"subnet4": [{"id": 1, "subnet": "%[2]s.0/24", "pools": [{"pool": "%[2]s.100-%[2]s.199"}]}]}}`, dev, subnet))
	p := n.dhcpBoxed("mkdir /run/kea /run/lock /run/lock/kea", "kea-dhcp4 -c "+config)
	p.Await(n.t, patience, "DHCP4_STARTED")
	return p
}

// dhclient runs ISC's client with these lines of dhclient.conf. Its arguments end with the device.
func (n *node) dhclient(config, args string) *lab.Process {
	n.t.Helper()
	return n.dhclientWith(dhcpFile(n.t, ""), config, args)
}

func (n *node) dhclientWith(leases, config, args string) *lab.Process {
	n.t.Helper()
	script := dhcpFile(n.t, `#!/bin/sh
		case $reason in
		BOUND) ip addr replace $new_ip_address/24 dev $interface
			[ -z "$new_routers" ] || ip route replace default via $new_routers ;;
		BOUND6) ip addr replace $new_ip6_address/64 dev $interface nodad ;;
		esac
		echo "event $reason $new_ip_address $new_root_path"`)
	config = dhcpFile(n.t, "initial-interval 1; backoff-cutoff 1;\n"+config)
	return n.dhcpProgram("dhclient -d -v --no-pid -sf %s -cf %s -lf %s %s", script, config, leases, args)
}

func (n *node) udhcpc(dev, flags string) *lab.Process {
	n.t.Helper()
	script := dhcpFile(n.t, `#!/bin/sh
		case $1 in
		bound) ip addr replace $ip/24 dev $interface ;;
		deconfig) ip -4 addr flush dev $interface ;;
		esac
		echo "event $1 $ip"`)
	return n.dhcpProgram("busybox udhcpc -f -t 0 -T 1 -A 1 -s %s -i %s %s", script, dev, flags)
}

func (n *node) dhcpcd(dev string) *lab.Process {
	n.t.Helper()
	config := dhcpFile(n.t, "duid\nipv4only\nnodev\nnodelay\nnoarp\nnoipv4ll\n")
	return n.dhcpBoxed("mkdir /var/lib/dhcpcd", fmt.Sprintf("dhcpcd --nobackground --debug --script /bin/true --config %s %s", config, dev))
}

func (n *node) networkd(dev string) *lab.Process {
	n.t.Helper()
	config := dhcpFile(n.t, "[Match]\nName="+dev+"\n[Network]\nDHCP=ipv4\n[DHCPv4]\nUseHostname=no\n")
	return n.dhcpBoxed(fmt.Sprintf(`mount -t tmpfs none /etc/systemd
		mkdir -p /run/systemd/network
		install -m 644 %s /run/systemd/network/00.network
		echo 0123456789abcdef0123456789abcdef >/run/id
		mount --bind /run/id /etc/machine-id
		export SYSTEMD_LOG_TARGET=console`, config), "/lib/systemd/systemd-networkd")
}

// awaitLease waits until dev has an address that starts with prefix, and returns it.
func (n *node) awaitLease(dev, prefix string) string {
	n.t.Helper()
	command := "ip -brief addr show dev " + dev
	n.awaitOutput(command, " "+prefix)
	return regexp.MustCompile(" (" + regexp.QuoteMeta(prefix) + `[^/]*)/`).FindStringSubmatch(n.run(command))[1]
}

// startBare runs the node's daemon with its link up, but without an address.
func (n *node) startBare() *node {
	n.t.Helper()
	n.daemon = lab.Daemon(n.t, n.Host, "--device eth0")
	n.run("ip link set ibcm0 up")
	return n
}

// dhcpNeighbor returns a new host whose eth0 has mac, if that is given. It is
// a macvlan on n's link, or at the other end of the new veth of that name.
func (n *node) dhcpNeighbor(kind, link, mac string) *node {
	n.t.Helper()
	h, err := host.New()
	lab.Check(n.t, err)
	n.t.Cleanup(h.Close)
	other := &node{Host: h, t: n.t}
	lab.Check(n.t, h.Sysctl("ipv6/conf/default/accept_dad", "0"))
	ns := open(other, func() (*os.File, error) { return os.Open("/proc/thread-self/ns/net") })
	attrs := netlink.NewLinkAttrs()
	if kind == "veth" {
		attrs.Name = link
		veth := netlink.NewVeth(attrs)
		veth.PeerName, veth.PeerNamespace = host.Device, netlink.NsFd(ns.Fd())
		lab.Check(n.t, n.Netlink().LinkAdd(veth))
		n.run("ip link set " + link + " up")
	} else {
		parent, err := n.Netlink().LinkByName(link)
		lab.Check(n.t, err)
		attrs.Name, attrs.ParentIndex, attrs.Namespace = host.Device, parent.Attrs().Index, netlink.NsFd(ns.Fd())
		lab.Check(n.t, n.Netlink().LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: netlink.MACVLAN_MODE_BRIDGE}))
	}
	if mac != "" {
		other.run("ip link set eth0 address " + mac)
	}
	other.run("ip link set eth0 up")
	return other
}

// hostIdentifier is the client identifier that docs/guide/containers.md gives for a host on RoCE over IPv4.
func (n *node) hostIdentifier() string {
	return "ff:00:00:ff:ff:00:03:00:20:00:00:00:00:00:00:00:00:00:00:ff:ff:" + net.HardwareAddr(netip.MustParseAddr(n.outer).AsSlice()).String()
}

// guestIdentifier is the one that it gives for a guest.
func guestIdentifier(mac string) string { return "ff:00:00:ff:ff:00:03:00:01:" + mac }

// requireIPoIBForm has tshark judge all DHCP in a capture, which must hold these types of message.
func requireIPoIBForm(t *testing.T, c *capture, types ...int) {
	t.Helper()
	const kind, ciaddr, flag = "dhcp.option.dhcp", "dhcp.ip.client", "dhcp.flags.bc"
	// A client that reads from a raw socket may draw "port unreachable", which quotes the reply as its host saw it.
	const messages = "dhcp && !icmp"
	seen := map[string]int{}
	for _, r := range c.decode(t, messages, kind, ciaddr, flag, "dhcp.type", "dhcp.hw.len", "dhcp.client_id.iaid", "_ws.malformed") {
		seen[r[kind]]++
		if r["dhcp.hw.len"] != "0" || r["_ws.malformed"] != "" {
			t.Errorf("has a hardware address, or is malformed: %v", r)
		}
		const decline = "4"
		if r["dhcp.type"] == "1" && (r["dhcp.client_id.iaid"] != "0000ffff" || r.isSet(flag) != (r[ciaddr] == "0.0.0.0" && r[kind] != decline)) {
			t.Errorf("a request with the wrong identifier or flag: %v", r)
		}
	}
	const zeros = "00:00:00:00:00:00:00:00:00:00:00:00:00:00:00:00"
	if others := c.decode(t, messages+" && !(dhcp.hw.type == 32 && dhcp[1] == 20 && dhcp[28:16] == "+zeros+")", "frame.number", kind); len(others) > 0 {
		t.Errorf("not of hardware type 32 with a zero chaddr: %v", others)
	}
	t.Logf("messages of hardware type 32, by type: %v", seen)
	for _, want := range types {
		if seen[strconv.Itoa(want)] == 0 {
			t.Errorf("no message of type %d", want)
		}
	}
}
