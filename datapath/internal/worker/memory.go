package worker

import (
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/verbs"
)

// memory is a worker's place in the process's budget.
type memory struct {
	*budget.Member
	queue *budget.Share // of a [verbs.Elastic]
}

func (w *Worker) joinBudget() {
	w.memory.Member = w.config.Budget.Join(func() { w.Post(w.fit) })
	if q, ok := w.config.Queue.(verbs.Elastic); ok {
		w.memory.queue = w.memory.Standby(budget.Step, q.MaxMemory())
		w.fitQueue()
	}
}

// fit brings all that the worker has to its shares.
func (w *Worker) fit() {
	w.pool.Fit()
	w.fitQueue()
	for _, l := range w.links {
		if l.srq != nil {
			l.srq.Fit(w.Now())
		}
	}
}

func (w *Worker) fitQueue() {
	if share := w.memory.queue; share != nil {
		w.config.Queue.(verbs.Elastic).LimitMemory(share.Limit())
	}
}

// datagramBuffers are an interface's. They are posted for good, so their number is chosen once.
type datagramBuffers struct {
	verbs.Region
	share *budget.Share
	depth int
}

// allocDatagramBuffers takes no more than an eighth of the budget, unless that is too little for a 64 KiB packet's fragments. It is a set-up call.
func (w *Worker) allocDatagramBuffers() (b datagramBuffers, err error) {
	const minDepth = 256
	b.depth = int(min(max(w.config.Budget.Total()/8/ud.BufferSize, minDepth), ud.RecvDepth))
	size := b.depth * ud.BufferSize
	b.Region, err = w.config.Queue.Alloc(size)
	if err == nil {
		b.share = w.memory.Share(int64(size), int64(size))
		b.share.Hold(int64(size))
	}
	return b, err
}

func (b datagramBuffers) free() {
	_ = b.Free() // if that fails, it goes with the device
	b.share.Close()
}

// handoffBytes returns the size of a pipe between two workers.
func (w *Worker) handoffBytes() int {
	const minBytes, maxBytes = 256 << 10, 4 << 20
	return int(min(max(w.config.Budget.Total()/64, minBytes), maxBytes))
}
