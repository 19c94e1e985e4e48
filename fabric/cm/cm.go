// Package cm sets up and ends the connections of IPoIB's connected mode. It
// follows RFC 4755, and Linux where that departs from it: a connection carries
// data one way, from the side that dialled, so crossing requests are both accepted.
//
// A [Manager] does no I/O and touches no QP. Its one owner feeds it with Receive
// and Tick, and after any call drains NextMAD and NextEvent. Between an event and
// its answer the owner may take its time over the QP, up to 30 s: each repeat of
// the peer's message is answered with a request to wait 4 s more.
//
//	dialling:  make a QP, Dial; on Replied connect the QP, Confirm
//	listening: Listen; on Requested make and connect a QP, Accept
//
// Every [Conn] ends once: by Reject or Disconnect, after which none of its events
// is delivered, or else by a Closed event. Calls on one that has ended do nothing.
package cm

import (
	"cmp"
	"math/rand/v2"
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/ibcm"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

// Errors for the caller to count.
var (
	// ErrMalformed means a MAD that breaks the format.
	ErrMalformed = ibcm.ErrMalformed
	// ErrStray means a MAD for no connection or listener, or from the wrong sender.
	ErrStray = ibcm.ErrStray
	// ErrLimit means that a request or a Dial met a bound on connections.
	ErrLimit = ibcm.ErrLimit
)

// Route is how MADs reach a peer: along Path to its QPN, with QKey, from the
// local QP Via. That is [verbs.GSIQPN], or an interface's UD QP.
//
// The Route of a received MAD is the way back. Its Path has the sender's GID if
// there was a GRH, its LID as DLID, and the P_Key of the partition.
type Route = ibcm.Route

// Outgoing is a MAD, and the Route to send it by.
type Outgoing = ibcm.Outgoing

// Conn is a handle on one connection.
type Conn = ibcm.Conn

// Config describes a [Manager].
type Config struct {
	Port verbs.Port
	// Rand supplies communication IDs and PSNs, which must differ from run to run.
	Rand rand.Source
	// MaxConns bounds the connections in each direction. 0 means 4096.
	MaxConns int
	// IdleTimeout closes a dialled connection on which nothing is Seen, and
	// twice that an accepted one. 0 means two minutes.
	IdleTimeout time.Duration
	// Confirmed, if set, names the ports that a flood of requests must not lock out.
	// Each may have all the connections that it needs, whatever the other bounds say.
	Confirmed func(verbs.GID) bool
}

// Interface is a local IPoIB interface.
type Interface struct {
	QPN  verbs.QPN // of its UD QP
	PKey verbs.PKey
	// ReceiveMTU is the largest message that it takes, IPoIB header included.
	ReceiveMTU int
	// PathMTU is the largest that it likes, or 0 for the port's. Only another
	// ipoibd is held to it, because Linux does not try again after a veto.
	PathMTU verbs.MTU
	// Credits, in a request, offers to send no more messages than it is granted. In a reply it
	// says that grants will come. It holds if both sides say so, and messages may then be packed.
	Credits bool
	// ECN is that of its [verbs.Port].
	ECN bool
	// Offloads offers to pass on these kinds of work undone. Each holds if both sides offer it.
	Offloads packet.Offloads
	// Workers, unless 0, is its number of workers, and offers a connection for each class of flows. Class, in a request, is this one's.
	Workers, Class int
}

// Dial describes a connection to ask for.
type Dial struct {
	// Route leads to the peer's CM. Its path is also the one proposed for the
	// connection, in the interface's partition and with the lowest MTU that the
	// path, the interface or the port names.
	Route     Route
	PeerQPN   verbs.QPN // of the peer's UD QP
	Interface Interface

	QPN        verbs.QPN // of the local RC QP
	AckTimeout verbs.Timeout
	Retry      verbs.Retries
	RNRRetry   verbs.Retries // for the peer's QP

	// ResponseTimeout is how long either side waits for the answer to a MAD,
	// travel included. MaxRetries, up to 15, is how often it then repeats it.
	ResponseTimeout verbs.Timeout
	MaxRetries      uint8
}

// Manager is the connection manager of one port. Confirm, Accept, Reject, Disconnect, Seen,
// Receive, Tick, Deadline and NextMAD are those of [ibcm.Manager].
type Manager struct {
	*core
	port      verbs.Port
	listeners map[verbs.QPN]Interface
}

type core = ibcm.Manager

// New returns a manager that listens for nothing yet.
func New(cfg Config) *Manager {
	m := &Manager{port: cfg.Port, listeners: map[verbs.QPN]Interface{}}
	m.core = ibcm.New(ibcm.Config{
		Port:        cfg.Port,
		Rand:        cfg.Rand,
		MaxConns:    cfg.MaxConns,
		IdleTimeout: cfg.IdleTimeout,
		Confirmed:   cfg.Confirmed,
		Listener:    m.terms,
		UsableReply: usableReply,
	})
	return m
}

// Listen takes requests for an interface, on Linux's service ID and the RFC's.
// Calling it again changes the terms for new connections.
func (m *Manager) Listen(ifc Interface) { m.listeners[ifc.QPN] = ifc }

// Unlisten refuses new requests for the interface with that UD QPN. Its
// connections stay, and so do Requested events that are already queued.
func (m *Manager) Unlisten(qpn verbs.QPN) { delete(m.listeners, qpn) }

func (m *Manager) terms(r ibcm.Request) (ibcm.Terms, bool) {
	qpn, isIPoIB := interfaceOf(r.Service)
	ifc, listening := m.listeners[qpn]
	// An interface's UD QP carries MADs for that interface alone.
	carried := r.From.Via == verbs.GSIQPN || r.From.Via == qpn
	if !isIPoIB || !listening || !carried || !ifc.PKey.Admits(r.PKey) {
		return ibcm.Terms{}, false
	}
	terms := ibcm.Terms{PKey: ifc.PKey, Private: privateData(ifc, m.port.Burst)}
	if peer, _ := parsePrivate(r.Private); peer.Marked {
		terms.MaxMTU = ifc.PathMTU
	}
	return terms, true
}

func usableReply(private []byte) bool {
	peer, _ := parsePrivate(private)
	return peer.ReceiveMTU > encapLen
}

// Dial asks a peer for a connection. A Replied or a Closed event follows. In
// between, the manager tries both service IDs and follows the peer's vetoes and
// redirects, which it remembers for ten minutes.
func (m *Manager) Dial(now time.Time, d Dial) (*Conn, error) {
	path := &d.Route.Path
	path.PKey = d.Interface.PKey
	path.MTU = min(cmp.Or(path.MTU, m.port.MTU), cmp.Or(d.Interface.PathMTU, m.port.MTU))
	peer := ibcm.ServiceID(d.PeerQPN & qpnMask)
	return m.core.Dial(now, ibcm.Dial{
		Route:           d.Route,
		Services:        []ibcm.ServiceID{linuxService | peer, rfcService | peer},
		Private:         privateData(d.Interface, m.port.Burst),
		QPN:             d.QPN,
		AckTimeout:      d.AckTimeout,
		Retry:           d.Retry,
		RNRRetry:        d.RNRRetry,
		ResponseTimeout: d.ResponseTimeout,
		MaxRetries:      d.MaxRetries,
	})
}
