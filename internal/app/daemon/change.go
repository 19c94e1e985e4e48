package daemon

import (
	"errors"
	"slices"

	"github.com/ipoibd/ipoibd/tuntap"
)

// change is one attempt to bring a group to its configs. Every step that can fail
// comes before commit and leaves a way back, and the steps whose way back would
// cost traffic come last.
type change struct {
	*Group
	wants  []*want
	before []*attachment
	undo   []func()
}

func (g *Group) change(configs []Config) error {
	wants, err := g.plan(configs)
	if err != nil {
		return err
	}
	c := &change{Group: g, wants: wants, before: slices.Clone(g.attached)}
	if err = c.try(); err == nil {
		c.commit()
	} else {
		for _, undo := range slices.Backward(c.undo) {
			undo()
		}
	}
	g.setThreads()
	for _, a := range g.attached {
		if a.stop == nil && closed(g.started) {
			g.launch(a)
		}
	}
	return err
}

func (c *change) try() error {
	var later []int
	for n, w := range c.wants {
		var err error
		switch old := c.old(w.Name); {
		case old != nil && old.suits(w):
			err = c.adjust(old, w)
		case old != nil || c.obstructed(w):
			later = append(later, n)
		default:
			err = c.add(w, nil)
		}
		if err != nil {
			return blame(n, err)
		}
	}
	// A port that a rebuilt interface moves to is opened while the old one still works.
	for _, n := range later {
		if _, err := c.portFor(c.wants[n]); err != nil {
			return blame(n, err)
		}
	}

	for _, old := range c.before {
		if w := c.wanted(old.want.Name); w == nil || !old.suits(w) {
			c.detach(old)
			c.undo = append(c.undo, func() { c.restore(old) })
		}
	}
	for _, n := range later {
		w := c.wants[n]
		if p := c.portAt(w.place); p != nil && p.settings != w.settings {
			_ = c.closePort(p) // if it has not let go, opening it fails
		}
		if err := c.add(w, c.old(w.Name)); err != nil {
			return blame(n, err)
		}
	}
	return nil
}

func blame(index int, err error) error {
	if known, ok := errors.AsType[*ConfigError](err); ok {
		return &ConfigError{index, known.Setting, known.Err}
	}
	return &ConfigError{Index: index, Err: err}
}

func (c *change) old(name string) *attachment {
	for _, a := range c.before {
		if a.want.Name == name {
			return a
		}
	}
	return nil
}

func (c *change) wanted(name string) *want {
	for _, w := range c.wants {
		if w.Name == name {
			return w
		}
	}
	return nil
}

// suits reports whether a can become w in place.
func (a *attachment) suits(w *want) bool {
	return a.port.place == w.place && a.port.settings == w.settings && sameQueues(a.want.Interface, w.Interface)
}

// obstructed reports whether an interface has to go before w can come.
func (c *change) obstructed(w *want) bool {
	return slices.ContainsFunc(c.before, func(a *attachment) bool {
		return a.port.place == w.place && (a.port.settings != w.settings || a.want.Interface.PKey.Full() == w.Interface.PKey.Full())
	})
}

// portFor returns the port at w's place, which it opens if there is none.
func (c *change) portFor(w *want) (*port, error) {
	p := c.portAt(w.place)
	if p == nil {
		var err error
		if p, err = c.openPort(w); err != nil {
			return nil, &ConfigError{Setting: "device", Err: err}
		}
		c.undo = append(c.undo, func() { _ = c.closePort(p) }) // the first error is the one that helps
	}
	if setting, err := c.checkPort(w, p); err != nil {
		return nil, &ConfigError{Setting: setting, Err: err}
	}
	if err := p.openRelay(w); err != nil {
		return nil, &ConfigError{Setting: "peer", Err: err}
	}
	return p, nil
}

