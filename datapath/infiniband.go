package datapath

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/samad"
	"github.com/ipoibd/ipoibd/internal/timer"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	agentDepth  = 256
	agentBuffer = verbs.GRHLen + mad.Len
)

// infiniBand is the subnet of a port that has a subnet manager. This file drives
// the administrator's client, paths.go uses its paths, and member.go its groups.
type infiniBand struct {
	port    *Port
	device  verbs.SubnetDevice
	sa      *sa.Client
	agent   *datagrams
	service *pathService // nil without a pathd

	state verbs.PortState
	// While the state is being read, reread and reregister gather what events ask for.
	reading, reread, reregister bool

	listingKernel bool // a job lists the kernel's groups

	members []*member
	byGID   map[verbs.GID][]*peer
	held    int // datagrams that wait for a path or a group
}

func newInfiniBand(p *Port) (*infiniBand, error) {
	device, ok := p.device.(verbs.SubnetDevice)
	if !ok {
		return nil, fmt.Errorf("%s is on InfiniBand, but its provider cannot reach the subnet administrator", p.info.Name)
	}
	ib := &infiniBand{port: p, device: device, byGID: map[verbs.GID][]*peer{}}
	agent, notices, err := ib.openAgent(verbs.AgentConfig{Class: uint8(mad.ClassSA), Version: samad.Version}, func(now time.Time, from verbs.Source, m []byte) error {
		return ib.sa.Receive(now, from, m)
	})
	if err != nil {
		return nil, fmt.Errorf("on InfiniBand, paths and groups come from the subnet administrator: %w", err)
	}
	ib.agent, ib.sa = agent, sa.New(sa.Config{Rand: p.config.random, Notices: notices})
	if p.config.Pathd != (verbs.GID{}) {
		if ib.service, err = ib.openService(); err != nil {
			return nil, err
		}
	}
	ib.setState(p.config.clock(), device.State())
	return ib, nil
}

// openAgent opens a class of QP 1, and reports whether its notices come here. Only one program on a port can have them.
func (ib *infiniBand) openAgent(c verbs.AgentConfig, receive func(time.Time, verbs.Source, []byte) error) (_ *datagrams, notices bool, _ error) {
	p := ib.port
	c.Methods, c.Depth, c.Window = []uint8{uint8(mad.MethodReport)}, agentDepth, sa.ResponseWindow
	qp, err := ib.device.OpenAgent(c)
	if errors.Is(err, verbs.ErrGSIBusy) {
		p.config.Log.Info("another program takes the port's notices, so changes of the subnet are found more slowly", "class", c.Class)
		c.Methods = nil
		qp, err = ib.device.OpenAgent(c)
	}
	if err != nil {
		return nil, false, err
	}
	d, err := p.newDatagrams(qp, agentDepth, agentBuffer, &p.drops, func(now time.Time, from verbs.Source, m []byte) {
		switch err := receive(now, from, m); {
		case err == nil:
		case errors.Is(err, sa.ErrStray), errors.Is(err, pathd.ErrStray):
			p.drops[drop.StrayMAD]++
		default:
			p.drops[drop.BadMAD]++
		}
	})
	return d, c.Methods != nil, err
}

func (ib *infiniBand) complete(now time.Time, c *verbs.Completion) {
	switch {
	case c.Kind == verbs.PortChanged, c.Kind == verbs.Reregister:
		ib.reread, ib.reregister = true, ib.reregister || c.Kind == verbs.Reregister
	case c.QPN == ib.agent.qp.QPN():
		ib.agent.complete(now, c)
	case ib.service != nil && c.QPN == ib.service.agent.qp.QPN():
		ib.service.agent.complete(now, c)
	}
}

func (ib *infiniBand) readState() {
	reregister := ib.reregister
	ib.reading, ib.reread, ib.reregister = true, false, false
	var state verbs.PortState
	ib.port.setup(func() { state = ib.device.State() }, func() {
		now := ib.port.config.clock()
		ib.reading = false
		ib.setState(now, state)
		if reregister {
			ib.sa.Reregister(now)
		}
	})
}

