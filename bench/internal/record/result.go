// Package record is what a sweep asks for, and what it or a comparison finds. Its types are the
// JSON that users keep, so fields may be added but never changed.
package record

import "time"

// Version is the version of the JSON.
const Version = 1

// Level is where a sweep puts its load.
type Level string

// The levels.
const (
	// IP is kernel TCP and UDP through TAPs and the datapath, between hosts in namespaces.
	IP Level = "ip"
	// Verbs is bare SENDs between two real hosts.
	Verbs Level = "verbs"
)

// Result is a whole sweep.
type Result struct {
	Version int       `json:"version"`
	Level   Level     `json:"level"`
	Started time.Time `json:"started"`
	// Program is the output of `ipoibd --version`, and Args what followed `ipoibd`.
	Program string   `json:"program"`
	Args    []string `json:"args"`
	// At the IP level the two are one machine.
	Sender   Machine `json:"sender"`
	Receiver Machine `json:"receiver"`
	// Planned is more than the number of rows if the sweep was cut short.
	Planned int   `json:"planned"`
	Rows    []Row `json:"rows"`
}

// Row is one case, with what its repeats found.
type Row struct {
	Case Case `json:"settings"`
	// Figures has every key of [Figures]. One that cannot be known is nil.
	Figures map[Figure]*Stat `json:"figures"`
	// Latency is the distribution over all repeats, by rising fraction.
	Latency []Quantile `json:"latency"`
	// Timeline is the receiver in the first repeat.
	Timeline []Sample `json:"timeline"`
	// Search lists the sizes that the profile Smallest tried, in order.
	Search []Attempt `json:"search,omitempty"`
	// Note says what went wrong, if the figures do not.
	Note string `json:"note,omitempty"`
}

// Stat is one figure over the repeats.
type Stat struct {
	Mean float64   `json:"mean"`
	Min  float64   `json:"min"`
	Max  float64   `json:"max"`
	Runs []float64 `json:"runs"`
}

// Quantile says that Fraction of the probes were answered within Seconds.
type Quantile struct {
	Fraction float64 `json:"fraction"`
	Seconds  float64 `json:"seconds"`
}

// Sample is the receiver at one moment. A stalled receiver cannot be asked, so stalls show as gaps.
type Sample struct {
	Seconds         float64 `json:"seconds"`
	OpenWindowBytes int64   `json:"open_window_bytes"` // 0 at the verbs level
	Posted          int     `json:"posted"`
	MemoryBytes     int64   `json:"memory_bytes"`
	// Backlog is the most messages that waited for delivery since the last sample.
	Backlog int `json:"backlog"`
	// RNRNaks is how many it has sent so far, or nil if the provider cannot know.
	RNRNaks *uint64 `json:"rnr_naks"`
}

// Attempt is one size of fixed SRQ, with the mean RNR NAKs that it drew.
type Attempt struct {
	SRQSize int     `json:"srq_size"`
	RNRNaks float64 `json:"rnr_naks"`
}

// Advice is what the rows of one load recommend. It is worked out from them whenever a result is written.
type Advice struct {
	// Load describes it, and Rows are those that had it. Rows count from 1, as in the tables.
	Load string `json:"load"`
	Rows []int  `json:"rows"`
	// Row has the least memory and the lowest timers that drew no RNR NAK. It is nil if no row can be advised.
	Row *int `json:"row"`
	// Flags are that row's settings as arguments of `ipoibd run`, and MemoryBytes the most that its SRQ then takes.
	Flags       []string `json:"flags"`
	MemoryBytes *int64   `json:"memory_bytes"`
	// Text says why, or else what to try.
	Text string `json:"text"`
}
