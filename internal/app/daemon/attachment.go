package daemon

import (
	"cmp"
	"context"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
)

// attachment is an interface on a port. Its first fields never change.
type attachment struct {
	*iface             // nil before serve
	port               *port
	ifc                *datapath.Interface
	underlay           *tuntap.Watcher // nil if the port has no network interface
	census, unanswered chan struct{}
	ended              context.Context // whose cause is why the datapath has ended it
	end                context.CancelCauseFunc
	growsAt            int64 // as its want's, when it was made

	want     *want           // as it was last applied
	offloads packet.Offloads // that the TAP has
	helpers  sync.WaitGroup
	stop     context.CancelFunc // nil before start
}

// newAttachment gives an interface its address on a port, and returns the defaults that follow for its TAP.
func newAttachment(p *port, w *want) (_ *attachment, made tuntap.Config, err error) {
	a := &attachment{port: p, want: w, growsAt: w.growsAt(), census: make(chan struct{}, 1), unanswered: make(chan struct{}, 1)}
	a.ended, a.end = context.WithCancelCause(context.Background())
	config := w.Interface
	config.Record, config.Unanswered = recordPath(p.info, config.PKey), func() { signal(a.unanswered) }
	if !w.NoCensus {
		config.SRQ.Census = func() { signal(a.census) }
	}
	a.ifc, err = p.AddInterface(config)
	if err != nil {
		return nil, made, err
	}
	made = tuntap.Config{DefaultMAC: a.ifc.Address().MAC(), DefaultMTU: a.ifc.DefaultMTU(), Speed: a.speed}
	made.NoCarrier, err = a.watchUnderlay()
	if err != nil {
		a.release()
		return nil, made, err
	}
	return a, made, nil
}

// suits reports whether a can become w in place.
func (a *attachment) suits(w *want) bool {
	return a.port.suits(w) && sameQueues(a.want.Interface, w.Interface)
}

// serve lets the frames of an interface's TAP pass.
func (a *attachment) serve(i *iface, noCarrier bool) error {
	a.iface = i
	if err := a.filterARP(a.port.info); err != nil {
		return err
	}
	var err error
	a.offloads, err = a.tap.SetOffload(!a.want.Interface.NoOffload)
	if err != nil {
		return err
	}
	queues, expired, err := a.openQueues()
	if err != nil {
		return inSetting("queues", err)
	}
	if noCarrier || a.underlay == nil { // with an underlay, start gives it
		_ = a.tap.SetCarrier(!noCarrier) // if the TAP is gone, the loop finds out
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	err = a.ifc.Serve(datapath.Attachment{
		TAP: a.tap, Queues: queues, Link: a.link, Backpressure: a.tap.Backpressure(), Offloads: a.offloads,
		Hosts: &a.want.hosts, Relay: a.port.relay.Load(), Known: a.known, FindLoop: a.tap.FindLoop, Expired: expired,
	})
	if err == nil {
		a.current, a.known = a, datapath.Known{}
	}
	return err
}

// start runs what follows the underlay and takes the censuses, unless that is running.
func (a *attachment) start() {
	if a.stop != nil {
		return
	}
	var ctx context.Context
	ctx, a.stop = context.WithCancel(context.Background())
	if a.underlay != nil {
		a.showUnderlay(a.underlay.Last())
		a.helpers.Go(a.followUnderlay)
	}
	s, _ := a.status() // it fails if the port is ending
	a.log.Info("ready", "mac", s.MAC, "mtu", s.MTU, "mode", s.Mode, "provider", s.Provider, "device", s.Device, "gid", s.GID, "qpn", s.QPN, "workers", len(s.Workers))
	budget := a.want.Budget
	a.helpers.Go(func() { a.takeCensuses(ctx, budget) })
	if a.growsAt > 0 {
		a.helpers.Go(func() { a.awaitMemory(ctx, budget) })
	}
	a.helpers.Go(func() { a.followTunnels(ctx) })
	a.helpers.Go(func() { a.doubtNames(ctx) })
	a.helpers.Go(func() {
		a.end(a.ifc.Wait())
		a.changed()
	})
}

// failure returns why the attachment has ended by itself, or nil.
func (a *attachment) failure() error {
	return cmp.Or(context.Cause(a.port.ctx), context.Cause(a.ended))
}

// update takes the settings that need nothing new.
func (a *attachment) update(w *want) {
	was := a.want
	a.want = w
	if !reflect.DeepEqual(was.Interface, w.Interface) {
		a.ifc.Reconfigure(w.Interface)
	}
	if !slices.Equal(was.hosts.Peers, w.hosts.Peers) || !slices.Equal(was.hosts.Networks, w.hosts.Networks) {
		a.ifc.SetHosts(w.hosts, a.port.relay.Load())
	}
}

func (a *attachment) status() (datapath.Status, error) {
	s, err := a.ifc.Snapshot()
	a.mu.Lock()
	defer a.mu.Unlock()
	s.CarrierReason = cmp.Or(s.CarrierReason, a.links.fault)
	s.Waiting = s.CarrierReason != ""
	return s, err
}

// detach gives back all but the TAP.
func (a *attachment) detach() {
	a.mu.Lock()
	a.current = nil
	a.mu.Unlock()
	a.release()
	a.mu.Lock()
	a.links = links{}
	a.mu.Unlock()
	a.leftAt = time.Now()
	if closed(a.port.started) {
		a.known = a.ifc.Known()
	}
}

func (a *attachment) release() {
	if a.underlay != nil {
		a.underlay.Close()
	}
	if a.stop != nil {
		a.stop()
	}
	if closed(a.port.started) { // or else the start has failed, and the port will be closed
		a.ifc.Remove()
	}
	a.helpers.Wait()
}