func (ib *infiniBand) setState(now time.Time, state verbs.PortState) {
	ib.state = state
	state.Active = state.Active && !ib.renamed()
	ib.sa.SetPort(now, state)
	for _, m := range ib.members {
		m.changed = true
	}
}

// renamed reports whether the port has lost the GID that its interfaces' addresses are made of.
func (ib *infiniBand) renamed() bool { return ib.state.Active && ib.state.GID != ib.port.info.GID }

// turn goes round until all is quiet, since the client and the connection manager give each other work.
func (ib *infiniBand) turn(now time.Time) {
	if due(ib.sa.Deadline(), now) {
		ib.sa.Tick(now)
	}
	if s := ib.service; s != nil {
		s.tick(now)
	}
	for news := true; news; {
		if ib.reread && !ib.reading {
			ib.readState()
		}
		for _, m := range ib.members {
			m.turn(now)
		}
		ib.port.manage(now)
		news = false
		for e, ok := ib.sa.NextEvent(); ok; e, ok = ib.sa.NextEvent() {
			news = true
			ib.handle(now, e)
		}
	}
	ib.sendMADs(now)
}

func (ib *infiniBand) handle(now time.Time, e sa.Event) {
	switch e.Kind {
	case sa.PathChanged:
		for _, p := range ib.byGID[e.Key.DGID] {
			ib.pathChanged(now, p, e.Key)
		}
	case sa.Flushed:
		ib.flush(now)
	case sa.Unanswered:
		ib.reread = true
	default:
		for _, m := range ib.members {
			if m.link == e.Link {
				m.handle(e)
			}
		}
	}
}

func (ib *infiniBand) sendMADs(now time.Time) {
	ib.listKernelGroups(now)
	for out, ok := ib.sa.NextMAD(); ok; out, ok = ib.sa.NextMAD() {
		ib.agent.sendMAD(now, &out.MAD, out.To, verbs.GSIQPN, verbs.GSIQKey)
	}
	if s := ib.service; s != nil {
		s.sendMADs(now)
	}
}

func (ib *infiniBand) deadline() time.Time {
	next := ib.sa.Deadline()
	if s := ib.service; s != nil {
		next = timer.Earliest(next, s.Deadline())
	}
	for _, m := range ib.members {
		next = timer.Earliest(next, m.deadline())
	}
	return next
}

func (ib *infiniBand) close(now time.Time) {
	if s := ib.service; s != nil {
		s.Close(now)
	}
	ib.sa.Close(now)
	ib.sendMADs(now)
}

func (ib *infiniBand) flushMADs(now time.Time) int {
	ib.sa.Tick(now)
	ib.sendMADs(now)
	return ib.sa.Leaving()
}

func (ib *infiniBand) fullKey(partition verbs.PKey) (verbs.PKey, bool) {
	if slices.Contains(ib.state.PKeys, partition.Full()) {
		return partition.Full(), true
	}
	at := slices.IndexFunc(ib.state.PKeys, func(key verbs.PKey) bool { return key.Admits(key) })
	if at < 0 {
		return 0, false
	}
	return ib.state.PKeys[at], true
}

func (ib *infiniBand) back(from verbs.Source, pkey verbs.PKey) verbs.Path {
	path := verbs.Path{DGID: from.GID, DLID: from.LID, SLID: ib.state.LID, PKey: pkey, SL: from.SL, MTU: verbs.MTU256}
	if from.GID != (verbs.GID{}) {
		const anyDistance = 255
		path.Global, path.HopLimit = true, anyDistance
	}
	return path
}

// hold keeps a datagram in q until its path or group is known.
func (ib *infiniBand) hold(i *Interface, q []message, m message) []message {
	if len(q) == handleQueue || ib.held == handlesQueue {
		i.discard(m, drop.QueueFull)
		return q
	}
	ib.held++
	return append(q, m)
}

// release passes on those of the held datagrams that are still worth sending.
func (ib *infiniBand) release(now time.Time, i *Interface, q []message, send func(message)) {
	ib.held -= len(q)
	for _, m := range q {
		if now.Sub(m.born) >= freshFor {
			i.discard(m, drop.Expired)
		} else {
			send(m)
		}
	}
}
