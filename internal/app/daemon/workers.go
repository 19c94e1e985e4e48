package daemon

import (
	"cmp"
	"errors"
	"runtime"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/ibv"
)

// maxDefaultWorkers is about what 100 Gb/s takes. More cost memory and connections, and have to be asked for.
const maxDefaultWorkers = 8

// cpus is how many the process may use, by its affinity and its cgroup's quota.
var cpus = runtime.GOMAXPROCS(0)

// defaultWorkers is one for each CPU, as long as each can have the whole floor of receive buffers.
func defaultWorkers(receive srq.Config) int {
	return min(cpus, maxDefaultWorkers, receive.FullParts())
}

// fitWorkers halves the workers on cards until the limit on locked memory has room for them, or there is one.
func (g *Group) fitWorkers(wants []*want) {
	var short error
	for limit := verbs.MaxQueues / 2; limit > 0; limit /= 2 {
		err := checkMemory(wants)
		if err == nil {
			break
		}
		for _, w := range wants {
			if w.place.Provider == verbs.IBV && w.Interface.UsableWorkers() > limit {
				w.Interface.Workers, short = limit, cmp.Or(short, err)
			}
		}
	}
	if short != nil && checkMemory(wants) == nil {
		g.log.Info("running fewer workers", "reason", short)
	}
}

// checkMemory returns why the cards' ports may not lock what they need.
// It counts each further worker's queue as a port with no buffers of its own, and one more for the rings of their QPs.
func checkMemory(wants []*want) error {
	var pinned []int
	for place, all := range byPort(wants) {
		if place.Provider == verbs.IBV {
			queues := make([]int, datapath.MaxWorkers(all...))
			queues[0] = int(datapath.MaxMemory(all...))
			pinned = append(pinned, queues...)
			if len(queues) > 1 {
				pinned = append(pinned, 0)
			}
		}
	}
	if len(pinned) == 0 {
		return nil
	}
	return ibv.CheckMemory(pinned...)
}

// openQueues gives the TAP a queue for each worker, or one where it cannot have more.
func (a *attachment) openQueues() (queues []datapath.Queue, _ error) {
	w := a.want
	opened, err := a.tap.SetQueues(w.Interface.UsableWorkers())
	if errors.Is(err, tuntap.ErrNoSteering) || err != nil && !w.workersGiven {
		a.log.Info("running one worker", "reason", err)
		opened, err = a.tap.SetQueues(1)
	}
	for _, q := range opened {
		queues = append(queues, q)
	}
	return queues, err
}

// setThreads lets every loop have a thread, so that the kernel's scheduler shares out the CPUs. Go's
// would have a loop that wakes wait for a busy one, which never yields, for up to 10 ms.
func (g *Group) setThreads() {
	threads := 1
	for _, p := range g.ports {
		threads += p.Loops()
	}
	if threads > max(cpus, runtime.GOMAXPROCS(0)) {
		runtime.GOMAXPROCS(threads)
	}
}
