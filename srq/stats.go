package srq

import "cmp"

// Stats is the state of a [Queue], as status shows it.
type Stats struct {
	Policy Policy `json:"policy"`
	Posted int    `json:"posted"`
	Target int    `json:"target"`
	// Granted is the buffers that connections in use may fill by their credits.
	Granted int `json:"granted"`
	// OpenWindowBytes is what all peers may still send, on idle flows too.
	OpenWindowBytes int64 `json:"open_window_bytes"`
	// UncoveredBytes is the part of the credits, and of the windows of peers that have none, for
	// which no buffer is posted. An idle flow's window counts as one burst.
	UncoveredBytes   int64 `json:"uncovered_bytes"`
	MemoryBytes      int64 `json:"memory_bytes"`
	MemoryLimitBytes int64 `json:"memory_limit_bytes"`
	Floor            int   `json:"floor"`
	Flows            int   `json:"flows"`
	// FlowsRefused counts the flows left out of the ledger, or pushed out, for want of room.
	FlowsRefused uint64 `json:"flows_refused"`
	// ClampedFlows is how many active flows are held back, by [Clamp] or for want of memory.
	ClampedFlows int `json:"clamped_flows"`
	// ExcessBytes is the part of the windows that Clamp had no room for, and could
	// not refuse. The floor covers it for as long as UncoveredBytes is 0.
	ExcessBytes int64 `json:"excess_bytes"`
}

// Stats returns the state of the queue, in constant time.
func (q *Queue) Stats() Stats {
	total, left, floor := q.ledger.total(), q.posted-q.promises.owed, min(q.promises.shared, q.cfg.Size)
	if q.ledger.countsAny() {
		floor += min(q.floor, q.capacity)
	}
	var excess int64
	if q.cfg.Policy == Clamp {
		excess = q.ledger.excess(q.allowance())
	}
	return Stats{
		Policy:           q.cfg.Policy,
		Posted:           q.posted,
		Target:           q.target,
		OpenWindowBytes:  total.open,
		UncoveredBytes:   total.bytesIn(total.slots-int64(max(left, 0))) + int64(max(-left, 0))*SlotSize,
		Granted:          q.promises.owed,
		MemoryBytes:      q.pool.MemoryBytes(),
		MemoryLimitBytes: cmp.Or(q.cfg.whole, q.cfg.MemoryLimit),
		Floor:            floor,
		Flows:            q.ledger.open(),
		FlowsRefused:     q.ledger.refused,
		ClampedFlows:     int(q.ledger.lists[active].total.clamped),
		ExcessBytes:      total.bytesIn(excess),
	}
}
