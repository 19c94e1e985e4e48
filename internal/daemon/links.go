package daemon

import (
	"errors"
	"fmt"
	"os"

	"github.com/ipoibd/ipoibd/tuntap"
)

var errDeviceGone = errors.New("is gone: start again when it is back")

// links is what an interface remembers of its TAP and its underlay.
type links struct{}

// watchUnderlay opens the underlay's watcher, which detach closes. It comes before the
// attachment has its iface, and may still change a.made, from which the TAP is opened.
func (a *attachment) watchUnderlay() (err error) {
	if index := a.port.info.NetDevice; index != 0 {
		a.underlay, err = tuntap.Watch(index)
	}
	return err
}

// follow calls changed with each new state of a link, until the watcher is closed.
func (i *iface) follow(w *tuntap.Watcher, changed func(tuntap.Link) error) {
	for {
		link, err := w.Next()
		if errors.Is(err, os.ErrClosed) {
			return
		}
		if err != nil {
			i.log.Error("link changes are no longer followed", "reason", err)
			return
		}
		if changed(link) != nil {
			return // the interface is ending
		}
	}
}

// followTAP runs until the TAP's watcher is closed.
func (i *iface) followTAP() {
	i.follow(i.tap.Watcher(), func(link tuntap.Link) error {
		if link.Deleted {
			return nil // the loop finds out, if it has not merely moved to another namespace
		}
		i.setLink(link)
		return nil
	})
}

// followUnderlay gives the TAP the carrier of the network beneath it, and ends the port if that is deleted.
// It runs until the underlay's watcher is closed.
func (a *attachment) followUnderlay(datagramMTU int) {
	carrier, fits := true, true
	a.follow(a.underlay, func(link tuntap.Link) error {
		const headers = 4 + 80 // IPoIB's, and what Linux reserves for RoCE's
		fitted := fits
		if fits = link.Deleted || link.MTU >= datagramMTU+headers; fitted && !fits {
			a.log.Error("the device's MTU has fallen, so large packets are lost: raise it, or start again", "device", link.Name, "mtu", link.MTU, "needs", datagramMTU+headers)
		}
		switch {
		case link.Deleted:
			a.port.fail(fmt.Errorf("%s %w", a.port.info.Name, errDeviceGone))
		case link.Carrier == carrier:
			return nil
		case link.Carrier:
			a.log.Info("carrier is back", "device", link.Name)
		default:
			a.log.Warn("no carrier", "device", link.Name)
		}
		carrier = link.Carrier
		return a.tap.SetCarrier(carrier)
	})
}
