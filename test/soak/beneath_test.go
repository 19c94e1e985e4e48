//go:build soak

package soak

import (
	"fmt"
	"os/exec"
	"strings"

	"github.com/ipoibd/ipoibd/test/lab"
)

const jumbo = 9000

// underlay is a host's device "lan", which stands on its eth0 as a VLAN does. Faults change it for good.
type underlay struct {
	mtu      int
	moved    bool // to its other address
	enslaved bool // to the bridge "under"
}

func (n *node) outer() string {
	if n.moved {
		return fmt.Sprintf("192.0.2.%d", 20+n.id)
	}
	return fmt.Sprintf("192.0.2.%d", n.id)
}

// beneath names the link that has the address.
func (n *node) beneath() string {
	if n.enslaved {
		return "under"
	}
	return "lan"
}

func (n *node) outerMAC() string { return fmt.Sprintf("02:00:00:02:00:%02x", n.id) }

// plug makes the device.
func (n *node) plug() {
	n.ip("link add lan link eth0 address " + n.outerMAC() + " type macvlan")
	n.arrange()
}

// arrange gives it its MTU, its master and its address.
func (n *node) arrange() {
	master := "nomaster"
	if n.enslaved {
		master = "master under"
	}
	n.ip(fmt.Sprintf("link set lan mtu %d %s up", n.mtu, master), fmt.Sprintf("addr replace %s/24 dev %s", n.outer(), n.beneath()))
}

// ip runs commands of that program, in one process.
func (n *node) ip(commands ...string) {
	n.t.Helper()
	var out strings.Builder
	cmd := exec.Command("ip", "-batch", "-")
	cmd.Stdin, cmd.Stderr = strings.NewReader(strings.Join(commands, "\n")+"\n"), &out
	lab.Check(n.t, n.Start(cmd))
	if err := cmd.Wait(); err != nil {
		n.t.Fatalf("%s: %q: %s", n.name, commands, &out)
	}
}
