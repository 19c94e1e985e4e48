package daemon

import (
	"context"
	"fmt"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/verbs"
)

// workerBudget is the least of the budget for which a worker is worth what it holds even when idle.
const workerBudget = 32 << 20

// censusBudget is the least under which the census is loaded. That takes about 10 MiB for a moment.
const censusBudget = 24 << 20

// Under these budgets, an interface gets fewer datagram buffers and a card a smaller completion queue.
const (
	datagramBudget = 64 << 20
	cardBudget     = 256 << 20
)

// While an interface is smaller than it might be, the budget is read every growEvery. It has to be large enough growAfter times in a row.
const (
	growEvery = 2 * time.Second
	growAfter = 3
)

// growsAt returns the budget for which an interface that is sized now would be worth opening anew, or 0.
// That is twice the present one, so a budget that wavers costs nothing. On InfiniBand none is worth it:
// a link that works would lose its address, and stay down while the subnet manager is.
func (w *want) growsAt() int64 {
	if w.at.LinkLayer == verbs.InfiniBand {
		return 0
	}
	ample := int64(datagramBudget)
	if w.at.Provider == verbs.IBV {
		ample = cardBudget
	} else if !w.workersGiven {
		ample = max(ample, int64(w.Interface.UsableWorkers())*workerBudget)
	}
	if total := w.Budget.Total(); total < ample {
		return max(2*total, datagramBudget)
	}
	return 0
}

// awaitMemory calls for a new port once the budget has outgrown what was chosen for good. The pools follow it by themselves.
func (a *attachment) awaitMemory(ctx context.Context, b *budget.Budget) {
	for times, tick := 0, time.Tick(growEvery); times < growAfter; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		times++
		if b.Refresh(); b.Total() < a.growsAt {
			times = 0
		}
	}
	a.port.mayGrow.Store(true)
	a.changed()
}

// affordableWorkers halves the workers until the budget has room for them, unless their number was given.
func (a *attachment) affordableWorkers() int {
	w := a.want
	wanted, total := w.Interface.UsableWorkers(), w.Budget.Total()
	workers := wanted
	for !w.workersGiven && workers > 1 && int64(workers)*workerBudget > total {
		workers /= 2
	}
	if workers < wanted {
		a.log.Info("running fewer workers", "reason", fmt.Sprintf("memory is short: the budget is %s", units.BytesSize(float64(total))))
	}
	return workers
}
