package ibcm

import "fmt"

// Reason is why a REJ was sent, numbered as on the wire.
type Reason uint16

// The reasons that this package sends or acts on.
const (
	ReasonNoResources  Reason = 3
	ReasonTimeout      Reason = 4
	ReasonServiceID    Reason = 8
	ReasonTransport    Reason = 9
	ReasonStale        Reason = 10
	ReasonGID          Reason = 12
	ReasonLID          Reason = 13
	ReasonSL           Reason = 14
	ReasonTrafficClass Reason = 15
	ReasonHopLimit     Reason = 16
	ReasonRate         Reason = 17
	ReasonRedirectCM   Reason = 24
	ReasonRedirectPort Reason = 25
	ReasonMTU          Reason = 26
	ReasonConsumer     Reason = 28
	ReasonFlowLabel    Reason = 32
)

var reasonNames = map[Reason]string{
	1:  "no QP available",
	2:  "no EE context available",
	3:  "no resources",
	4:  "timeout",
	5:  "unsupported request",
	6:  "invalid communication ID",
	7:  "invalid communication instance",
	8:  "invalid service ID",
	9:  "invalid transport type",
	10: "stale connection",
	11: "no such RD domain",
	12: "GID refused",
	13: "LID refused",
	14: "SL refused",
	15: "traffic class refused",
	16: "hop limit refused",
	17: "packet rate refused",
	18: "alternate GID refused",
	19: "alternate LID refused",
	20: "alternate SL refused",
	21: "alternate traffic class refused",
	22: "alternate hop limit refused",
	23: "alternate packet rate refused",
	24: "port and CM redirect",
	25: "port redirect",
	26: "path MTU refused",
	27: "too few responder resources",
	28: "refused by the application",
	29: "RNR retry count refused",
	30: "duplicate communication ID",
	31: "unsupported class version",
	32: "flow label refused",
	33: "alternate flow label refused",
	35: "unsupported vendor option",
}

func (r Reason) String() string {
	if name, ok := reasonNames[r]; ok {
		return fmt.Sprintf("REJ %d, %s", uint16(r), name)
	}
	return fmt.Sprintf("REJ %d", uint16(r))
}

// Ending is the way in which a connection ended.
type Ending uint8

// The endings.
const (
	NoService Ending = iota + 1
	Refused
	TimedOut
	Disconnected
	Stale
	Idle
	BadReply
)

var endingNames = map[Ending]string{
	NoService:    "no such service",
	Refused:      "refused",
	TimedOut:     "timed out",
	Disconnected: "disconnected by the peer",
	Stale:        "stale",
	Idle:         "idle",
	BadReply:     "unusable reply",
}

func (e Ending) String() string { return endingNames[e] }

// Cause is why a connection ended.
type Cause struct {
	Ending Ending
	Reason Reason // of the peer's REJ, or 0 if there was none
}

func (c Cause) String() string {
	if c.Reason == 0 {
		return c.Ending.String()
	}
	return fmt.Sprintf("%v (%v)", c.Ending, c.Reason)
}

func rejectedFor(r Reason) Cause {
	switch r {
	case ReasonServiceID:
		return Cause{NoService, r}
	case ReasonTimeout:
		return Cause{TimedOut, r}
	case ReasonStale:
		return Cause{Stale, r}
	default:
		return Cause{Refused, r}
	}
}
