package srq

import "github.com/ipoibd/ipoibd/verbs"

// closer is the part of a Queue that ends it while its device goes on.
type closer struct {
	jobs    int // set-up jobs under way
	closing bool
	closed  func()
}

func (q *Queue) setup(work, done func()) {
	q.jobs++
	q.cfg.Setup(work, func() {
		q.jobs--
		done()
		q.continueClose()
	})
}

// Close gives back the SRQ and all memory, and then calls done. The caller's QPs on the SRQ must have closed.
// Until then, Handle still needs the completions.
func (q *Queue) Close(done func()) {
	q.closing, q.closed = true, done
	q.continueClose()
}

func (q *Queue) continueClose() {
	if q.closed == nil || q.jobs > 0 {
		return
	}
	if l := &q.loop; l.qp != nil {
		l.closing = true
		l.qp.Close()
		return
	}
	done := q.closed
	q.closed = nil
	q.srq.Destroy()
	q.pool.share.Close()
	var regions []verbs.Region
	for _, c := range q.pool.chunks {
		if c.region != nil {
			regions = append(regions, c.region)
		}
	}
	q.cfg.Setup(func() {
		for _, r := range regions {
			_ = r.Free() // if that fails, it goes with the device
		}
	}, done)
}
