package daemon

import (
	"fmt"

	"github.com/docker/go-units"
)

// workerBudget is the least of the budget for which a worker is worth what it holds even when idle.
const workerBudget = 32 << 20

// censusBudget is the least under which the census is loaded. That takes about 10 MiB for a moment.
const censusBudget = 24 << 20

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
