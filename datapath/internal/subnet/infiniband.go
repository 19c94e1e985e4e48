package subnet

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// Config describes the subnet of an InfiniBand port.
type Config struct {
	Device  verbs.Device
	Control *loop.Loop
	First   *worker.Worker
	Log     *slog.Logger
	Rand    rand.Source
	Drops   *drop.Counts
	// KernelGroups lists the groups that the kernel's interfaces need the port to stay in. Nil is none.
	KernelGroups func() sa.KernelGroups
	// GIDChanged, unless nil, hears that the port has to be opened anew.
	GIDChanged func()
	// Pathd, unless zero, is the GID of a path cache service to ask before the administrator.
	Pathd    verbs.GID
	PathdKey pathd.Key
}

// infiniBand drives the administrator's client. Its members use the paths and the groups.
type infiniBand struct {
	config Config
	device verbs.SubnetDevice
	gid    verbs.GID // that the interfaces' addresses are made of
	sa     *sa.Client
	agent  *worker.Agent

	pathd        *pathd.Client // or nil
	pathdAgent   *worker.Agent
	pathdFailing bool // as was last logged

	state verbs.PortState
	// While the state is being read, reread and reregister gather what events ask for.
	reading, reread, reregister bool
	listingKernel               bool

	members []*member
}

// NewInfiniBand returns the subnet of a port that has a subnet manager. The first worker must not run yet.
func NewInfiniBand(c Config) (Subnet, error) {
	device, ok := c.Device.(verbs.SubnetDevice)
	if !ok {
		return nil, fmt.Errorf("%s is on InfiniBand, but its provider cannot reach the subnet administrator", c.Device.Port().Name)
	}
	ib := &infiniBand{config: c, device: device, gid: device.Port().GID}
	agent, notices, err := ib.openAgent(verbs.AgentConfig{Class: uint8(mad.ClassSA), Version: samad.Version},
		func(now time.Time, from verbs.Source, m []byte) error { return ib.sa.Receive(now, from, m) })
	if err != nil {
		return nil, fmt.Errorf("on InfiniBand, paths and groups come from the subnet administrator: %w", err)
	}
	ib.agent, ib.sa = agent, sa.New(sa.Config{Rand: c.Rand, Notices: notices})
	if c.Pathd != (verbs.GID{}) {
		ib.pathdAgent, notices, err = ib.openAgent(verbs.AgentConfig{Class: uint8(pathd.Class), Version: pathd.ClassVersion, OUI: pathd.OUI},
			func(now time.Time, from verbs.Source, m []byte) error { return ib.pathd.Receive(now, from, m) })
		if err != nil {
			return nil, fmt.Errorf("--pathd: %w", err)
		}
		ib.pathd = pathd.NewClient(ib.sa, pathd.ClientConfig{Server: c.Pathd, Key: c.PathdKey, Rand: c.Rand, Notices: notices})
	}
	ib.setState(c.Control.Now(), device.State())
	return ib, nil
}

// openAgent opens a class of QP 1, and reports whether its notices come here. Only one program on a port can have them.
func (ib *infiniBand) openAgent(c verbs.AgentConfig, receive func(time.Time, verbs.Source, []byte) error) (_ *worker.Agent, notices bool, _ error) {
	c.Methods, c.Depth, c.Window = []uint8{uint8(mad.MethodReport)}, worker.AgentDepth, sa.ResponseWindow
	qp, err := ib.device.OpenAgent(c)
	if errors.Is(err, verbs.ErrGSIBusy) {
		ib.config.Log.Info("another program takes the port's notices, so changes of the subnet are found more slowly", "class", c.Class)
		c.Methods = nil
		qp, err = ib.device.OpenAgent(c)
	}
	if err != nil {
		return nil, false, err
	}
	agent, err := ib.config.First.NewAgent(qp, func(now time.Time, from verbs.Source, m []byte) {
		switch err := receive(now, from, m); {
		case err == nil:
		case errors.Is(err, sa.ErrStray), errors.Is(err, pathd.ErrStray):
			ib.config.Drops[drop.StrayMAD]++
		default:
			ib.config.Drops[drop.BadMAD]++
		}
	})
	return agent, c.Methods != nil, err
}

// OpenUD gives the MTU that all must support until the group tells (RFC 4391 §7).
func (ib *infiniBand) OpenUD(partition verbs.PKey) (worker.UD, Terms, error) {
	qp, err := ib.device.ReserveUD(ud.SendDepth, ud.RecvDepth)
	terms := Terms{Keys: ud.Keys{PKey: partition}, MTU: min(verbs.MTU2048, ib.device.Port().MTU)}
	return worker.UD{QP: qp, Broadcast: arp.BroadcastMGID(partition)}, terms, err
}

