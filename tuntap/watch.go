package tuntap

import (
	"errors"
	"os"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// pollEvery is how often a Watcher looks while it cannot count on events.
const pollEvery = 100 * time.Millisecond

// UnknownNamespace is the Namespace of a Link that this process may not ask about.
// Only its Name and MAC are then kept up.
const UnknownNamespace = "unknown"

// Link is the state of an interface.
type Link struct {
	Name   string
	MAC    packet.MAC // zero if it has none of that size
	MTU    int
	Master string // the bridge or bond that it is a port of, if any
	// Up is the administrator's setting. Carrier is whether the link also works.
	Up, Carrier bool

	// Namespace is where a Device has been moved, as lsns writes it: net:[4026532281].
	Namespace string

	// Speed is known of an underlay alone. Unaddressed means that it lacks the address that is watched.
	Speed       Speed
	Unaddressed bool

	// Deleted, with all else zero, means that a Device is gone, or that any other
	// interface has left the namespace.
	Deleted bool
}

// macOf is zero for a link whose address has another length, as even a TAP's can.
func macOf(attrs *netlink.LinkAttrs) (mac packet.MAC) {
	if len(attrs.HardwareAddr) == len(mac) {
		mac = packet.MAC(attrs.HardwareAddr)
	}
	return mac
}

func (s space) describe(attrs *netlink.LinkAttrs) Link {
	const working = unix.IFF_LOWER_UP | unix.IFF_RUNNING
	link := Link{
		Name: attrs.Name, MAC: macOf(attrs), MTU: attrs.MTU, Namespace: s.name,
		Up: attrs.RawFlags&unix.IFF_UP != 0, Carrier: attrs.RawFlags&working == working,
	}
	if attrs.MasterIndex != 0 {
		if master, err := s.link(attrs.MasterIndex, ""); err == nil {
			link.Master = master.Name
		}
	}
	return link
}

// Watcher follows one interface. One goroutine calls Next, and any may call the rest.
//
// An event only tells it to look again. So it needs no event's contents, and
// loses nothing when the kernel drops some.
type Watcher struct {
	sockets []*os.File // the first has the link events
	woken   chan struct{}
	heardAt time.Time // when it was last woken

	mu   sync.Mutex
	last Link // zero before the first look, as no interface is
	// look returns the state, and whether it may change with no event. It is nil after Close.
	look    func() (link Link, poll bool, err error)
	release func() // what look needs
}

func newWatcher(groups ...int) (*Watcher, error) {
	w := &Watcher{woken: make(chan struct{}, 1), release: func() {}}
	return w, w.listen(unix.NETLINK_ROUTE, append(groups, unix.RTNLGRP_LINK)...)
}

func (w *Watcher) wake() {
	select {
	case w.woken <- struct{}{}:
	default: // a look is due already
	}
}

// Next returns the interface's state: at once the first time, and then when it
// differs from the last one returned. A change that is undone before Next looks
// is not seen. After Close, the error is os.ErrClosed.
func (w *Watcher) Next() (Link, error) {
	for {
		link, changed, poll, err := w.refresh()
		if changed || err != nil {
			return link, err
		}
		var again <-chan time.Time
		if poll {
			again = time.After(pollEvery)
		}
		select {
		case <-w.woken:
			w.heardAt = time.Now()
		case <-again:
		}
	}
}

func (w *Watcher) refresh() (link Link, changed, poll bool, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.look == nil {
		return Link{}, false, false, os.ErrClosed
	}
	if link, poll, err = w.look(); err == nil {
		changed, w.last = link != w.last, link
	}
	return link, changed, poll, err
}

// Last returns what Next last returned.
func (w *Watcher) Last() Link {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.last
}

// Close ends the watch, and any call of Next.
func (w *Watcher) Close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.look == nil {
		return
	}
	w.look = nil
	w.release()
	for _, socket := range w.sockets {
		_ = socket.Close()
	}
	w.wake()
}

// watch gives d a Watcher that follows it from one namespace to the next.
func (d *Device) watch() error {
	// The end of a namespace is an event of its ID. Its links then go without any.
	w, err := newWatcher(unix.RTNLGRP_NSID)
	if err != nil {
		return err
	}
	var abroad, hears bool
	d.watcher, w.look = w, func() (Link, bool, error) {
		link, err := d.look(w.last)
		switch {
		case errors.Is(err, ErrGone):
			return Link{Deleted: true}, false, nil
		case errors.Is(err, errUnsettled):
			return w.last, true, nil
		case err != nil:
			return Link{}, false, err
		}
		// A move is news, so Next looks once more before it counts on these events.
		if abroad != (link.Namespace != "") {
			abroad = !abroad
			hears = w.listenAbroad(abroad)
		}
		return link, abroad && !hears || link.Namespace == UnknownNamespace, nil
	}
	return nil
}

// look returns the device's state, which was last.
func (d *Device) look(last Link) (Link, error) {
	in, attrs, err := d.locate()
	if errors.Is(err, ErrOutOfReach) {
		id, err := d.identify()
		last.Name, last.MAC, last.Master, last.Namespace = id.name, id.mac, "", UnknownNamespace
		return last, err
	}
	if err != nil {
		return Link{}, err
	}
	link := in.describe(attrs)
	// Linux forgets a link's settings as it moves, and those of IPv6 while the MTU is too small for that.
	if link.Namespace != last.Namespace || 0 < last.MTU && last.MTU < packet.MinIPv6MTU && link.MTU >= packet.MinIPv6MTU {
		_ = d.Do(func() error { tune(link.Name); return nil }) // they only make things smoother
		d.showSpeed()                                          // it may have changed while the device was out of reach
	}
	return link, nil
}
