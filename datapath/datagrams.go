package datapath

import (
	"errors"
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/internal/ring"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	udSendDepth = 1024
	udRecvDepth = 512
	// finalBurst is how full a send queue may be for a MAD that can wait. It is half of the shortest.
	finalBurst = min(gsiDepth, handleQueue) / 2
	// udBuffer takes the largest datagram of any port, whatever ours sends.
	udBuffer = verbs.GRHLen + 4096
)

// datagrams drives a UD QP, an interface's or QP 1, and keeps its receive buffers posted.
type datagrams struct {
	port        *Port
	qp          verbs.UD
	buffers     verbs.Buffer
	depth, size int // of the buffers
	receive     func(now time.Time, from verbs.Source, payload []byte)
	drops       *drop.Counts
	fail        func(error)
	broke       func(time.Time, error) // follows the stop of a QP that has failed; nil if that is its end
	waiting     int                    // sends that wait for their address handle
	sending     ring.Ring[*handle]     // of each send that has not completed
	traffic     Traffic
}

// datagram is a message with its destination, less the address handle.
type datagram struct {
	message
	via  *datagrams
	qpn  verbs.QPN
	qkey verbs.QKey
}

// newDatagrams starts a QP that the port cannot do without.
func (p *Port) newDatagrams(qp verbs.UD, depth, size int, drops *drop.Counts, receive func(time.Time, verbs.Source, []byte)) (*datagrams, error) {
	d := &datagrams{port: p, depth: depth, size: size, receive: receive, drops: drops, fail: func(err error) { p.fatal = err }}
	if err := d.alloc(p.device); err != nil {
		return nil, err
	}
	return d, d.start(qp)
}

func (d *datagrams) alloc(from verbs.Device) error {
	region, err := from.Alloc(d.depth * d.size)
	if err == nil {
		d.buffers = region.Buffer()
	}
	return err
}

// start gives all the buffers to a QP.
func (d *datagrams) start(qp verbs.UD) error {
	d.qp = qp
	for id := range uint64(d.depth) {
		if err := qp.PostRecv(id, d.buffer(id)); err != nil {
			return err
		}
	}
	return nil
}

// stoppedQP stands in for a QP that has no keys. It sends nothing, and collects the receive buffers.
type stoppedQP struct {
	verbs.UD
	buffers int
}

func (*stoppedQP) PostSend(uint64, verbs.Buffer, verbs.Destination) error { return verbs.ErrNotReady }

func (q *stoppedQP) PostRecv(uint64, verbs.Buffer) error {
	q.buffers++
	return nil
}

func (d *datagrams) stop() {
	if !d.stopped() {
		d.qp = &stoppedQP{UD: d.qp}
	}
}

// resume undoes stop, once the QP is drained.
func (d *datagrams) resume() {
	if err := d.start(d.provided()); err != nil {
		d.die(err)
	}
}

// provided returns the provider's QP, stopped or not.
func (d *datagrams) provided() verbs.UD {
	if q, stopped := d.qp.(*stoppedQP); stopped {
		return q.UD
	}
	return d.qp
}

func (d *datagrams) stopped() bool {
	_, stopped := d.qp.(*stoppedQP)
	return stopped
}

// drained reports whether a stopped QP has given back all that it held.
func (d *datagrams) drained() bool {
	q, stopped := d.qp.(*stoppedQP)
	return stopped && q.buffers == d.depth && d.sending.Len() == 0
}

func (d *datagrams) buffer(id uint64) verbs.Buffer {
	return d.buffers.Slice(int(id)*d.size, int(id+1)*d.size)
}

// send takes m, and sends it as soon as there is an address handle for the path.
func (d *datagrams) send(now time.Time, m message, path verbs.Path, qpn verbs.QPN, key verbs.QKey) {
	if g := d.port.gateOf(path.PKey); !path.DGID.IsMulticast() && !g.Admits(path.DGID) {
		g.ifc.discard(m, drop.NotAllowed) // whoever named that host was not it
		return
	}
	d.port.handles.send(now, path, datagram{m, d, qpn, key})
}

// hasRoom reports whether a MAD that can wait may be sent now: it will not be dropped, and leaves room for others.
func (d *datagrams) hasRoom(now time.Time) bool {
	hs := &d.port.handles
	if d.sending.Len()+d.waiting >= finalBurst || hs.creating >= maxCreating/2 || hs.waiting >= handlesQueue/2 {
		return false
	}
	s, ok := d.port.pool.Get(now)
	if ok {
		d.port.pool.Put(s)
	}
	return ok
}

// sendMAD sends a copy of m, which has no IPoIB header and takes its place.
func (d *datagrams) sendMAD(now time.Time, m *mad.MAD, path verbs.Path, qpn verbs.QPN, key verbs.QKey) {
	s, ok := d.port.pool.Get(now)
	if !ok {
		d.drops[drop.QueueFull]++ // its sender repeats what matters
		return
	}
	d.send(now, message{slot: s, size: copy(d.port.pool.Buffer(s).Data, m[:]) - headerLen}, path, qpn, key)
}

func (g datagram) post(h *handle) {
	d := g.via
	switch err := d.qp.PostSend(uint64(g.slot), d.port.wire(g.message), verbs.Destination{AH: h.ah, QPN: g.qpn, QKey: g.qkey}); {
	case err == nil:
		h.sending++
		d.sending.Push(h)
		if etherType(d.port.wire(g.message).Data) != packet.InBandCM {
			d.traffic.Sent.add(g.size)
		}
	case errors.Is(err, verbs.ErrNotReady):
		g.discard(drop.LinkDown)
	default:
		g.discard(drop.QueueFull)
	}
}

func (g datagram) discard(why drop.Reason) {
	g.via.drops[why]++
	g.via.port.pool.Put(g.slot)
}

func (d *datagrams) complete(now time.Time, c *verbs.Completion) {
	switch c.Kind {
	case verbs.Sent:
		d.sending.Pop().sending--
		d.port.pool.Put(srq.Slot(c.ID))
		if c.Status != verbs.Success {
			d.drops[drop.SendFailed]++
			if d.broke != nil { // the send queue has stopped
				d.failed(now, fmt.Errorf("a send ended with %v", c.Status))
			}
		}
	case verbs.Received:
		b := d.buffer(c.ID)
		switch c.Status {
		case verbs.Success:
			d.receive(now, c.From, b.Data[verbs.GRHLen:][:c.Len])
		case verbs.Flushed:
			d.failed(now, fmt.Errorf("a receive ended with %v", c.Status))
		default:
			d.drops[drop.Malformed]++
		}
		if err := d.qp.PostRecv(c.ID, b); err != nil {
			d.die(err)
		}
	default:
		d.failed(now, errQPFailed)
	}
}

// failed acts on a sign that the QP is in an error state, as is expected of a stopped one.
func (d *datagrams) failed(now time.Time, err error) {
	switch {
	case d.stopped():
	case d.broke == nil:
		d.die(err)
	default:
		d.stop()
		d.broke(now, err)
	}
}

// die ends the QP's owner. The QPN is an interface's address, so there is no replacing this QP.
func (d *datagrams) die(err error) {
	d.fail(fmt.Errorf("datagram QP %v on %s: %w", d.qp.QPN(), d.port.info.Name, err))
}
