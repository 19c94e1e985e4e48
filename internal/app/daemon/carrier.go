package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

var errDeviceGone = errors.New("is gone: start again when it is back")

// links is what an interface remembers of its underlay. The interface's lock guards it.
type links struct {
	fault   string // why the underlay gives no carrier, or empty
	dropped uint64 // the kernel's count of frames, as the carrier went
}

// watchUnderlay opens the underlay's watcher, which detach closes. It comes before the
// attachment has its iface, and may still change a.made, from which the TAP is opened.
func (a *attachment) watchUnderlay() (err error) {
	info := a.port.info
	a.made.Speed = a.speed
	if info.NetDevice == 0 {
		a.made.NoCarrier = info.LinkLayer == verbs.InfiniBand // the datapath gives it, once it has joined
		return nil
	}
	addr := info.GID.Addr()
	if info.Provider != verbs.Soft && addr.Is6() && addr.IsLinkLocalUnicast() {
		addr = netip.Addr{} // a card makes that GID of its MAC, address or no
	}
	if a.underlay, err = tuntap.WatchUnderlay(info.NetDevice, addr); err != nil {
		return err
	}
	link, err := a.underlay.Next()
	a.made.NoCarrier = a.fault(link) != ""
	return err
}

// fault returns why an underlay cannot carry the interface, or nothing.
func (a *attachment) fault(link tuntap.Link) string {
	switch {
	case !link.Up:
		return link.Name + " is down"
	case !link.Carrier:
		return link.Name + " has no carrier"
	case link.Unaddressed:
		return fmt.Sprintf("%s has lost the address %v: give it back, or start again", link.Name, a.port.info.GID.Addr())
	}
	return ""
}

// followUnderlay gives the TAP the carrier and the speed of the network beneath it, and
// ends the port if that is deleted. It runs until the underlay's watcher is closed.
func (a *attachment) followUnderlay(datagramMTU int) {
	const headers = 4 + 80 // IPoIB's, and what Linux reserves for RoCE's
	needs := datagramMTU + headers
	changed := func(was, link tuntap.Link) bool {
		if link.Deleted {
			a.port.fail(fmt.Errorf("%s %w", cmp.Or(was.Name, a.port.info.Name), errDeviceGone))
			return false
		}
		if link.MTU < needs && was.MTU >= needs {
			a.log.Error("the device's MTU has fallen, so large packets are lost: raise it, or start again", "device", link.Name, "mtu", link.MTU, "needs", needs)
		}
		if err := a.tap.SetSpeed(link.Speed); err != nil {
			a.log.Debug("ethtool will not show the device's speed", "reason", err)
		}
		return a.showCarrier(link) == nil // or else the TAP is gone
	}
	if changed(tuntap.Link{}, a.underlay.Last()) {
		a.follow(a.underlay, changed)
	}
}

func (a *attachment) showCarrier(link tuntap.Link) error {
	fault := a.fault(link)
	dropped, _ := a.tap.Dropped() // out of reach, none are known
	a.mu.Lock()
	was := a.links
	if a.links.fault = fault; was.fault == "" {
		a.links.dropped = dropped
	}
	a.mu.Unlock()

	err := a.tap.SetCarrier(fault == "")
	switch fault {
	case was.fault:
	case "":
		a.log.Info("carrier is back", "device", link.Name, "frames_dropped", dropped-min(dropped, was.dropped))
	default:
		a.log.Warn("no carrier, so Linux drops what the host sends", "device", link.Name, "reason", fault)
	}
	return err
}

// speed returns the speed of what carries the TAP now, which after a reload is no longer a's port.
func (a *attachment) speed() tuntap.Speed {
	if a.iface != nil {
		a = cmp.Or(a.attached(), a)
	}
	if a.underlay != nil {
		return a.underlay.Last().Speed
	}
	device, port, _ := strings.Cut(a.port.info.Name, ":")
	rate, _ := os.ReadFile(filepath.Join("/sys/class/infiniband", device, "ports", port, "rate"))
	return parseRate(string(rate))
}

// parseRate reads an RDMA port's rate, such as "2.5 Gb/sec (1X SDR)".
func parseRate(text string) tuntap.Speed {
	var gbps float64
	if _, err := fmt.Sscanf(text, "%f Gb/sec", &gbps); err != nil {
		return tuntap.Speed{}
	}
	return tuntap.Speed{Mbps: int(gbps * 1000)}
}
