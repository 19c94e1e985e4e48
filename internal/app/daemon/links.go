package daemon

import (
	"errors"
	"log/slog"
	"os"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

// follow calls changed with each new state of a link, until that returns false or the watcher is closed.
func (i *iface) follow(w *tuntap.Watcher, changed func(was, link tuntap.Link) bool) {
	for was := w.Last(); ; {
		link, err := w.Next()
		if err != nil && !errors.Is(err, os.ErrClosed) {
			i.log.Error("link changes are no longer followed", "reason", err)
		}
		if err != nil || !changed(was, link) {
			return
		}
		was = link
	}
}

// setLink passes on news of the TAP.
func (i *iface) setLink(link tuntap.Link) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.link = link
	if a := i.current; a != nil {
		a.ifc.SetLink(link)
	}
}

// followTAP passes on what operators do to the TAP, until it is deleted or its watcher is closed.
func (i *iface) followTAP() {
	warned := false
	i.follow(i.tap.Watcher(), func(was, link tuntap.Link) bool {
		if link.Deleted {
			i.changed()
			return false
		}
		i.setLink(link)
		if changes := differences(was, link); len(changes) > 0 {
			i.log.Info("link changed", changes...)
		}
		if link.MTU != was.MTU {
			i.checkMTU(link.MTU)
		}
		if link.Namespace != was.Namespace && !warned {
			warned = i.warnOfReach(link)
		}
		return true
	})
}

// differences returns the settings of link that were otherwise, as attributes for the log.
func differences(was, link tuntap.Link) (changes []any) {
	settings := func(l tuntap.Link) []slog.Attr {
		return []slog.Attr{
			slog.String("namespace", l.Namespace), slog.String("name", l.Name), slog.Bool("up", l.Up),
			slog.Int("mtu", l.MTU), slog.String("mac", l.MAC.String()), slog.String("master", l.Master),
		}
	}
	before := settings(was)
	for n, setting := range settings(link) {
		if !setting.Equal(before[n]) {
			changes = append(changes, setting)
		}
	}
	return changes
}

// checkMTU warns of an MTU that the kernel's driver would have refused, which a TAP cannot.
func (i *iface) checkMTU(mtu int) {
	most := datapath.MaxMTU
	if a := i.attached(); a != nil {
		if s, _ := a.status(); s.Mode == datapath.Datagram {
			most = max(s.DatagramMTU, packet.MinIPv6MTU)
		}
	}
	if mtu > most {
		i.log.Warn("the MTU is more than the link carries, so larger packets are split or refused: lower it", "mtu", mtu, "most", most)
	}
}

// warnOfReach says what is lost if the TAP is where the daemon may not go, and reports whether it is.
func (i *iface) warnOfReach(link tuntap.Link) bool {
	err := i.tap.Do(func() error { return nil })
	if !errors.Is(err, tuntap.ErrOutOfReach) {
		return false
	}
	lost := "neighbours, TCP sockets, speed and sysctls"
	if link.Namespace == tuntap.UnknownNamespace {
		lost = "MTU, state, multicast groups, " + lost
	}
	i.log.Warn("traffic goes on, but the interface's "+lost+" are no longer followed", "reason", err)
	return true
}