func (ib *infiniBand) Back(from verbs.Source, pkey verbs.PKey) verbs.Path {
	path := verbs.Path{DGID: from.GID, DLID: from.LID, SLID: ib.state.LID, PKey: pkey, SL: from.SL, MTU: verbs.MTU256}
	if from.GID != (verbs.GID{}) {
		const anyDistance = 255
		path.Global, path.HopLimit = true, anyDistance
	}
	return path
}

func (ib *infiniBand) PortChanged(reregister bool) {
	ib.reread, ib.reregister = true, ib.reregister || reregister
}

func (ib *infiniBand) readState() {
	control, reregister := ib.config.Control, ib.reregister
	ib.reading, ib.reread, ib.reregister = true, false, false
	var state verbs.PortState
	control.Start(func() { state = ib.device.State() }, func() {
		ib.reading = false
		ib.setState(control.Now(), state)
		if reregister {
			ib.sa.Reregister(control.Now())
		}
	})
}

func (ib *infiniBand) setState(now time.Time, state verbs.PortState) {
	ib.state = state
	state.Active = state.Active && !ib.renamed()
	ib.sa.SetPort(now, state)
	if ib.renamed() && ib.config.GIDChanged != nil {
		ib.config.GIDChanged()
	}
	for _, m := range ib.members {
		m.changed = true
	}
}

// renamed reports whether the port has lost the GID that its interfaces' addresses are made of.
func (ib *infiniBand) renamed() bool { return ib.state.Active && ib.state.GID != ib.gid }

func (ib *infiniBand) Turn(now time.Time) {
	if loop.Due(ib.sa.Deadline(), now) {
		ib.sa.Tick(now)
	}
	ib.tickPathd(now)
	for news := true; news; {
		for _, m := range ib.members {
			m.turn(now)
		}
		news = false
		for e, ok := ib.sa.NextEvent(); ok; e, ok = ib.sa.NextEvent() {
			news = true
			ib.handle(now, e)
		}
	}
	if ib.reread && !ib.reading {
		ib.readState()
	}
	if !ib.listingKernel && ib.sa.BeginListing() {
		ib.listKernelGroups()
	}
	send(ib.agent, ib.sa.NextMAD)
	if ib.pathd != nil {
		send(ib.pathdAgent, ib.pathd.NextMAD)
	}
}

func send(agent *worker.Agent, next func() (sa.Outgoing, bool)) {
	for out, ok := next(); ok; out, ok = next() {
		agent.Send(&out.MAD, ud.Destination{Path: out.To, QPN: verbs.GSIQPN, QKey: verbs.GSIQKey}, false)
	}
}

func (ib *infiniBand) tickPathd(now time.Time) {
	if ib.pathd == nil {
		return
	}
	if loop.Due(ib.pathd.Deadline(), now) {
		ib.pathd.Tick(now)
	}
	err := ib.pathd.Err()
	if err != nil && !ib.pathdFailing {
		ib.config.Log.Warn("asking the subnet administrator in pathd's place", "pathd", ib.config.Pathd, "reason", err)
	}
	ib.pathdFailing = err != nil
}

func (ib *infiniBand) listKernelGroups() {
	groups := sa.KernelGroups{Complete: true}
	ib.listingKernel = true
	ib.config.Control.Start(func() {
		if list := ib.config.KernelGroups; list != nil {
			groups = list()
		}
	}, func() {
		ib.listingKernel = false
		ib.sa.SetKernelGroups(ib.config.Control.Now(), groups)
	})
}

func (ib *infiniBand) handle(now time.Time, e sa.Event) {
	if e.Kind == sa.Flushed {
		ib.config.First.FlushHandles()
	}
	ib.reread = ib.reread || e.Kind == sa.Unanswered
	for _, m := range ib.members {
		m.handle(now, e)
	}
}

func (ib *infiniBand) Deadline() time.Time {
	next := ib.sa.Deadline()
	if ib.pathd != nil {
		next = timer.Earliest(next, ib.pathd.Deadline())
	}
	for _, m := range ib.members {
		next = timer.Earliest(next, m.deadline())
	}
	return next
}

func (ib *infiniBand) Close(now time.Time) {
	if ib.pathd != nil {
		ib.pathd.Close(now)
	}
	ib.sa.Close(now)
}

func (ib *infiniBand) Leaving() int { return ib.sa.Leaving() }
