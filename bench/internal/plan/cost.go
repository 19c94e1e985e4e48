package plan

import (
	"fmt"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// Room is what a machine can give a sweep.
type Room struct {
	Time   time.Duration
	Memory int64
	Files  uint64
}

// The costs that estimates rest on.
const (
	// Making and removing a run's hosts, in seconds.
	runTime, hostTime = 0.15, 0.015
	// The profile Smallest runs all its repeats at about so many sizes, and once at as many others.
	searchSizes = 2
	// A daemon's queue for one peer, and its sockets.
	hostMemory, hostFiles = 64 * units.MiB, 16
	// What Linux lets a connection have in flight, which both ends may hold at once.
	flowMemory = 4 * units.MiB
	// slowestMessages is the messages a second assumed for a run that is given as a count.
	slowestMessages = 5000
)

// RunTime estimates how long one run of a case takes.
func RunTime(c record.Case) record.Seconds {
	return runTime + record.Seconds(c.Senders)*hostTime + record.Seconds(c.Bursts)*(c.Duration+c.Pause) +
		record.Seconds(c.Iterations)*record.Seconds(c.Flows)/slowestMessages
}

func runs(c record.Case) int {
	if c.Profile == record.Smallest {
		return searchSizes * (c.Repeats + 1)
	}
	return c.Repeats
}

func connections(c record.Case) int { return c.Senders * c.Flows * len(c.Traffic.Kinds()) }

// memory estimates the most that a run at the IP level makes resident.
func memory(c record.Case) int64 {
	flows, queue := int64(connections(c)), c.SRQMemory
	if c.Traffic == record.Bulk && c.MSS == 0 {
		queue = min(queue, flows*flowMemory) // buffers that are never used cost nothing
	}
	return int64(c.Senders+2)*hostMemory + 2*flows*flowMemory + queue
}

// Time estimates how long a sweep takes.
func Time(cases []record.Case) (sum record.Seconds) {
	for _, c := range cases {
		sum += RunTime(c) * record.Seconds(runs(c))
	}
	return sum
}

// Fit says why a sweep has no room, if it has none.
func Fit(cases []record.Case, level record.Level, room Room) error {
	for _, c := range cases {
		files := uint64((c.Senders+3)*hostFiles + 2*connections(c))
		switch {
		case level != record.IP:
		case memory(c) > room.Memory:
			return fmt.Errorf("%d senders of %d flows need about %s of memory, and %s is available: lower --senders, --flows or --srq-memory",
				c.Senders, c.Flows, units.BytesSize(float64(memory(c))), units.BytesSize(float64(room.Memory)))
		case files > room.Files:
			return fmt.Errorf("%d senders of %d flows need about %d open files, and the limit is %d: raise `ulimit -Hn`, or lower --senders or --flows",
				c.Senders, c.Flows, files, room.Files)
		}
	}
	if seconds := float64(Time(cases)); seconds > room.Time.Seconds() {
		return fmt.Errorf("%d cases would take about %s, above the limit of %v: shorten the lists, or raise --time-limit",
			len(cases), span(seconds), room.Time)
	}
	return nil
}

func span(seconds float64) string {
	if days := seconds / (24 * 3600); days > 3 {
		return fmt.Sprintf("%.0f days", days)
	}
	return record.Seconds(seconds).Duration().Round(time.Second).String()
}
