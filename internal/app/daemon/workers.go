package daemon

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/provider"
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

// fitMemory shares out the memory that cards may lock: first to the interfaces that go on as they
// are, then to the other configured ones together, and then to one child after another.
func (p *plan) fitMemory() error {
	var running []*want
	batches := [][]*want{nil}
	for _, w := range p.wants {
		switch a := w.attachment(); {
		case w.why != nil:
		case a != nil && a.want.given == w.given && a.port.place == w.at.Place:
			w.Interface.Workers = a.want.Interface.Workers
			running = append(running, w)
		case w.at.Provider != verbs.IBV:
			running = append(running, w)
		case w.parent == nil:
			batches[0] = append(batches[0], w)
		default:
			batches = append(batches, []*want{w})
		}
	}
	for _, batch := range batches {
		short := fitWorkers(batch, running)
		if short == nil {
			running = append(running, batch...)
		}
		for _, w := range batch {
			if err := w.fail(short); err != nil {
				return err
			}
		}
	}
	ports := byPort(running)
	for _, w := range running {
		w.memory = int(datapath.MaxMemory(ports[w.at.Place]...))
	}
	return nil
}

// fitWorkers halves the workers of some interfaces until there is room for them beside others, or each has one.
func fitWorkers(some, others []*want) (short error) {
	for limit := verbs.MaxQueues / 2; len(some) > 0; limit /= 2 {
		short = checkMemory(slices.Concat(others, some))
		if short == nil || limit == 0 {
			break
		}
		for _, w := range some {
			if w.Interface.UsableWorkers() > limit {
				w.Interface.Workers, w.fewerWorkers = limit, cmp.Or(w.fewerWorkers, short)
			}
		}
	}
	return short
}

func byPort(wants []*want) map[provider.Place][]datapath.Config {
	ports := map[provider.Place][]datapath.Config{}
	for _, w := range wants {
		ports[w.at.Place] = append(ports[w.at.Place], w.Interface)
	}
	return ports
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

// openQueues gives the TAP a queue for each worker, or one where it cannot have more. It drops the frames that have
// waited there for longer than a packet lives: TCP would take their delay for the round trip, and wait twice as long after its next loss.
func (a *attachment) openQueues() (queues []datapath.Queue, expired int, _ error) {
	w := a.want
	if w.fewerWorkers != nil {
		a.log.Info("running fewer workers", "reason", w.fewerWorkers)
	}
	opened, err := a.tap.SetQueues(a.affordableWorkers())
	if errors.Is(err, tuntap.ErrNoSteering) || err != nil && !w.workersGiven {
		a.log.Info("running one worker", "reason", err)
		opened, err = a.tap.SetQueues(1)
	}
	for _, q := range opened {
		if !a.leftAt.IsZero() && time.Since(a.leftAt) >= datapath.Lifetime {
			expired += q.Discard()
		}
		queues = append(queues, q)
	}
	return queues, expired, err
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
