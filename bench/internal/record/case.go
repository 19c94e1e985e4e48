package record

import (
	"time"

	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// Profile names a receiver's settings.
type Profile string

// The profiles.
const (
	// Kernel is Linux's connected mode: 256 buffers, and no RNR retries.
	Kernel Profile = "kernel"
	// Infinite is what most RDMA programs do: 256 buffers, and RNR retries for ever.
	Infinite Profile = "infinite"
	// Credits is the daemon's defaults, and Windows and Clamp are the same under those policies.
	Credits Profile = "credits"
	Windows Profile = "windows"
	Clamp   Profile = "clamp"
	// Flight is another name for Credits. A row whose policy is "flight" too was saved by a release in which it was not.
	Flight Profile = "flight"
	// Smallest is the least fixed SRQ, within the memory limit, that draws no RNR NAK.
	Smallest Profile = "smallest"
	// Custom is settings that were given one by one.
	Custom Profile = "custom"
)

// Traffic is a kind of load.
type Traffic string

// The kinds of load. Beside each, probes measure the round trip: over UDP, but for Request and Mixed.
const (
	// Bulk is TCP, as fast as it goes.
	Bulk Traffic = "bulk"
	// Small is TCP in writes of 200 bytes, each sent at once.
	Small Traffic = "small"
	// Request is Bulk, with the probes as requests and replies on a TCP connection of their own.
	Request Traffic = "request"
	// UDP is a flood of datagrams, with no TCP socket open.
	UDP Traffic = "udp"
	// Mixed is Bulk, Small and UDP at once, with the probes of Request.
	Mixed Traffic = "mixed"
	// Send is the verbs level's stream of messages.
	Send Traffic = "send"
)

// Kinds returns the kinds of flow that t is made of, without its probes.
func (t Traffic) Kinds() []Traffic {
	switch t {
	case Mixed:
		return []Traffic{Bulk, Small, UDP}
	case Request:
		return []Traffic{Bulk}
	default:
		return []Traffic{t}
	}
}

// Between is what becomes of connections during a pause.
type Between string

// The choices.
const (
	Close Between = "close"
	Open  Between = "open"
)

// Seconds is a length of time.
type Seconds float64

// Duration returns s to the microsecond.
func (s Seconds) Duration() time.Duration {
	return time.Duration(float64(s) * float64(time.Second)).Round(time.Microsecond)
}

// Case is the settings of one row.
type Case struct {
	// Group is a heading that neighbouring rows share. It may be empty.
	Group   string  `json:"group,omitempty"`
	Profile Profile `json:"profile"`

	Policy    srq.Policy `json:"srq_policy"`
	SRQSize   int        `json:"srq_size"` // the fixed count, or the floor
	SRQMemory int64      `json:"srq_memory_bytes"`
	// RNRTimer is a code, as on the wire. An RNRRetry of 7 is for ever.
	RNRTimer   uint8         `json:"rnr_timer"`
	RNRRetry   verbs.Retries `json:"rnr_retry"`
	AckTimeout verbs.Timeout `json:"ack_timeout"` // 0 is what suits the provider
	Retry      verbs.Retries `json:"retry"`
	PathMTU    int           `json:"path_mtu"` // 0 is what the ports carry

	Traffic Traffic `json:"traffic"`
	Senders int     `json:"senders"`
	// Flows is for each sender: TCP connections, UDP sockets or, at the verbs level, QPs. Mixed has as many of each kind.
	Flows      int    `json:"flows"`
	Congestion string `json:"congestion,omitempty"`
	MSS        int    `json:"mss,omitempty"`           // 0 is what the MTU gives
	Rate       int64  `json:"link_bits_per_second"`    // 0 is unlimited
	Message    int    `json:"message_bytes,omitempty"` // verbs level
	SendDepth  int    `json:"send_depth,omitempty"`    // verbs level
	Iterations int    `json:"iterations,omitempty"`    // verbs level: messages for each QP, in place of Duration

	// The receiver runs for StallGap, stands still for Stall, and so on while there is load.
	Stall    Seconds `json:"stall_seconds"`
	StallGap Seconds `json:"stall_gap_seconds"`

	// The load lasts for Duration and is followed by Pause, Bursts times.
	Duration Seconds `json:"duration_seconds"`
	Pause    Seconds `json:"pause_seconds"`
	Bursts   int     `json:"bursts"`
	Between  Between `json:"between,omitempty"`
	Repeats  int     `json:"repeats"`
}

// Load returns c with only what the receiver is put through, and none of what `ipoibd run` could do about it.
func (c Case) Load() Case {
	c.Group, c.Profile, c.Repeats = "", "", 0
	c.Policy, c.SRQSize, c.SRQMemory = "", 0, 0
	c.RNRTimer, c.RNRRetry, c.AckTimeout, c.Retry = 0, 0, 0, 0
	return c
}
