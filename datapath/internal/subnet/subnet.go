// Package subnet is where a port's paths, groups and keys come from: on RoCE from
// rules, and on InfiniBand from the subnet's administrator. It runs on the control loop.
package subnet

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// Subnet is that of one port.
type Subnet interface {
	// OpenUD makes the datagram QP of an interface in a partition, and returns what the link starts with.
	// It is a set-up call, and leaves the QP's address and callbacks to the caller.
	OpenUD(partition verbs.PKey) (worker.UD, Terms, error)
	// Join makes an interface a member of its partition.
	Join(now time.Time, c MemberConfig) Member
	// Back returns the way to the sender of a MAD.
	Back(from verbs.Source, pkey verbs.PKey) verbs.Path

	// PortChanged takes an event of the port.
	PortChanged(reregister bool)
	// Turn does what is due.
	Turn(now time.Time)
	Deadline() time.Time
	// Close sets about leaving the subnet, after its members. Turns must go on until Leaving is 0.
	Close(now time.Time)
	Leaving() int
}

// Terms are what the subnet gives a link.
type Terms struct {
	ud.Keys
	MTU verbs.MTU // of a datagram
	// LoopbackKey is a P_Key with which the port can reach itself, or 0.
	LoopbackKey verbs.PKey
}

// TAP is what a member needs of the host's side. All of it is slow.
type TAP interface {
	Groups() ([]netip.Addr, error)
	SetCarrier(on bool) error
	SetMTU(mtu int) error
}

// MemberConfig is an interface, as its subnet sees it.
type MemberConfig struct {
	Partition verbs.PKey
	Terms     Terms // as OpenUD gave them
	Team      *worker.Team
	Peers     *neigh.Table
	Guests    *bridge.Guests
	TAP       TAP
	Write     func(tuntap.Header, []byte)
	Jobs      *loop.Jobs
	Log       *slog.Logger
	// Explain logs text once for each kind of trouble.
	Explain func(kind, text string)

	// TermsChanged gives new terms. PathChanged says that Route may have another answer for a peer and a router's LID, or 0.
	TermsChanged func(now time.Time, t Terms)
	PathChanged  func(now time.Time, p *neigh.Peer, router verbs.LID)
}

// Path is the way to a peer.
type Path struct {
	verbs.Path
	// RoundTrip is twice its packet life, or 0.
	RoundTrip verbs.Timeout
}

// Member is an interface's part in a partition.
type Member interface {
	// Route returns the path to a peer, by a router's LID unless that is 0. The error [sa.ErrPending] leads to PathChanged.
	Route(now time.Time, p *neigh.Peer, router verbs.LID) (Path, error)
	// Stale says that packets on the peer's path have gone unanswered, and HeardAt that it has sent from a LID.
	Stale(now time.Time, p *neigh.Peer)
	HeardAt(now time.Time, p *neigh.Peer, lid verbs.LID)
	// SetSL says which service level to ask the administrator for.
	SetSL(now time.Time, sl verbs.Optional)
	// Answer tells the first worker the way to a port or a group, now or when it is known.
	Answer(now time.Time, gid verbs.GID)

	// SetLink gives news of the TAP, and whether its MTU is to follow the broadcast group's. SetQP gives that of the datagram QP.
	SetLink(now time.Time, link tuntap.Link, followMTU bool)
	SetQP(ud.State)
	// Snoop takes IGMP or MLD from the TAP. GuestsChanged says that their groups may have, and whether to query them.
	Snoop(now time.Time, ip packet.IP)
	GuestsChanged(query bool)

	// Reason returns why the link has no carrier, or nothing. Status is nil on RoCE.
	Reason() string
	Status() *Status
	// LIDOf returns where a peer's packets are sent, if that is known.
	LIDOf(p *neigh.Peer) verbs.LID
	Leave(now time.Time)
}

// Status is what an InfiniBand subnet has given an interface and its port.
type Status struct {
	LID   verbs.LID `json:"lid"`
	SMLID verbs.LID `json:"sm_lid"`
	// PKey is the entry of the port's table, which says whether it is a full member.
	PKey verbs.PKey `json:"pkey"`
	QKey verbs.QKey `json:"qkey"`

	// SAAnswers is false while the administrator is silent. Subscribed says that it sends us notices.
	SAAnswers  bool `json:"sa_answers"`
	Subscribed bool `json:"subscribed"`
	Paths      int  `json:"paths"`
	Groups     int  `json:"groups"`

	PathQueries     uint64 `json:"path_queries"`
	Timeouts        uint64 `json:"timeouts"`
	Notices         uint64 `json:"notices"`
	Reregistrations uint64 `json:"reregistrations"`

	// Pathd is the path cache service, if any. PathdError says why it is not in use now.
	Pathd      verbs.GID `json:"pathd,omitzero"`
	PathdError string    `json:"pathd_error,omitempty"`
}
