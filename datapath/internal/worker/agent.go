package worker

import (
	"fmt"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// AgentDepth is that of each work queue of a share of QP 1.
	AgentDepth = 256
	// AgentMemory is what one takes at most.
	AgentMemory = AgentDepth * ud.BufferSize
)

// Agent is a share of QP 1, which the first worker drives for the control loop.
type Agent struct {
	worker *Worker
	qp     *ud.QP
}

// NewAgent takes charge of a QP that the port cannot do without. It is for the first worker, before that runs.
// receive is called on the control loop.
func (w *Worker) NewAgent(qp verbs.UD, receive func(now time.Time, from verbs.Source, mad []byte)) (*Agent, error) {
	region, err := w.config.Queue.Alloc(AgentMemory)
	if err != nil {
		return nil, err
	}
	handle := func(now time.Time, e *Event, mad []byte) { receive(now, e.From, mad) }
	a := &Agent{w, ud.NewQP(ud.Config{
		QP: qp, Buffers: region.Buffer().Slice(0, AgentMemory), Depth: AgentDepth, SendDepth: AgentDepth, Handles: w.handles, Account: w.account,
		Receive: func(_ time.Time, from verbs.Source, mad []byte) {
			if !w.report(handle, Event{Kind: MAD, From: from}, mad) {
				w.account.Drops[drop.QueueFull]++
			}
		},
		Failed: func(_ time.Time, err error) { w.config.Fail(fmt.Errorf("QP 1 of %s: %w", w.port.Name, err)) },
	})}
	a.qp.Start(w.Now())
	w.agents = append(w.agents, a.qp)
	return a, nil
}

// Send sends a copy of m, as [ud.QP.SendMAD] does.
func (a *Agent) Send(m *mad.MAD, to ud.Destination, final bool) {
	wire := slices.Clone(m[:])
	a.worker.Post(func() { a.qp.SendMAD(a.worker.Now(), wire, to, final) })
}

// FlushHandles has the first worker make its address handles anew.
func (w *Worker) FlushHandles() { w.Post(w.handles.Flush) }
