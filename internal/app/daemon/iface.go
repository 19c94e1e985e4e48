package daemon

import (
	"cmp"
	"context"
	"log/slog"
	"sync"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/sys/arpfilter"
	"github.com/ipoibd/ipoibd/internal/sys/namespace"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

// iface is an interface as the host knows it. It lasts as long as its TAP, through
// any number of attachments: a reload may rebuild what is beneath it.
type iface struct {
	log       *slog.Logger
	home      *namespace.Namespace // the daemon's
	tap       *tuntap.Device
	links     links
	arpFilter *arpfilter.Filter // nil unless it is on InfiniBand

	following sync.WaitGroup // followTAP
	followed  bool

	mu      sync.Mutex
	link    tuntap.Link // as setLink was last told
	current *attachment // nil while it is being rebuilt
}

// attachment is an interface on a port. Its first fields never change.
type attachment struct {
	*iface
	port     *port
	ifc      *datapath.Interface
	underlay *tuntap.Watcher // nil if the port has no network interface
	census   chan struct{}

	want     *want           // as it was last applied
	made     tuntap.Config   // what the TAP was last given
	offloads packet.Offloads // that the TAP has
	helpers  sync.WaitGroup
	stop     context.CancelFunc // nil before start
}

// setLink passes on news of the TAP. It is for any goroutine.
func (i *iface) setLink(link tuntap.Link) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.link = link
	if a := i.current; a != nil {
		a.ifc.SetLink(link)
	}
}

// close removes the TAP, unless it is to be kept. The interface must be on no port.
func (i *iface) close() error {
	i.unfilterARP()
	i.tap.Watcher().Close()
	i.following.Wait()
	return i.tap.Close()
}

// serve lets frames pass.
func (a *attachment) serve(queues []datapath.Queue) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.current = a
	a.port.mu.Lock()
	defer a.port.mu.Unlock()
	a.port.hosts[a.ifc] = a.want.hosts
	return a.ifc.Serve(datapath.Attachment{
		TAP: a.tap, Queues: queues, Link: a.link, Backpressure: a.tap.Backpressure(), Offloads: a.offloads,
		Hosts: new(a.port.withSubnets(a.want.hosts)), Relay: a.port.relay.Load(),
	})
}

// start runs what follows the links and takes the censuses.
func (a *attachment) start() {
	var ctx context.Context
	ctx, a.stop = context.WithCancel(context.Background())
	s, _ := a.status() // it fails if the port is ending
	a.log.Info("ready", "mac", s.MAC, "mtu", s.MTU, "mode", s.Mode, "provider", s.Provider, "device", s.Device, "gid", s.GID, "qpn", s.QPN, "workers", len(s.Workers))
	if !a.followed {
		a.followed = true
		a.following.Go(a.followTAP)
	}
	a.helpers.Go(func() { a.takeCensuses(ctx) })
	if a.underlay != nil {
		a.helpers.Go(func() { a.followUnderlay(s.DatagramMTU) })
	}
}

func (a *attachment) status() (datapath.Status, error) {
	s, err := a.ifc.Snapshot()
	a.mu.Lock()
	defer a.mu.Unlock()
	s.CarrierReason = cmp.Or(s.CarrierReason, a.links.fault)
	return s, err
}

// detach gives back all but the TAP.
func (a *attachment) detach() {
	if a.iface != nil {
		a.mu.Lock()
		a.current = nil
		a.mu.Unlock()
	}
	if a.underlay != nil {
		a.underlay.Close()
	}
	if a.stop != nil {
		a.stop()
	}
	a.helpers.Wait()
	a.port.mu.Lock()
	delete(a.port.hosts, a.ifc)
	a.port.mu.Unlock()
	if closed(a.port.started) { // or else the start has failed, and the port will be closed
		a.ifc.Remove()
	}
}
