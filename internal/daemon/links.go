package daemon

import (
	"errors"
	"os"

	"github.com/ipoibd/ipoibd/tuntap"
)

var errDeviceGone = errors.New("is gone: start again when it is back")

// follow calls changed with each new state of a link, until the watcher is closed.
func (d *Daemon) follow(w *tuntap.Watcher, changed func(tuntap.Link) error) {
	for {
		link, err := w.Next()
		if errors.Is(err, os.ErrClosed) {
			return
		}
		if err != nil {
			d.log.Error("link changes are no longer followed", "reason", err)
			return
		}
		if changed(link) != nil {
			return // the interface is ending
		}
	}
}

func (d *Daemon) followTAP() {
	d.follow(d.tap.Watcher(), func(link tuntap.Link) error {
		if link.Deleted {
			return nil // the loop finds out, if it has not merely moved to another namespace
		}
		return d.port.Do(func() { d.ifc.SetLink(link) })
	})
}

// followUnderlay gives the TAP the carrier of the network beneath it, and calls gone if that is deleted.
func (d *Daemon) followUnderlay(datagramMTU int, gone func()) {
	carrier, fits := true, true
	d.follow(d.underlay, func(link tuntap.Link) error {
		const headers = 4 + 80 // IPoIB's, and what Linux reserves for RoCE's
		fitted := fits
		if fits = link.Deleted || link.MTU >= datagramMTU+headers; fitted && !fits {
			d.log.Error("the device's MTU has fallen, so large packets are lost: raise it, or start again", "device", link.Name, "mtu", link.MTU, "needs", datagramMTU+headers)
		}
		switch {
		case link.Deleted:
			gone()
		case link.Carrier == carrier:
			return nil
		case link.Carrier:
			d.log.Info("carrier is back", "device", link.Name)
		default:
			d.log.Warn("no carrier", "device", link.Name)
		}
		carrier = link.Carrier
		return d.tap.SetCarrier(carrier)
	})
}
