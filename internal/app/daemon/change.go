package daemon

import (
	"cmp"
	"errors"
	"slices"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/names"
	"github.com/ipoibd/ipoibd/tuntap"
)

// reconcile closes the difference between configs and what runs, as far as the host allows. It is the start, a reload
// and recovery. It fails only for a config that is fresh, and a round with the earlier ones then takes its steps back.
func (g *Group) reconcile(configs []*Config) error {
	p, err := g.plan(configs)
	if err != nil {
		return err
	}
	c := &change{plan: p}
	if err := c.try(); err != nil {
		for _, undo := range slices.Backward(c.undo) {
			undo()
		}
		return err
	}
	c.commit()
	return nil
}

// change carries out a plan. The steps whose way back would cost traffic come last.
type change struct {
	*plan
	undo []func() // of the changes to TAPs, whose earlier state may have been the operator's
}

func (c *change) try() error {
	c.clear(func(w *want) bool { return w != nil && !w.fresh })
	var later []*want
	for _, w := range c.wants {
		if a := w.attachment(); w.why == nil && (a != nil && !a.suits(w) || a == nil && c.obstructed(w)) {
			later = append(later, w)
		} else if err := c.bring(w); err != nil {
			return err
		}
	}
	// A port that a rebuilt interface moves to is opened while the old one still works.
	for _, w := range later {
		if !slices.ContainsFunc(c.ports, w.conflicts) {
			_, err := c.portFor(w)
			if err := w.fail(err); err != nil {
				return err
			}
		}
	}
	c.clear(func(*want) bool { return true })
	for _, w := range later {
		if err := c.bring(w); err != nil {
			return err
		}
	}
	return nil
}

// clear takes those of some interfaces off their ports that cannot stay as they are, and closes the ports that nobody wants then.
func (c *change) clear(among func(*want) bool) {
	for _, i := range c.ifaces {
		w := c.wantOf(i)
		if a := i.attached(); a != nil && among(w) && (w == nil || w.why != nil || !a.suits(w)) {
			switch {
			case w == nil || w.fresh || w.why != nil:
			case w.at.Place != a.port.place:
				i.log.Info("the device has changed, so its port is opened anew", "device", w.at.Name, "gid", w.at.GID)
			case a.port.outgrown:
				i.log.Info("there is more memory, so the port is opened anew with more workers and buffers", "device", w.at.Name)
			}
			a.detach()
		}
	}
	c.closeIdle(func(p *port) bool {
		return slices.ContainsFunc(c.wants, func(w *want) bool { return w.why == nil && p.suits(w) })
	})
}

func (c *change) wantOf(i *iface) *want {
	for _, w := range c.wants {
		if w.iface == i {
			return w
		}
	}
	return nil
}

// conflicts reports whether a port has to be closed before w's can be opened.
func (w *want) conflicts(p *port) bool {
	return !p.suits(w) && (p.place == w.at.Place || p.place.Provider == w.at.Provider && p.place.GID == w.at.GID && p.place.NetDevice != 0)
}

// obstructed reports whether an interface has to go before w can come.
func (c *change) obstructed(w *want) bool {
	return slices.ContainsFunc(c.ifaces, func(i *iface) bool {
		a := i.attached()
		return a != nil && (w.conflicts(a.port) || a.port.suits(w) && a.want.Interface.PKey.Full() == w.Interface.PKey.Full())
	})
}

// bring gives w its TAP and, if it can run, its place on a port.
func (c *change) bring(w *want) error {
	if w.iface == nil && w.parent != nil { // its maker may still have it open
		if err := c.setTAP(w, w.portless()); err != nil {
			if !errors.Is(err, tuntap.ErrGone) {
				c.left = append(c.left, unserved{c.taps[w.Name], w.given, err})
			}
			return nil
		}
	}
	var err error
	switch a := w.attachment(); {
	case w.why != nil:
	case a != nil:
		err = c.adjust(a, w)
	case !w.fresh && !w.iface.retry.due():
		w.why = w.iface.retry.cause
	default:
		err = c.attach(w)
	}
	if err != nil && !w.strict {
		w.iface.retry.failed(err)
	}
	if err := w.fail(err); err != nil || w.why == nil {
		return err
	}
	if a := w.attachment(); a != nil {
		a.detach()
	}
	return w.fail(c.setTAP(w, w.portless()))
}

// portless returns the defaults of a TAP that has no port, and so no link address or datagram MTU.
func (w *want) portless() (made tuntap.Config) {
	if w.iface != nil {
		made = w.iface.made
	} else if w.Interface.Mode != datapath.Datagram {
		made.DefaultMTU = datapath.MaxMTU
	}
	made.NoCarrier = true
	return made
}

// portFor returns the port at w's place, which it opens if there is none.
func (c *change) portFor(w *want) (p *port, err error) {
	w.Budget.Refresh() // nothing has, while no interface ran
	p = c.ports.at(w.at.Place)
	if p == nil {
		p, err = c.openPort(w)
	}
	if err != nil {
		return nil, inSetting("device", err)
	}
	return p, cmp.Or(w.fit(p), inSetting("peer", p.openRelay(w)))
}

// adjust changes the TAP of an interface that stays. The rest cannot fail, and waits for commit.
func (c *change) adjust(a *attachment, w *want) error {
	if err := a.port.openRelay(w); err != nil {
		return inSetting("peer", err)
	}
	return c.setTAP(w, a.made)
}

// attach puts an interface on its port.
func (c *change) attach(w *want) error {
	p, err := c.portFor(w)
	if err != nil {
		return err
	}
	a, made, err := newAttachment(p, w)
	if err != nil {
		return err
	}
	if w.iface != nil {
		w.iface.takeDefaults(w, made)
	}
	err = c.setTAP(w, made) // it comes last, since its MAC follows from the address
	if err == nil {
		err = a.serve(w.iface, made.NoCarrier)
	}
	if err != nil {
		a.release()
	}
	return err
}

// setTAP gives w a TAP that is as it says, with the defaults of made.
func (c *change) setTAP(w *want, made tuntap.Config) error {
	made.Name, made.MTU, made.Addrs, made.Up = w.Name, w.MTU, w.Addrs, w.Up
	if w.parent != nil {
		made.Existing, made.DefaultMTU = true, cmp.Or(w.parent.MTU, made.DefaultMTU)
	}
	if w.iface != nil {
		undo, err := w.iface.change(made)
		if err == nil {
			c.undo = append(c.undo, undo)
		}
		return err
	}
	i, err := c.openIface(made)
	if err == nil {
		w.iface = i
	}
	return err
}

func (c *change) commit() {
	for _, i := range slices.Clone(c.ifaces) {
		if c.wantOf(i) == nil {
			if i.config != nil && i.config.parent != nil && !i.tap.Persists() {
				i.log.Info("the interface was deleted")
			} else if i.config != nil {
				i.log.Info("the interface is removed")
			}
			if err := c.closeIface(i); err != nil {
				i.log.Warn("the TAP did not close cleanly", "reason", err)
			}
		}
	}
	c.closeIdle(nil)
	c.setThreads()
	c.sightings, c.noticed = c.seen, c.stillNoticed
	listed := map[names.Name]bool{}
	c.setUnserved(c.left)
	for _, w := range c.wants {
		if w.iface == nil {
			continue
		}
		w.iface.commit(w)
		for _, name := range w.names() {
			listed[name] = true
		}
	}
	c.cache.Keep(listed)
	if closed(c.started) {
		c.launch()
	}
}
