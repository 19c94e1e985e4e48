package cm

import (
	"github.com/ipoibd/ipoibd/fabric/internal/ibcm"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

// EventKind says what an [Event] reports.
type EventKind = ibcm.EventKind

// The events.
const (
	// Requested brings a new Conn. Make and connect a QP, then Accept or Reject.
	Requested = ibcm.Requested
	// Replied answers Dial. Connect the QP, then Confirm or Reject.
	Replied = ibcm.Replied
	// Established follows Accept, at the RTU or the first data.
	Established = ibcm.Established
	// Closed is the last event of a Conn. Close its QP.
	Closed = ibcm.Closed
)

// Event is news of a connection.
type Event struct {
	Kind EventKind
	Conn *Conn

	// Interface is the UD QPN of the local interface. Requested has it.
	Interface verbs.QPN
	// Route is how the peer's MAD came. Requested and Replied have it, and the next two.
	Route Route
	Peer  Peer
	// Params lacks only RNRTimer. Its RNRRetry is what the peer asks for, which
	// may be [verbs.RetryForever]; Linux merely echoes the count in the REQ.
	Params verbs.RCParams
	// PeerAckTimeout is that of the peer's own QP. Requested has it.
	PeerAckTimeout verbs.Timeout

	// Cause comes with Closed.
	Cause Cause
}

// Peer is what the other end says about itself. Its GID is in the path.
type Peer struct {
	// QPN is that of its interface's UD QP.
	QPN verbs.QPN
	// ReceiveMTU is the largest message that it takes, IPoIB header included.
	// In a reply it exceeds that header; in a request it is not checked.
	ReceiveMTU int
	// Marked says that it is an ipoibd.
	Marked bool
	GUID   verbs.GUID
	// Credits, ECN and Offloads are those of its [Interface]. Only an ipoibd has them.
	Credits, ECN bool
	Offloads     packet.Offloads
	// Workers is a power of two, or 0 if it takes only one connection. Class is then 0 too.
	Workers, Class int
}

// Cause is why a connection closed: an Ending and, if the peer sent a REJ, its
// Reason. It prints like "refused (REJ 3, no resources)".
type Cause = ibcm.Cause

// Ending is the way in which a connection closed.
type Ending = ibcm.Ending

// The endings.
const (
	// NoService means that the peer listens on neither service ID.
	NoService = ibcm.NoService
	// Refused means a REJ that no other ending covers and no new proposal can meet.
	Refused = ibcm.Refused
	// TimedOut means that one side gave up waiting for the other.
	TimedOut = ibcm.TimedOut
	// Disconnected means a DREQ from the peer.
	Disconnected = ibcm.Disconnected
	// Stale means that a QP turned up in two connections. Dial with a new one.
	Stale = ibcm.Stale
	// Idle means that the connection went unused for too long.
	Idle = ibcm.Idle
	// BadReply means that the peer's receive MTU leaves no room for a packet.
	BadReply = ibcm.BadReply
)

// Reason is why a REJ was sent, numbered as on the wire.
type Reason = ibcm.Reason

// Reasons for [Manager.Reject].
const (
	NoResources    = ibcm.ReasonNoResources
	ConsumerReject = ibcm.ReasonConsumer
)

// NextEvent takes the oldest event. None is ever dropped: while too many wait,
// new connections are refused instead.
func (m *Manager) NextEvent() (Event, bool) {
	e, ok := m.core.NextEvent()
	if !ok {
		return Event{}, false
	}
	event := Event{Kind: e.Kind, Conn: e.Conn, Cause: e.Cause}
	if e.Kind == Requested {
		event.Interface, _ = interfaceOf(e.Conn.Service())
	}
	if e.Kind == Requested || e.Kind == Replied {
		event.Route, event.Params = e.Conn.Route(), e.Conn.Params()
		event.Peer, event.Params.Burst = parsePrivate(e.Conn.PeerPrivate())
		event.Peer.GUID, event.PeerAckTimeout = e.Conn.PeerGUID(), e.Conn.PeerAckTimeout()
	}
	return event, true
}
