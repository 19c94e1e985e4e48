package datapath

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

// Carrier is how the connection manager's MADs travel. Every port accepts them in-band.
type Carrier string

// The carriers.
const (
	// AutoCarrier is QP1 on the embedded engine, which has its own, and InBand on a card.
	// There the kernel's ib_cm needs QP 1, and may be loaded at any time.
	AutoCarrier Carrier = ""
	// QP1 is the standard way, which reaches kernel peers too.
	QP1 Carrier = "qp1"
	// InBand wraps MADs in IPoIB frames on the interface's UD QP. Only ipoibd understands that.
	InBand Carrier = "in-band"
)

const (
	gsiDepth = 256
	// maxFinalMADs is one for each connection that a port can have.
	maxFinalMADs = 2 * maxPeers
)

func (p *Port) openCarrier() error {
	if p.config.CM == InBand || p.config.CM == AutoCarrier && p.info.Provider != verbs.Soft {
		return nil
	}
	qp, err := p.device.OpenGSI(gsiDepth, gsiDepth)
	if err != nil {
		return fmt.Errorf("%w: make QP 1 available, or use --cm in-band", err)
	}
	p.gsi, err = p.newDatagrams(qp, gsiDepth, udBuffer, &p.drops, func(now time.Time, from verbs.Source, mad []byte) {
		// Answer with our own membership of the sender's partition.
		pkey := from.PKey
		for _, i := range p.interfaces {
			if i.pkey.Admits(from.PKey) {
				pkey = i.pkey
			}
		}
		// Outside the partitions in use, no gate has said that the sender may be answered.
		if p.info.Provider == verbs.Soft && !slices.ContainsFunc(p.interfaces, func(i *Interface) bool { return i.stage != waiting && i.pkey == pkey }) {
			p.drops[drop.BadPKey]++
			return
		}
		p.receiveMAD(now, from, verbs.GSIQPN, pkey, mad)
	})
	return err
}

// route returns how to reach a peer's connection manager.
func (p *peer) route(path verbs.Path) cm.Route {
	if i := p.ifc; i.port.gsi == nil || !p.address.RC() {
		return cm.Route{Path: path, QPN: p.address.QPN, QKey: i.qkey, Via: i.address.QPN}
	}
	return cm.Route{Path: path, QPN: verbs.GSIQPN, QKey: verbs.GSIQKey, Via: verbs.GSIQPN}
}

func (p *Port) receiveMAD(now time.Time, from verbs.Source, via verbs.QPN, pkey verbs.PKey, mad []byte) {
	back := cm.Route{Path: p.subnet.back(from, pkey), QPN: from.QPN, QKey: verbs.GSIQKey, Via: via}
	if via != verbs.GSIQPN {
		back.QKey = p.interfaceAt(via).qkey
	}
	switch err := p.cm.Receive(now, back, mad); {
	case err == nil:
	case errors.Is(err, cm.ErrStray):
		p.drops[drop.StrayMAD]++
	case errors.Is(err, cm.ErrLimit):
		p.drops[drop.PeerLimit]++
	default:
		p.drops[drop.BadMAD]++
	}
}

// manage runs the connection manager's timers, acts on its events and sends its MADs.
func (p *Port) manage(now time.Time) {
	if due(p.cm.Deadline(), now) {
		p.cm.Tick(now)
	}
	for e, ok := p.cm.NextEvent(); ok; e, ok = p.cm.NextEvent() {
		c := p.byCM[e.Conn]
		switch e.Kind {
		case cm.Requested:
			if i := p.interfaceAt(e.Interface); i != nil && i.stage == serving {
				i.accept(now, e)
			} else {
				p.cm.Reject(now, e.Conn, cm.NoResources)
			}
		case cm.Replied:
			c.replied(now, e)
		case cm.Established:
			c.established(now)
		case cm.Closed:
			c.ended(now, e.Cause)
		}
	}
	p.sendMADs(now)
}

// sendMADs sends the manager's MADs. Those that end connections go only as fast as their QPs take them.
func (p *Port) sendMADs(now time.Time) {
	for out, ok := p.cm.NextMAD(); ok; out, ok = p.cm.NextMAD() {
		switch {
		case !p.mayAnswer(now, out.Route.Path.DGID):
			p.drops[drop.PeerLimit]++
		case out.Final && p.finalMADs.Len() == maxFinalMADs:
			p.drops[drop.QueueFull]++
		case out.Final:
			p.finalMADs.Push(out)
			p.sendFinalMADs(now)
		default:
			p.sendMAD(now, &out)
		}
	}
	p.sendFinalMADs(now)
}

func (p *Port) sendFinalMADs(now time.Time) {
	for p.finalMADs.Len() > 0 {
		out := p.finalMADs.At(0)
		if qp := p.qpOf(out.Route); qp != nil && !qp.hasRoom(now) {
			return
		}
		p.sendMAD(now, out)
		p.finalMADs.Pop()
	}
}

// qpOf returns the QP by which a route leaves, or nil if its interface has gone.
func (p *Port) qpOf(r cm.Route) *datagrams {
	if r.Via == verbs.GSIQPN {
		return p.gsi
	}
	if i := p.interfaceAt(r.Via); i != nil {
		return i.ud
	}
	return nil
}

func (p *Port) sendMAD(now time.Time, out *cm.Outgoing) {
	r := out.Route
	qp := p.qpOf(r)
	if qp == nil {
		return
	}
	if qp == p.gsi {
		qp.sendMAD(now, &out.MAD, r.Path, r.QPN, r.QKey)
		return
	}
	s, ok := p.pool.Get(now)
	if !ok {
		p.drops[drop.QueueFull]++ // the manager repeats what matters
		return
	}
	qp.send(now, p.seal(now, s, packet.InBandCM, copy(p.body(s), out.MAD[:])), r.Path, r.QPN, r.QKey)
}

// interfaceAt returns the interface that has a UD QPN, or nil.
func (p *Port) interfaceAt(qpn verbs.QPN) *Interface {
	for _, i := range p.interfaces {
		if i.address.QPN == qpn && i.stage != closing {
			return i
		}
	}
	return nil
}
