package record

import (
	"slices"
	"time"
)

// Compare is the Benchmark of a [Comparison].
const Compare = "compare"

// Comparison is one run of `bench compare`.
type Comparison struct {
	Version   int       `json:"version"`
	Benchmark string    `json:"benchmark"`
	Started   time.Time `json:"started"`
	// Program is the output of `ipoibd --version`, and Args what followed `ipoibd`.
	Program string   `json:"program"`
	Args    []string `json:"args"`
	Machine Machine  `json:"machine"`

	Rounds     int    `json:"rounds"`
	Congestion string `json:"congestion"`
	// SocketBuffer is the most that a program without privilege may ask for.
	SocketBuffer int `json:"socket_buffer_bytes"`
	// Tools has the version of each outside program that was used.
	Tools []string `json:"tools"`
	// Warnings say what was left out, and what makes the figures doubtful.
	Warnings []string `json:"warnings"`

	// A trial is one measure of one path. Finished is less than Planned if the run was cut short.
	Planned  int       `json:"planned_trials"`
	Finished int       `json:"finished_trials"`
	Measures []Measure `json:"measures"`
	Targets  []Target  `json:"targets"`
}

// Measure is one load, and what each path made of it.
type Measure struct {
	Name    string    `json:"name"`
	Title   string    `json:"title"`
	Method  string    `json:"method"`
	Seconds Seconds   `json:"seconds"`
	Paths   []Outcome `json:"paths"`
}

// Path names a way to join hosts.
type Path string

// The paths.
const (
	Underlay    Path = "underlay"
	VXLAN       Path = "vxlan"
	TwoTAPs     Path = "taps"
	Socat       Path = "socat"
	WireGuard   Path = "wireguard"
	Connected   Path = "connected"
	MTU1500     Path = "mtu1500"
	Datagram    Path = "datagram"
	VXLANInside Path = "vxlan-inside"
	Workers1    Path = "workers1"
	Workers2    Path = "workers2"
	Workers4    Path = "workers4"
	Other       Path = "other"
)

// IsIpoibd reports whether the path is ipoibd, with whatever flags.
func (p Path) IsIpoibd() bool {
	return slices.Contains([]Path{Connected, MTU1500, Datagram, VXLANInside, Workers1, Workers2, Workers4, Other}, p)
}

// Outcome is one path under one measure.
type Outcome struct {
	Path  Path   `json:"path"`
	Label string `json:"label"`
	// Settings say how the first host was set up.
	Settings string            `json:"settings"`
	Figures  map[Figure]Spread `json:"figures"`
	// Failures has the cause of each trial that gave no figures.
	Failures []string `json:"failures,omitempty"`
}

// Spread is one figure over the rounds.
type Spread struct {
	Median float64   `json:"median"`
	Min    float64   `json:"min"`
	Max    float64   `json:"max"`
	Runs   []float64 `json:"runs"`
}

// Target is a figure of ipoibd's, or a ratio, with the bound that the project sets for it.
type Target struct {
	Name   string  `json:"name"`
	Value  float64 `json:"value"`
	Bound  float64 `json:"bound"`
	AtMost bool    `json:"at_most"`
	Met    bool    `json:"met"`
}

// The figures of a comparison, beside [Goodput], [P50], [P99], [ProbesLost] and [TCPLost].
const (
	// CPUPerGB is the time that the whole machine worked, for each 10^9 bytes received.
	CPUPerGB Figure = "cpu_seconds_per_gigabyte"
	// SentPerCPU and ReceivedPerCPU are the bits delivered, over the CPU time of the sending and of the receiving daemon.
	SentPerCPU     Figure = "sent_bits_per_cpu_second"
	ReceivedPerCPU Figure = "received_bits_per_cpu_second"
	// BusiestWorker is one worker's part of the time that all of its daemon's were busy: the largest on either host.
	BusiestWorker Figure = "busiest_worker_fraction"
	// PacketRate counts those that were received.
	PacketRate Figure = "packets_per_second"
	// Before is the goodput before the trouble began, and Kept is Goodput over that.
	Before Figure = "goodput_before_bits_per_second"
	Kept   Figure = "kept_fraction"
	// KeptOfAlone is Goodput over that of the same flow when it was the only one.
	KeptOfAlone Figure = "kept_of_alone_fraction"
	// Filled is the goodput of all flows over the bottleneck's rate, and Share the path's part in that.
	Filled Figure = "filled_fraction"
	Share  Figure = "share_fraction"
	// LeastShare is the slowest sender's goodput over the mean.
	LeastShare Figure = "least_over_fair_share"
	// EchoP99 is of UDP that a program answers, where P99 is of ICMP.
	EchoP99 Figure = "udp_echo_p99_seconds"
	// CatchUp is the time from a peer's thaw until all that was sent to it has arrived.
	CatchUp Figure = "catch_up_seconds"
	// Resident is a daemon's VmRSS, Anonymous its RssAnon, and PeakResident its VmHWM.
	Resident     Figure = "resident_bytes"
	Anonymous    Figure = "anonymous_bytes"
	PeakResident Figure = "peak_resident_bytes"
	// QPErrors is those that ran out of retries, on all hosts.
	QPErrors Figure = "qp_errors"
)

// Add takes in the figures of one more round.
func (o *Outcome) Add(figures map[Figure]float64) {
	for f, value := range figures {
		if !finite(value) {
			continue
		}
		runs := slices.Concat(o.Figures[f].Runs, []float64{value})
		sorted, last := slices.Sorted(slices.Values(runs)), len(runs)-1
		o.Figures[f] = Spread{Median: (sorted[last/2] + sorted[(last+1)/2]) / 2, Min: sorted[0], Max: sorted[last], Runs: runs}
	}
}

// Spread returns a figure of one path, if that was measured.
func (m Measure) Spread(p Path, f Figure) (Spread, bool) {
	for _, o := range m.Paths {
		if s, ok := o.Figures[f]; ok && o.Path == p {
			return s, true
		}
	}
	return Spread{}, false
}

// Ratio returns the median of a figure on one path over that on another, if there is such a number.
func (m Measure) Ratio(p, over Path, f Figure) (float64, bool) {
	above, known := m.Spread(p, f)
	below, _ := m.Spread(over, f)
	ratio := above.Median / below.Median
	return ratio, known && finite(ratio)
}

// Failed returns the number of trials that gave no figures.
func (c Comparison) Failed() (trials int) {
	for _, m := range c.Measures {
		for _, o := range m.Paths {
			trials += len(o.Failures)
		}
	}
	return trials
}
