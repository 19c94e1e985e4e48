package datapath

import (
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// Close goes on sending while that gets anywhere: it gives up after closeStall
// without progress, and after closeLimit in all.
const (
	closeStall = time.Second
	closeLimit = 10 * time.Second
	closeTurn  = 10 * time.Millisecond
)

// Close tells the peers that their connections are over, leaves the port's groups,
// and closes the device. Run must have returned. The TAPs are not used.
func (p *Port) Close() error {
	p.jobs.close()
	p.closing = true
	p.handles.abandon()
	now := p.config.clock()
	for _, i := range p.interfaces {
		p.cm.Unlisten(i.address.QPN)
		p.subnet.shut(now, i)
		i.ud.receive = func(time.Time, verbs.Source, []byte) {}
	}
	for _, c := range p.byCM {
		p.cm.Disconnect(now, c.cm)
		p.sendMADs(now)
	}
	p.flushMADs()
	now = p.config.clock()
	p.subnet.close(now)
	p.device.Flush(now)
	return p.device.Close()
}

// flushMADs is the loop, with nothing to do but to send MADs.
func (p *Port) flushMADs() {
	began := time.Now()
	progressAt, least := began, -1
	for p.fatal == nil && time.Since(progressAt) < closeStall && time.Since(began) < closeLimit {
		now := p.config.clock()
		for n := range p.device.Poll(now, p.completions[:]) {
			if c := &p.completions[n]; c.Kind == verbs.DeviceLost || p.byQPN[c.QPN] == nil && (c.Kind == verbs.Sent || c.Kind == verbs.Received) {
				p.complete(now, c)
			}
		}
		p.sendMADs(now)
		left := p.subnet.flushMADs(now) + p.unsentMADs()
		p.device.Flush(now)
		if left == 0 {
			return
		}
		if least < 0 || left < least {
			progressAt, least = time.Now(), left
		}
		if p.device.Wait(nil, now.Add(closeTurn)) != nil {
			return
		}
	}
}

// unsentMADs counts the connection manager's MADs that have not left, and the datagrams before them.
func (p *Port) unsentMADs() int {
	n := p.finalMADs.Len()
	if p.gsi != nil {
		n += p.gsi.sending.Len()
	}
	for _, i := range p.interfaces {
		n += i.ud.sending.Len()
	}
	return n
}
