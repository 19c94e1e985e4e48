package memory

import (
	"runtime/debug"
	"runtime/metrics"

	"github.com/ipoibd/ipoibd/internal/base/budget"
)

// minGarbage is the least room that the collector has above the live heap. With none it would never rest.
const minGarbage = 2 << 20

// meter takes the readings of a budget, and sets the collector's limit by each.
type meter struct {
	gauge
	program   *Program
	heapLimit int64 // as GOMEMLIMIT gave it
}

// NewBudget returns the budget of the process, of which there is to be one. It has the
// program's code loaded when there is memory for that, unless program is nil.
func NewBudget(program *Program) (*budget.Budget, error) {
	g, err := newGauge("/proc")
	if err != nil {
		return nil, err
	}
	m := &meter{gauge: g, program: program, heapLimit: debug.SetMemoryLimit(-1)}
	return budget.New(m.measure), nil
}

// measure counts as spare the pages that the pools have, so that their growth does not change the result. Those are
// what a card has pinned, or else at least the anonymous memory that is not Go's. A pool may hold more than it has touched.
func (m *meter) measure(held int64) budget.Reading {
	room, heap := m.room(), readHeap()
	status := m.read(m.procDir + "/self/status")
	anonymous, pinned, libraries := status.sum("RssAnon:")<<10, status.sum("VmPin:")<<10, status.sum("VmLib:")
	spare := room.bytes + min(max(anonymous-heap.mapped, pinned), held)
	r := budget.Reading{Spare: spare, Source: room.source, HeapFull: heap.live > (spare+heap.mapped)/3}

	debug.SetMemoryLimit(min(heap.needed+max(r.Spare/4, minGarbage), m.heapLimit))
	if m.program != nil {
		m.program.load(libraries, r.Spare)
	}
	return r
}

// heap is the memory of Go's runtime, in bytes.
type heap struct {
	mapped int64
	needed int64 // mapped, but for garbage and free spans
	live   int64 // objects that the last collection found
}

func readHeap() heap {
	samples := []metrics.Sample{
		{Name: "/memory/classes/total:bytes"},
		{Name: "/memory/classes/heap/released:bytes"},
		{Name: "/memory/classes/heap/free:bytes"},
		{Name: "/memory/classes/heap/objects:bytes"},
		{Name: "/gc/heap/live:bytes"},
	}
	metrics.Read(samples)
	value := func(i int) int64 { return int64(samples[i].Value.Uint64()) }
	mapped, free, objects, live := value(0)-value(1), value(2), value(3), value(4)
	return heap{mapped: mapped, needed: mapped - free - objects + live, live: live}
}
