package ibv

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// paravirtual are the drivers of RoCE devices that a hypervisor provides. Nothing
// in them says that the guest's network interface loses a UDP port to them.
var paravirtual = []string{"erdma", "mana", "vmw_pvrdma"}

// CheckUDPPort returns an error, with the cure, if a card takes the RoCEv2 packets
// for e in hardware. A socket could be bound there, but would hear nothing.
func CheckUDPPort(e underlay.Endpoint) error { return thisHost.checkUDPPort(e) }

// checkUDPPort goes by the GID tables, in which Linux puts the addresses of a
// card's interface and of every VLAN, bond or bridge above it, while RoCE is on.
func (h host) checkUDPPort(e underlay.Endpoint) error {
	for _, p := range h.ports() {
		if p.LinkLayer != verbs.Ethernet || !h.isHardware(p) {
			continue
		}
		p.GIDs = h.port(p).gids()
		at := slices.IndexFunc(p.GIDs, func(g GIDEntry) bool { return g.RoCEv2 && g.NetDevice == e.Name && g.GID.Addr() == e.Addr })
		if at < 0 {
			continue
		}
		flags := "--device " + p.Name()
		if usual, _ := chooseGID(p, nil, interfaceAddrs); usual != p.GIDs[at] {
			flags += fmt.Sprint(" --gid-index ", p.GIDs[at].Index)
		}
		return fmt.Errorf("%s takes UDP port %d of %v on %s in hardware, so the embedded engine would hear nothing: use %s, or turn the card's RoCE off",
			p.Device, roce.UDPPort, e.Addr, e.Name, flags)
	}
	return nil
}

// isHardware is false for rxe and siw too, which work through the kernel's own sockets.
func (h host) isHardware(p PortInfo) bool {
	driver, err := os.Readlink(string(h.class("infiniband", p.Device, "device", "driver")))
	return err == nil && !h.isRXE(p) && !slices.Contains(paravirtual, filepath.Base(driver))
}
