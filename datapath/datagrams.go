package datapath

import (
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/ring"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	udSendDepth = 1024
	udRecvDepth = 512
	// udBuffer takes the largest datagram of any port, whatever ours sends.
	udBuffer = verbs.GRHLen + 4096
)

// datagrams drives a UD QP, an interface's or QP 1, and keeps its receive buffers posted.
type datagrams struct {
	port    *Port
	qp      verbs.UD
	buffers verbs.Buffer
	receive func(now time.Time, from verbs.Source, payload []byte)
	drops   *drop.Counts
	sending ring.Ring[*handle] // of each send that has not completed
}

// datagram is a message with its destination, less the address handle.
type datagram struct {
	message
	via  *datagrams
	qpn  verbs.QPN
	qkey verbs.QKey
}

func (p *Port) newDatagrams(qp verbs.UD, depth int, drops *drop.Counts, receive func(time.Time, verbs.Source, []byte)) (*datagrams, error) {
	region, err := p.device.Alloc(depth * udBuffer)
	if err != nil {
		return nil, err
	}
	d := &datagrams{port: p, qp: qp, buffers: region.Buffer(), receive: receive, drops: drops}
	for id := range uint64(depth) {
		if err := qp.PostRecv(id, d.buffer(id)); err != nil {
			return nil, err
		}
	}
	return d, nil
}

func (d *datagrams) buffer(id uint64) verbs.Buffer {
	return d.buffers.Slice(int(id)*udBuffer, int(id+1)*udBuffer)
}

// send takes m, and sends it as soon as there is an address handle for the path.
func (d *datagrams) send(now time.Time, m message, path verbs.Path, qpn verbs.QPN, key verbs.QKey) {
	d.port.handles.send(now, path, datagram{m, d, qpn, key})
}

func (g datagram) post(h *handle) {
	d := g.via
	if d.qp.PostSend(uint64(g.slot), d.port.wire(g.message), verbs.Destination{AH: h.ah, QPN: g.qpn, QKey: g.qkey}) != nil {
		g.discard(drop.QueueFull)
		return
	}
	h.sending++
	d.sending.Push(h)
}

func (g datagram) discard(why drop.Reason) {
	g.via.drops[why]++
	g.via.port.pool.Put(g.slot)
}

func (d *datagrams) complete(now time.Time, c *verbs.Completion) {
	var err error
	switch c.Kind {
	case verbs.Sent:
		d.sending.Pop().sending--
		d.port.pool.Put(srq.Slot(c.ID))
		if c.Status != verbs.Success {
			d.drops[drop.SendFailed]++
		}
	case verbs.Received:
		b := d.buffer(c.ID)
		switch c.Status {
		case verbs.Success:
			d.receive(now, c.From, b.Data[verbs.GRHLen:][:c.Len])
		case verbs.Flushed:
			err = fmt.Errorf("a receive ended with %v", c.Status)
		default:
			d.drops[drop.Malformed]++
		}
		if err == nil {
			err = d.qp.PostRecv(c.ID, b)
		}
	default:
		err = errQPFailed
	}
	if err != nil {
		// The QPN is the interface's address, so there is no replacing this QP.
		d.port.fatal = fmt.Errorf("datagram QP %v on %s: %w", c.QPN, d.port.info.Name, err)
	}
}
