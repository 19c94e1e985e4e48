package datapath

import (
	"encoding/binary"
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

// crowd is thousands of peers around one node of a rig, the hub. It moves the
// clock in steps of the network's delay, and turns only those that have work.
type crowd struct {
	*rig
	hub      *node
	visitors []*visitor
	byAddr   map[netip.Addr]*visitor
	woken    []*visitor // a packet reaches them in the next step
	timers   timer.Heap[*visitor]
	terms    cm.Interface  // what new visitors offer
	spent    time.Duration // in the hub's turns, by the real clock
}

func newCrowd(r *rig, hub *node) *crowd {
	c := &crowd{rig: r, hub: hub, byAddr: map[netip.Addr]*visitor{}}
	r.Filter = func(p underlay.Packet) bool {
		if v := c.byAddr[p.Dst]; v != nil {
			c.woken = append(c.woken, v)
		}
		return true
	}
	return c
}

func (c *crowd) step() {
	c.now = c.now.Add(c.Delay)
	woken := c.woken
	c.woken = nil
	for v, ok := c.timers.Expired(c.now); ok; v, ok = c.timers.Expired(c.now) {
		woken = append(woken, v)
	}
	for _, v := range woken {
		v.turn()
	}
	for _, n := range c.nodes {
		began := time.Now()
		for loop.Due(n.turn(), c.now) {
		}
		if n == c.hub {
			c.spent += time.Since(began)
		}
	}
}

func (c *crowd) run(d time.Duration) {
	c.wakeAll()
	for range d / c.Delay {
		c.step()
	}
}

// visitor is an engine and a connection manager, without a datapath and its memory. It takes small messages.
type visitor struct {
	crowd    *crowd
	address  arp.Address
	engine   *soft.Device
	gsi      verbs.UD
	srq      verbs.SRQ
	cm       *cm.Manager
	toHub    verbs.Destination
	qps      map[*cm.Conn]verbs.RC
	out      verbs.RC // once it is connected
	timer    timer.Timer[*visitor]
	buffers  [4][verbs.GRHLen + 256]byte // the first half is QP 1's
	received int
	ended    cm.Cause // of its last connection
}

// add makes a visitor, which asks the hub for a connection.
func (c *crowd) add() {
	n := len(c.visitors) + 1
	addr := netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)})
	v := &visitor{crowd: c, engine: must(soft.New(c.Attach(addr, 9000), nil, uint64(n))), qps: map[*cm.Conn]verbs.RC{}}
	c.visitors, c.byAddr[addr], v.timer.Owner = append(c.visitors, v), v, v
	v.address = arp.Address{Flags: arp.FlagRC, QPN: 0x1234, GID: v.engine.Port().GID}
	v.gsi, v.srq = must(v.engine.OpenGSI(16, len(v.buffers))), must(v.engine.CreateSRQ(len(v.buffers), 0))
	for id := range v.buffers {
		v.post(uint64(id))
	}
	v.cm = cm.New(cm.Config{Port: v.engine.Port(), Rand: c.random})
	terms := c.terms
	terms.QPN, terms.PKey, terms.ReceiveMTU = v.address.QPN, verbs.DefaultPKey, len(v.buffers[0])
	v.cm.Listen(terms)
	v.toHub = verbs.Destination{AH: must(v.engine.CreateAH(v.route().Path)), QPN: verbs.GSIQPN, QKey: verbs.GSIQKey}
	qp := v.newQP()
	v.qps[must(v.cm.Dial(c.now, cm.Dial{
		Route: v.route(), PeerQPN: c.hub.ifc.address.QPN, Interface: terms, QPN: qp.QPN(),
		AckTimeout: 12, Retry: 6, RNRRetry: 6, ResponseTimeout: 20,
	}))] = qp
	v.turn()
}

// admit adds visitors, a few at a time.
func (c *crowd) admit(count int) {
	for n := range count {
		if c.add(); n%32 == 0 {
			c.step()
		}
	}
	c.run(ms)
}

func (v *visitor) route() cm.Route {
	path := verbs.Path{DGID: v.crowd.hub.ifc.address.GID, PKey: verbs.DefaultPKey, Global: true}
	return cm.Route{Path: path, QPN: verbs.GSIQPN, QKey: verbs.GSIQKey, Via: verbs.GSIQPN}
}

func (v *visitor) newQP() verbs.RC {
	return must(v.engine.CreateRC(verbs.RCConfig{SRQ: v.srq, PKey: verbs.DefaultPKey, SendDepth: worker.SendDepth}))
}

func (v *visitor) post(id uint64) {
	if b := (verbs.Buffer{Data: v.buffers[id][:]}); int(id) < len(v.buffers)/2 {
		must(0, v.gsi.PostRecv(id, b))
	} else {
		must(0, v.srq.PostRecv(id, b))
	}
}

func (v *visitor) turn() {
	now := v.crowd.now
	var done [1]verbs.Completion
	for v.engine.Poll(now, done[:]) > 0 {
		switch w := done[0]; {
		case w.Kind != verbs.Received:
			continue
		case w.QPN == verbs.GSIQPN:
			_ = v.cm.Receive(now, v.route(), v.buffers[w.ID][verbs.GRHLen:][:w.Len]) // a repeat may be stray
		case w.Status == verbs.Success:
			v.received++
		}
		v.post(done[0].ID)
	}
	for e, ok := v.cm.NextEvent(); ok; e, ok = v.cm.NextEvent() {
		switch e.Params.RNRTimer = 1; e.Kind {
		case cm.Requested:
			v.qps[e.Conn] = v.newQP()
			must(0, v.qps[e.Conn].Connect(e.Params))
			v.cm.Accept(now, e.Conn, v.qps[e.Conn].QPN(), 6)
		case cm.Replied:
			v.out = v.qps[e.Conn]
			must(0, v.out.Connect(e.Params))
			v.cm.Confirm(now, e.Conn)
		case cm.Closed:
			v.ended = e.Cause
		default:
		}
	}
	for out, ok := v.cm.NextMAD(); ok; out, ok = v.cm.NextMAD() {
		must(0, v.gsi.PostSend(0, verbs.Buffer{Data: out.MAD[:]}, v.toHub))
	}
	v.engine.Flush(now)
	if next := v.engine.Deadline(); next.IsZero() {
		v.crowd.timers.Stop(&v.timer)
	} else {
		v.crowd.timers.Set(&v.timer, next)
	}
}

// send gives the hub's host a packet, and answer has that host send the visitor one.
func (v *visitor) send(ip packet.IP) {
	message := append(binary.BigEndian.AppendUint32(nil, uint32(packet.IPv4)<<16), ip...)
	must(0, v.out.PostSend(0, verbs.Buffer{Data: message}))
	v.turn()
}

func (v *visitor) answer(ip packet.IP) { v.crowd.hub.sendIP(v.address.MAC(), ip) }
