package speed

import (
	"bufio"
	"bytes"
	"crypto/ecdh"
	"fmt"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/host"
	"github.com/ipoibd/ipoibd/test/lab"
)

// The addresses of the two sides.
var (
	underlay = [2]string{"192.0.2.1", "192.0.2.2"}
	overlay  = [2]string{"198.51.100.1", "198.51.100.2"}
)

// path is a way to join two hosts.
type path struct {
	name   string
	target string
	start  func(b *testing.B, h *host.Host, side int)
}

// paths ends with the socat relay and ipoibd.
var paths = []path{
	{"veth alone", underlay[1], func(*testing.B, *host.Host, int) {}},
	{"kernel VXLAN", overlay[1], func(b *testing.B, h *host.Host, side int) {
		lab.Run(b, h, "ip link add vx0 type vxlan id 1 dstport 4789 dev eth0 remote "+underlay[1-side])
		raise(b, h, "vx0", 8950, side)
	}},
	{"wireguard-go", overlay[1], startWireGuard},
	{"socat relay", overlay[1], func(b *testing.B, h *host.Host, side int) {
		lab.Start(b, h, "socat", "-b", "65536", "TUN,tun-name=tap0,tun-type=tap,iff-no-pi",
			fmt.Sprintf("UDP-DATAGRAM:%s:5000,bind=:5000,rcvbuf=4194304,sndbuf=4194304", underlay[1-side]))
		raise(b, h, "tap0", 65000, side)
	}},
	{"ipoibd", overlay[1], func(b *testing.B, h *host.Host, side int) {
		lab.Daemon(b, h, "--device eth0 --addr "+overlay[side]+"/24")
	}},
}

// raise waits for a device, and brings it up with its side's address.
func raise(b *testing.B, h *host.Host, device string, mtu, side int) {
	lab.Eventually(b, time.Minute, func() error {
		_, err := h.Netlink().LinkByName(device)
		return err
	})
	lab.Run(b, h, fmt.Sprintf("ip link set %s mtu %d up", device, mtu))
	lab.Run(b, h, fmt.Sprintf("ip address add %s/24 dev %s", overlay[side], device))
}

func startWireGuard(b *testing.B, h *host.Host, side int) {
	key := func(side int) *ecdh.PrivateKey {
		k, err := ecdh.X25519().NewPrivateKey(bytes.Repeat([]byte{byte(8 + 8*side)}, 32))
		lab.Check(b, err)
		return k
	}
	// Its control socket is a file named after the device, which it removes at SIGTERM.
	device := fmt.Sprintf("wg%d-%d", os.Getpid(), side)
	daemon := lab.Start(b, h, "wireguard", "--foreground", device)
	b.Cleanup(func() { _ = daemon.Stop(syscall.SIGTERM) })
	var control net.Conn
	lab.Eventually(b, time.Minute, func() (err error) {
		control, err = net.Dial("unix", "/var/run/wireguard/"+device+".sock")
		return err
	})
	defer func() { _ = control.Close() }()
	_, err := fmt.Fprintf(control, "set=1\nprivate_key=%x\nlisten_port=51820\npublic_key=%x\nendpoint=%s:51820\nallowed_ip=0.0.0.0/0\n\n",
		key(side).Bytes(), key(1-side).PublicKey().Bytes(), underlay[1-side])
	lab.Check(b, err)
	if answer, err := bufio.NewReader(control).ReadString('\n'); answer != "errno=0\n" {
		b.Fatalf("wireguard-go answers %q (%v)", answer, err)
	}
	raise(b, h, device, 8920, side)
}
