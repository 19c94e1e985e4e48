// Package drop names the reasons for which a packet is discarded, and counts them.
package drop

// Reason is why a packet was discarded.
type Reason uint8

// The reasons. Their names are keys of the status JSON, so they never change.
const (
	// The transport, receiving.
	SocketOverflow Reason = iota
	Malformed
	BadICRC
	BadOpcode
	UnknownQP
	WrongSource
	BadPKey
	BadQKey
	NoUDBuffer
	OutOfSequence
	NotAllowed
	// The transport, sending.
	SendFailed
	HostUnreachable
	// The connection manager.
	BadMAD
	StrayMAD
	// Frames and messages.
	BadFrame
	BadMessage
	UnsupportedProtocol
	UnknownNeighbor
	PeerLimit
	QueueFull
	Expired
	ConnectionLost
	TooBig
	LinkDown
	HostRefused
	NoPath
	NoGroup
	GuestLimit
	Loop
	BadCredit

	count
)

var names = [count]string{
	SocketOverflow:      "socket_overflow",
	Malformed:           "malformed",
	BadICRC:             "bad_icrc",
	BadOpcode:           "bad_opcode",
	UnknownQP:           "unknown_qp",
	WrongSource:         "wrong_source",
	BadPKey:             "bad_pkey",
	BadQKey:             "bad_qkey",
	NoUDBuffer:          "no_ud_buffer",
	OutOfSequence:       "out_of_sequence",
	NotAllowed:          "not_allowed",
	SendFailed:          "send_failed",
	HostUnreachable:     "host_unreachable",
	BadMAD:              "bad_mad",
	StrayMAD:            "stray_mad",
	BadFrame:            "bad_frame",
	BadMessage:          "bad_message",
	UnsupportedProtocol: "unsupported_protocol",
	UnknownNeighbor:     "unknown_neighbor",
	PeerLimit:           "peer_limit",
	QueueFull:           "queue_full",
	Expired:             "expired",
	ConnectionLost:      "connection_lost",
	TooBig:              "too_big",
	LinkDown:            "link_down",
	HostRefused:         "host_refused",
	NoPath:              "no_path",
	NoGroup:             "no_group",
	GuestLimit:          "guest_limit",
	Loop:                "loop",
	BadCredit:           "bad_credit",
}

func (r Reason) String() string { return names[r] }

// OfIP yields the reasons that cost an IP packet for good. What the transport
// drops, RC sends again.
func OfIP(yield func(Reason) bool) {
	for r := BadFrame; r < count; r++ {
		if !yield(r) {
			return
		}
	}
}

// Counts holds a count for each reason.
type Counts [count]uint64

// Add adds other to c.
func (c *Counts) Add(other Counts) {
	for r, n := range other {
		c[r] += n
	}
}

// ByName returns every count under its reason's name.
func (c *Counts) ByName() map[string]uint64 {
	m := make(map[string]uint64, count)
	for r, n := range c {
		m[names[r]] = n
	}
	return m
}
