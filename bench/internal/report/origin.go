package report

import (
	"fmt"
	"strings"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/verbs"
)

// origin says where a result came from and how far to trust it, in plain text.
type origin struct {
	Title    string
	Machines []string
	Run      string
	Command  string
	// Warnings say that figures are emulated, and that the sweep was cut short.
	Warnings []string
}

func originOf(r record.Result) origin {
	o := origin{
		Title:    "RNR sweep: kernel TCP and UDP through ipoibd, on one machine",
		Machines: []string{describeMachine(r.Receiver)},
		Run:      started(r.Started, r.Program),
		Command:  command(r.Args),
	}
	if r.Level == record.Verbs {
		o.Title = "RNR sweep: SENDs between two hosts, at the verbs level"
	}
	if r.Level == record.Verbs || r.Sender != r.Receiver {
		o.Machines = []string{"Sender: " + describeMachine(r.Sender), "Receiver: " + describeMachine(r.Receiver)}
	}
	if emulated(r) {
		o.Warnings = append(o.Warnings, "Emulated figures: software did the work of an RDMA card. Speeds and latencies are this CPU's, not a card's.")
	}
	if r.Planned > len(r.Rows) {
		o.Warnings = append(o.Warnings, fmt.Sprintf("The sweep was cut short: %d of %d rows were finished.", len(r.Rows), r.Planned))
	}
	return o
}

func emulated(r record.Result) bool { return r.Sender.Emulated || r.Receiver.Emulated }

func started(at time.Time, program string) string {
	return fmt.Sprintf("Started %s, by %s", at.UTC().Format("2006-01-02 15:04 MST"), clip(program, headingLength))
}

func command(args []string) string {
	return clip(strings.Join(append([]string{"ipoibd"}, args...), " "), noteLength)
}

func describeMachine(m record.Machine) string {
	s := "Provider " + clip(string(m.Provider), nameLength)
	switch {
	case m.Provider == verbs.Soft:
		s += " (embedded RoCEv2 engine)"
	case m.Emulated:
		s += " (emulated)"
	}
	if m.Device != "" {
		s += " on " + clip(m.Device, nameLength)
	}
	return fmt.Sprintf("%s; Linux %s; %s, %d-core", s, clip(m.Kernel, headingLength), clip(m.CPU, headingLength), m.Cores)
}
