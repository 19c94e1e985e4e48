package datapath

import (
	"maps"
	"slices"
	"sync"

	"github.com/ipoibd/ipoibd/verbs"
)

// share is the port's device as one interface's receive queues see it. It notes
// what they make, so that all of that can be given back while the port goes on.
type share struct {
	verbs.Device
	port *Port
	// giveBack is set while the interface is being made, by a goroutine that has borrowed the port.
	giveBack func()
	srq      verbs.SRQ

	mu       sync.Mutex // for set-up jobs
	regions  map[*region]struct{}
	loopback verbs.RC // the SRQ's, until it has closed
}

// newShare borrows the port until made is called.
func newShare(p *Port) *share {
	return &share{Device: p.device, port: p, giveBack: p.borrow(), regions: map[*region]struct{}{}}
}

func (s *share) made() {
	giveBack := s.giveBack
	s.giveBack = nil
	giveBack()
}

// aside makes set-up calls. If the port is borrowed, the loop has it back meanwhile.
func (s *share) aside(calls func()) {
	if s.giveBack != nil && s.port.info.SlowSetup {
		s.giveBack()
		defer func() { s.giveBack = s.port.borrow() }()
	}
	calls()
}

type region struct {
	verbs.Region
	share *share
}

func (s *share) Alloc(size int) (_ verbs.Region, err error) {
	r := &region{share: s}
	if s.aside(func() { r.Region, err = s.Device.Alloc(size) }); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.regions[r] = struct{}{}
	return r, nil
}

func (r *region) Free() error {
	r.share.mu.Lock()
	delete(r.share.regions, r)
	r.share.mu.Unlock()
	return r.Region.Free()
}

func (s *share) CreateSRQ(depth int, id uint64) (queue verbs.SRQ, err error) {
	if s.aside(func() { queue, err = s.Device.CreateSRQ(depth, id) }); err == nil {
		s.srq = queue
	}
	return queue, err
}

func (s *share) CreateRC(c verbs.RCConfig) (verbs.RC, error) {
	qp, err := s.Device.CreateRC(c)
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.loopback = qp
	}
	return qp, err
}

// closed is told of every QP that has closed and was no connection's.
func (s *share) closed(qpn verbs.QPN) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.loopback != nil && s.loopback.QPN() == qpn {
		s.loopback = nil
	}
}

// quiet closes the loopback QP, and reports whether there was none. No job may be under way.
func (s *share) quiet() bool {
	if s.loopback != nil {
		s.loopback.Close()
	}
	return s.loopback == nil
}

// release gives all back, once no QP is left, and then calls done.
func (s *share) release(done func()) {
	if s.srq != nil {
		s.srq.Destroy()
	}
	s.port.setup(func() {
		for _, r := range slices.Collect(maps.Keys(s.regions)) {
			_ = r.Free() // if that fails, it goes with the device
		}
	}, done)
}
