package daemon

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// links is what an interface remembers of its underlay. The interface's lock guards it.
type links struct {
	fault   string // why the underlay gives no carrier, or empty
	dropped uint64 // the kernel's count of frames, as the carrier went
}

// watchUnderlay opens the underlay's watcher, which release closes, and reports whether the TAP is to start without carrier.
func (a *attachment) watchUnderlay() (noCarrier bool, err error) {
	info := a.port.info
	if info.NetDevice == 0 {
		return info.LinkLayer == verbs.InfiniBand, nil // the datapath gives it, once it has joined
	}
	addr := info.GID.Addr()
	if info.Provider != verbs.Soft && addr.Is6() && addr.IsLinkLocalUnicast() {
		addr = netip.Addr{} // a card makes that GID of its MAC, address or no
	}
	if a.underlay, err = tuntap.WatchUnderlay(info.NetDevice, addr); err != nil {
		return true, err
	}
	link, err := a.underlay.Next()
	return a.fault(link) != "", err
}

// fault returns why an underlay cannot carry the interface, or nothing.
func (a *attachment) fault(link tuntap.Link) string {
	switch {
	case link.Deleted:
		return a.port.info.Name + " is gone"
	case !link.Up:
		return link.Name + " is down"
	case !link.Carrier:
		return link.Name + " has no carrier"
	case link.Unaddressed:
		return fmt.Sprintf("%s has lost the address %v", link.Name, a.port.info.GID.Addr())
	}
	return ""
}

// followUnderlay runs until the underlay's watcher is closed.
func (a *attachment) followUnderlay() {
	a.follow(a.underlay, func(_, link tuntap.Link) bool {
		a.showUnderlay(link)
		return true
	})
}

// showUnderlay gives the TAP the carrier and the speed of the network beneath it.
func (a *attachment) showUnderlay(link tuntap.Link) {
	if link.Deleted { // one that returns from another namespace has its index again, but not its groups
		a.port.fail(errors.New(a.fault(link)))
		return
	}
	if err := a.tap.SetSpeed(link.Speed); err != nil {
		a.log.Debug("ethtool will not show the device's speed", "reason", err)
	}
	fault := a.fault(link)
	dropped, _ := a.tap.Dropped() // out of reach, none are known
	a.mu.Lock()
	was, told := a.links, a.noCarrier
	a.noCarrier = fault
	if a.links.fault = fault; was.fault == "" {
		a.links.dropped = dropped
	}
	a.mu.Unlock()

	_ = a.tap.SetCarrier(fault == "") // if the TAP is gone, its watcher finds out
	switch fault {
	case was.fault:
	case "":
		a.log.Info("carrier is back", "device", link.Name, "frames_dropped", dropped-min(dropped, was.dropped))
	case told:
	default:
		a.log.Warn("no carrier, so the interface is waiting", "device", link.Name, "reason", fault)
	}
}

func (a *attachment) speed() tuntap.Speed {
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