// adjust changes the TAP of an interface that stays. The rest cannot fail, and waits for commit.
func (c *change) adjust(a *attachment, w *want) error {
	if err := a.port.openRelay(w); err != nil {
		return &ConfigError{Setting: "peer", Err: err}
	}
	was, made := a.made, a.made
	made.MTU, made.Addrs = w.MTU, w.Addrs
	undo, err := a.tap.Change(was, made)
	if err == nil {
		a.made = made
		c.undo = append(c.undo, func() { undo(); a.made = was })
	}
	return err
}

// add puts an interface on its port, with the TAP of old if there is one.
func (c *change) add(w *want, old *attachment) (err error) {
	p, err := c.portFor(w)
	if err != nil {
		return err
	}
	a := &attachment{port: p, want: w, census: make(chan struct{}, 1)}
	config := w.Interface
	config.Record = recordPath(p.info, config.PKey)
	if !w.NoCensus {
		config.SRQ.Census = a.wantCensus
	}
	if a.ifc, err = p.AddInterface(config); err != nil {
		return err
	}
	c.undo = append(c.undo, func() {
		if c.detach(a); old == nil && a.iface != nil {
			_ = a.close()
		}
	})

	// The TAP comes last, since its MAC follows from the address.
	a.made = tuntap.Config{Name: w.Name, MTU: w.MTU, Addrs: w.Addrs, DefaultMAC: a.ifc.Address().MAC(), DefaultMTU: a.ifc.DefaultMTU()}
	if err := a.watchUnderlay(); err != nil {
		return err
	}
	if old == nil {
		err = c.openTAP(a)
	} else {
		err = c.inheritTAP(a, old)
	}
	if err == nil {
		err = a.filterARP(p.info)
	}
	if err == nil {
		a.offloads, err = a.tap.SetOffload(!w.Interface.NoOffload)
	}
	if err != nil {
		return err
	}
	queues, err := a.openQueues()
	if err != nil {
		return &ConfigError{Setting: "queues", Err: err}
	}
	if err := a.serve(queues); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.attached = append(c.attached, a)
	return nil
}

func (c *change) openTAP(a *attachment) error {
	tap, err := tuntap.Open(a.made)
	if err != nil {
		return err
	}
	a.iface = &iface{log: c.log.With("interface", a.made.Name), home: c.home, tap: tap}
	a.link, err = tap.Watcher().Next()
	return err
}

func (c *change) inheritTAP(a, old *attachment) error {
	a.iface = old.iface
	_ = a.tap.SetCarrier(!a.made.NoCarrier) // as Open would have; if the TAP is gone, the loop finds out
	undo, err := a.tap.Change(old.made, a.made)
	if err == nil {
		c.undo = append(c.undo, undo)
	}
	return err
}

// restore puts back an interface that was taken off its port in vain.
func (c *change) restore(old *attachment) {
	again := &change{Group: c.Group}
	if err := again.add(old.want, old); err != nil {
		for _, undo := range slices.Backward(again.undo) {
			undo()
		}
		c.lost(old, err)
	}
}

func (c *change) commit() {
	for _, old := range c.before {
		if c.wanted(old.want.Name) == nil {
			old.log.Info("the interface is removed")
			if err := old.close(); err != nil {
				old.log.Warn("the TAP did not close cleanly", "reason", err)
			}
		}
	}
	for _, a := range c.attached {
		w, old := c.wanted(a.want.Name), c.old(a.want.Name)
		if err := a.tap.SetKeep(w.Keep); err != nil {
			a.log.Warn("whether the interface is kept could not be set", "reason", err)
		}
		if a == old {
			a.update(w)
		}
	}
}

// update takes the settings that need nothing new.
func (a *attachment) update(w *want) {
	was := a.want.hosts
	a.want = w
	a.ifc.Reconfigure(w.Interface)
	if !slices.Equal(was.Peers, w.hosts.Peers) || !slices.Equal(was.Networks, w.hosts.Networks) {
		a.port.admit(a.ifc, w.hosts)
	}
}
