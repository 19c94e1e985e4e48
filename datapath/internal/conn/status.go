package conn

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/verbs"
)

// State is that of the connections toward a peer: the best of any class.
type State string

// The states.
const (
	Idle       State = "idle"
	Connecting State = "connecting"
	Connected  State = "connected"
	Backoff    State = "backoff"
	Datagram   State = "datagram"
)

// Retries are the timers, as their codes, and the counts in force on a connection.
// One that setting it up does not tell is nil.
type Retries struct {
	// RNRTimer is the receiver's, and the others are the sender's.
	RNRTimer   *uint8         `json:"rnr_timer"`
	RNRRetry   verbs.Retries  `json:"rnr_retry"`
	AckTimeout *verbs.Timeout `json:"ack_timeout"`
	Retry      verbs.Retries  `json:"retry"`
	// Credits says that the sender keeps to what the receiver grants.
	Credits bool `json:"credits"`
}

// Status describes a peer's connections.
type Status struct {
	State State
	// RC says that unicast goes, or is expected to go, over connections.
	RC bool
	// PathMTU and MTU are those agreed on a connection, or 0.
	PathMTU, MTU int
	// Out and In count the connections each way. Outbound and Inbound describe one of each.
	Out, In           int
	Outbound, Inbound *Retries
}

// Status returns that of a peer.
func (s *Service) Status(now time.Time, known *neigh.Peer) Status {
	p := s.peers[known]
	switch {
	case !s.config.Connected:
		return Status{State: Datagram}
	case p == nil:
		return Status{State: Idle, RC: known.Address.RC()}
	}
	status := Status{State: Idle, RC: known.Address.RC() || p.marked, In: len(p.in)}
	var agreed *conn
	if len(p.in) > 0 {
		agreed = p.in[len(p.in)-1]
		status.Inbound = agreed.inbound()
	}
	for _, k := range p.classes {
		switch c := k.out; {
		case c != nil && c.ready:
			status.State, status.RC, agreed = Connected, true, c
			status.Out++
			status.Outbound = c.outbound()
		case status.State == Connected || status.State == Datagram:
		case k.datagramOnly:
			status.State, status.RC, agreed = Datagram, false, nil
		case c != nil:
			status.State = Connecting
		case k.dialAt.After(now) && status.State == Idle:
			status.State = Backoff
		}
	}
	if agreed != nil {
		status.PathMTU, status.MTU = agreed.terms.Params.Path.MTU.Bytes(), agreed.terms.MTU
	}
	return status
}

// outbound describes a connection that we dialled. No CM message has the peer's RNR timer.
func (c *conn) outbound() *Retries {
	params := c.terms.Params
	return &Retries{RNRRetry: params.RNRRetry, AckTimeout: &params.AckTimeout, Retry: params.Retry, Credits: c.terms.Credits}
}

// inbound describes one that the peer dialled.
func (c *conn) inbound() *Retries {
	params := c.terms.Params
	// Our REP gives the RNR retry count. An ipoibd keeps to its own if that is lower, as we do.
	r := &Retries{RNRTimer: new(params.RNRTimer.Code()), RNRRetry: c.peer.service.tuning.RNRRetry, AckTimeout: new(c.peerAckTimeout), Retry: params.Retry}
	r.Credits = c.terms.Credits
	if c.peer.marked {
		r.RNRRetry = params.RNRRetry
	}
	return r
}
