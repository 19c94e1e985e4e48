package daemon

import (
	"cmp"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/names"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/internal/sys/arpfilter"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

var errRebuilding = errors.New("it is being rebuilt")

// iface is an interface as the host knows it. It lasts as long as its TAP, through any number of attachments, and waits between them.
type iface struct {
	*surroundings
	log *slog.Logger
	tap *tuntap.Device

	// These belong to whoever reconciles.
	made      tuntap.Config  // what the TAP was last given
	lastAt    provider.Place // where it last ran
	known     datapath.Known
	leftAt    time.Time // when it last left a port
	retry     retry
	lost      error             // why its port has failed, until that is logged
	told      string            // the cause of waiting that was last logged
	arpFilter *arpfilter.Filter // nil unless it is on InfiniBand
	following sync.WaitGroup    // followTAP
	followed  bool

	// These are written under mu too.
	mu        sync.Mutex
	config    *Config // nil until it is first committed
	names     []names.Name
	hosts     *datapath.HostsStatus
	link      tuntap.Link // as setLink was last told
	links     links
	noCarrier string      // the underlay's fault that was last logged, by any attachment
	current   *attachment // nil while it waits, or is being rebuilt
	why       error       // it waits
}

// retry spaces the attempts to run an interface that fails though its device is there.
type retry struct {
	cause error
	pause time.Duration
	at    time.Time
}

const maxRetryPause = time.Second

func (r *retry) due() bool { return !time.Now().Before(r.at) }

func (r *retry) failed(cause error) {
	if time.Since(r.at) > 4*maxRetryPause { // it has worked meanwhile
		r.pause = 0
	}
	r.cause, r.at, r.pause = cause, time.Now().Add(r.pause), min(max(2*r.pause, lookAgain), maxRetryPause)
}

func (g *Group) openIface(made tuntap.Config) (*iface, error) {
	i := &iface{surroundings: g.surroundings, log: g.log.With("interface", made.Name), made: made}
	first := made.Speed
	made.Speed = func() tuntap.Speed {
		if a := i.attached(); a != nil {
			return a.speed()
		} else if first != nil && i.tap == nil {
			return first()
		}
		return tuntap.Speed{}
	}
	tap, err := tuntap.Open(made)
	if err != nil {
		return nil, err
	}
	i.tap, first = tap, nil
	i.link, err = tap.Watcher().Next()
	if err != nil {
		return nil, errors.Join(err, tap.Close())
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.ifaces = append(g.ifaces, i)
	return i, nil
}

// takeDefaults gives the TAP the MAC and the MTU that it would have had if its port had been there from the start.
// It is for an interface that has waited since then, or has had an interim address.
func (i *iface) takeDefaults(w *want, made tuntap.Config) {
	if i.lastAt.Name == "" || !w.fresh && w.at.Outranks(i.lastAt) {
		i.made.DefaultMTU = cmp.Or(i.made.DefaultMTU, made.DefaultMTU)
		i.tap.SetDefaults(made.DefaultMAC, i.made.DefaultMTU)
	}
}

// change gives the TAP another config, and returns the way back.
func (i *iface) change(to tuntap.Config) (undo func(), _ error) {
	was := i.made
	revert, err := i.tap.Change(was, to)
	if err != nil {
		return nil, err
	}
	i.made = to
	return func() { revert(); i.made = was }, nil
}

// commit takes what cannot fail.
func (i *iface) commit(w *want) {
	if w.fresh {
		if err := i.tap.SetKeep(w.Keep); err != nil {
			i.log.Warn("whether the interface is kept could not be set", "reason", err)
		}
	}
	if a := i.attached(); a != nil {
		a.update(w)
		i.lastAt = w.at.Place
	}
	i.mu.Lock()
	waited := i.why != nil
	i.config, i.names, i.hosts, i.why = w.given, w.names(), w.hostsStatus(), w.why
	i.mu.Unlock()
	if w.why != nil && !waited {
		_ = i.tap.SetCarrier(false) // if the TAP is gone, its watcher finds out
	}
}

// start runs what follows the TAP and its attachment, unless that is running, and says if the interface has come to wait.
func (i *iface) start() {
	if !i.followed {
		i.followed = true
		i.following.Go(i.followTAP)
	}
	if a := i.attached(); a != nil {
		if i.lost != nil {
			i.log.Warn("the port has failed, and is opened anew", "device", i.config.Device, "reason", i.lost)
		}
		i.told = ""
		a.start()
	} else if cause, _, _ := strings.Cut(i.why.Error(), ": "); cause != i.told { // the cure may list what else the host has
		i.told = cause
		i.log.Warn("waiting for the device", "device", i.config.Device, "reason", i.why)
	}
	i.lost = nil
}

// fail takes the interface off a port that has failed it.
func (i *iface) fail(a *attachment) {
	cause := a.failure()
	_ = i.tap.SetCarrier(false)
	i.lost = cause
	i.retry.failed(cause)
	a.detach()
}

// needsLooking reports whether what the interface lacks may come with no event.
func (i *iface) needsLooking() bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.current == nil || i.links.fault != "" && i.current.port.place.Provider == verbs.IBV
}

// attached returns the interface's place on a port, or nil.
func (i *iface) attached() *attachment {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.current
}

func (i *iface) listed() []names.Name {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.names
}

// status is for any goroutine. It has none for an interface that a reload may yet take back.
func (i *iface) status() (s datapath.Status, ok bool) {
	i.mu.Lock()
	a, config, link, listed, hosts, why := i.current, i.config, i.link, i.names, i.hosts, i.why
	i.mu.Unlock()
	if config == nil {
		return s, false
	}
	if a != nil {
		s, _ = a.status()
		s.Hosts = hosts
	}
	if !s.OnPort() {
		s = portlessStatus(link, config, cmp.Or(why, errRebuilding))
	}
	s.Parent = config.parentName()
	s.UnresolvedPeers = unresolved(i.cache, listed)
	return s, true
}

func portlessStatus(link tuntap.Link, c *Config, why error) datapath.Status {
	return datapath.Status{
		Name: link.Name, Parent: c.parentName(), Device: c.Device, MAC: link.MAC, MTU: link.MTU, PKey: c.Interface.PKey, Mode: c.Interface.Mode,
		Waiting: true, CarrierReason: why.Error(), SRQ: srq.Stats{Policy: c.Interface.SRQ.Policy},
		Drops: map[string]uint64{}, PortDrops: map[string]uint64{}, Traffic: map[datapath.Transport]datapath.Traffic{datapath.RC: {}, datapath.UD: {}},
		Peers: []datapath.PeerStatus{}, Guests: []datapath.GuestStatus{}, Workers: []datapath.WorkerStatus{},
	}
}

// close removes the TAP, unless it is to be kept.
func (i *iface) close() error {
	if a := i.attached(); a != nil {
		a.detach()
	}
	i.unfilterARP()
	i.tap.Watcher().Close()
	i.following.Wait()
	return i.tap.Close()
}
