package datapath

import (
	"time"

	"github.com/ipoibd/ipoibd/srq"
)

// sendPool is a port's send slots. Half of them are set aside for its interfaces
// in equal parts, so that the stalled peers of one cannot starve the others.
type sendPool struct {
	*srq.Pool
	payers [sendSlots]*Interface // nil for a slot that no TAP's frame has

	payer    *Interface // whose frames are being read
	withheld int        // from it: what the others have not used of their parts
}

// serve has one of all the interfaces pay for the slots that are taken from now on.
func (p *sendPool) serve(payer *Interface, all []*Interface) {
	p.payer, p.withheld = payer, 0
	for _, i := range all {
		if i != payer {
			p.withheld += max(sendSlots/2/len(all)-i.slots, 0)
		}
	}
}

// InUse counts the slots that are not to be had.
func (p *sendPool) InUse() int { return p.Pool.InUse() + p.withheld }

func (p *sendPool) Get(now time.Time) (srq.Slot, bool) {
	s, ok := p.Pool.Get(now)
	if ok {
		p.charge(s)
	}
	return s, ok
}

func (p *sendPool) Put(s srq.Slot) {
	p.transfer(s, nil)
	p.Pool.Put(s)
}

func (p *sendPool) charge(s srq.Slot) { p.transfer(s, p.payer) }

func (p *sendPool) transfer(s srq.Slot, to *Interface) {
	if from := p.payers[s]; from != nil {
		from.slots--
	}
	if p.payers[s] = to; to != nil {
		to.slots++
	}
}

// sendBuffers counts the slots in use, less the empty ones that wait for a frame.
func (p *Port) sendBuffers() int {
	n := p.pool.Pool.InUse()
	if p.hasSpare {
		n--
	}
	for _, i := range p.interfaces {
		if i.lanes != nil {
			for _, l := range i.lanes.all {
				n -= l.reading
			}
		}
	}
	return n
}
