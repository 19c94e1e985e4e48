package sa

import "github.com/ipoibd/ipoibd/verbs"

// EventKind says what an [Event] reports.
type EventKind uint8

// The events.
const (
	// LinkChanged says that the State of Link has changed.
	LinkChanged EventKind = iota + 1
	// Attach and Detach say that the UD QP of Link is to start and to stop
	// receiving MGID at MLID. For each group they alternate.
	Attach
	Detach
	// GroupChanged says that Link's Group has another answer for MGID.
	GroupChanged
	// PathChanged says that the path of Key was answered, changed or dropped. Call
	// Path again if packets wait for it, or if a connection uses it.
	PathChanged
	// Flushed says that any address handle may be stale.
	Flushed
	// Unanswered says that the SA is silent. The SM may have moved: read the port again.
	Unanswered
)

// Event is news of the subnet.
type Event struct {
	Kind EventKind
	Link *Link
	MGID verbs.GID
	MLID verbs.LID
	Key  PathKey // with a full member's P_Key
}

// NextEvent takes the oldest event. None is ever dropped.
func (c *Client) NextEvent() (Event, bool) { return c.events.TryPop() }

func (c *Client) emit(e Event) { c.events.Push(e) }
