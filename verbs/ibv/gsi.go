package ibv

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/fabric/umad"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

// Every message of the connection manager has this class, version and method.
const (
	cmClass    = 0x07
	cmVersion  = 2
	methodSend = 0x03
)

// closeTimeout is how long Close goes on sending the MADs that were flushed before it.
const closeTimeout = time.Second

var errGSIMulticast = errors.New("QP 1 cannot join a multicast group")

// gsi is one class's share of QP 1, which only the kernel can
// hold, made to look like a UD QP.
//
// Sending can block, and holds a lock on its descriptor meanwhile. So a goroutine
// sends through one agent, while the owner receives through another. Responses
// come only to the agent that asked, so a class that has them uses one for both.
type gsi struct {
	dev              *device
	qpn              verbs.QPN
	receiver, sender *umad.Agent
	fd               int32
	outbox           chan mad // as deep as the send queue, so that it never blocks

	// The owner's alone.
	readable  bool
	recvDepth int
	buffers   []recv
	pending   []mad // for the next Flush
	sending   int
}

type mad struct {
	id   uint64
	data []byte
	to   umad.Address
}

// OpenGSI fails with [umad.ErrUnavailable] if libibumad or its device is missing.
func (d *device) OpenGSI(sendDepth, recvDepth int) (verbs.UD, error) {
	if sendDepth < 1 || recvDepth < 1 {
		return nil, fmt.Errorf("QP 1 cannot have queues of depth %d and %d", sendDepth, recvDepth)
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	if d.sysfs.kernelCM() {
		return nil, fmt.Errorf("%s: %w, the kernel's ib_cm", d.port.Name, verbs.ErrGSIBusy)
	}
	config := umad.Config{Class: cmClass, Version: cmVersion}
	sender, err := d.openUMAD(config)
	if err != nil {
		return nil, err
	}
	config.Methods = []uint8{methodSend}
	receiver, err := d.openUMAD(config)
	if err != nil {
		_ = sender.Close()
		return nil, err
	}
	return d.addGSI(verbs.GSIQPN, receiver, sender, sendDepth, recvDepth), nil
}

func (d *device) addGSI(qpn verbs.QPN, receiver, sender *umad.Agent, sendDepth, recvDepth int) *gsi {
	g := &gsi{
		dev:       d,
		qpn:       qpn,
		receiver:  receiver,
		sender:    sender,
		fd:        int32(receiver.FD()),
		outbox:    make(chan mad, sendDepth),
		recvDepth: recvDepth,
	}
	d.pkeys.Store(new(d.sysfs.state(d.gid.Index).PKeys))
	d.background.Go(g.sendAll)
	d.gsis.add(g)
	d.mailbox.send(func() {}) // so that a sleeping owner starts to watch the descriptor
	return g
}

func (g *gsi) QPN() verbs.QPN { return g.qpn }

func (*gsi) Close() {}

func (g *gsi) Attach(verbs.GID, verbs.LID) error { return errGSIMulticast }

func (g *gsi) Detach(verbs.GID, verbs.LID) error { return errGSIMulticast }

func (g *gsi) PostRecv(id uint64, b verbs.Buffer) error {
	switch {
	case g.dev.lost:
		return verbs.ErrNotReady
	case len(b.Data) <= verbs.GRHLen:
		return errNoRoomForGRH
	case len(g.buffers) == g.recvDepth:
		return verbs.ErrQueueFull
	}
	g.buffers = append(g.buffers, recv{id: id, buffer: b})
	return nil
}

func (g *gsi) PostSend(id uint64, b verbs.Buffer, to verbs.Destination) error {
	h, err := g.dev.ownAH(to.AH)
	switch {
	case g.dev.lost:
		return verbs.ErrNotReady
	case err != nil:
		return err
	case h.pkeyErr != nil:
		return h.pkeyErr
	case len(b.Data) > g.dev.port.MTU.Bytes():
		return verbs.ErrTooLong
	case g.sending == cap(g.outbox):
		return verbs.ErrQueueFull
	}
	g.sending++
	g.pending = append(g.pending, mad{id, b.Data, umad.Address{
		QPN:          to.QPN,
		QKey:         to.QKey,
		LID:          h.attr.dlid,
		SL:           h.attr.sl,
		PKeyIndex:    h.pkeyIndex,
		Global:       h.attr.global,
		GID:          h.attr.dgid,
		GIDIndex:     h.attr.sgidIndex,
		HopLimit:     h.attr.hopLimit,
		TrafficClass: h.attr.trafficClass,
		FlowLabel:    h.attr.flowLabel,
	}})
	return nil
}

func (g *gsi) flush() {
	for _, m := range g.pending {
		g.outbox <- m
	}
	g.pending = g.pending[:0]
}

func (g *gsi) sendAll() {
	d := g.dev
	for {
		select {
		case <-d.closed:
			// The owner's last MADs tell peers that their connections are over.
			for end := time.Now().Add(closeTimeout); len(g.outbox) > 0 && time.Now().Before(end); {
				m := <-g.outbox
				_ = g.sender.Send(m.data, m.to)
			}
			return
		case m := <-g.outbox:
			c := verbs.Completion{Kind: verbs.Sent, QPN: g.qpn, ID: m.id}
			if g.sender.Send(m.data, m.to) != nil {
				c.Status = verbs.GeneralError
			}
			d.mailbox.send(func() {
				if c.Status != verbs.Success {
					d.drops[drop.SendFailed]++
				}
				g.sending--
				d.report(c)
			})
		}
	}
}

// receive fills the posted buffers with waiting MADs. The rest stay with the
// kernel for the next turn, unless that too comes with no buffer posted.
func (g *gsi) receive() {
	d := g.dev
	g.readable = false
	if len(g.buffers) == 0 && len(d.ready) > 0 { // the owner may not have them back yet
		return
	}
	for range cmp.Or(len(g.buffers), batch) {
		data, from, err := g.receiver.Recv()
		if err != nil {
			d.lose()
		}
		if data == nil {
			return
		}
		last := len(g.buffers) - 1
		if last < 0 {
			d.drops[drop.NoUDBuffer]++
			continue
		}
		r := g.buffers[last]
		g.buffers = g.buffers[:last]
		c := verbs.Completion{Kind: verbs.Received, Status: verbs.LocalLengthError, QPN: g.qpn, ID: r.id}
		if copy(r.buffer.Data[verbs.GRHLen:], data) == len(data) {
			c.Status, c.Len, c.From = verbs.Success, len(data), g.source(from)
		}
		d.report(c)
	}
}

func (g *gsi) source(from umad.Address) verbs.Source {
	s := verbs.Source{QPN: from.QPN}
	if pkeys := *g.dev.pkeys.Load(); int(from.PKeyIndex) < len(pkeys) {
		s.PKey = pkeys[from.PKeyIndex]
	}
	if from.Global {
		s.GID = from.GID
	}
	if g.dev.port.LinkLayer == verbs.InfiniBand {
		s.LID, s.SL = from.LID, from.SL
	}
	return s
}

// abandon returns the posted buffers. Sends end by themselves.
func (g *gsi) abandon() {
	for _, r := range g.buffers {
		g.dev.report(verbs.Completion{Kind: verbs.Received, Status: verbs.Flushed, QPN: g.qpn, ID: r.id})
	}
	g.buffers, g.readable = nil, false
}

func (g *gsi) release() error {
	if g.sender == g.receiver {
		return g.sender.Close()
	}
	return errors.Join(g.receiver.Close(), g.sender.Close())
}
