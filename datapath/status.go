package datapath

import (
	"bytes"
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// Status is a snapshot of an interface.
type Status struct {
	Name     string         `json:"name"`
	Provider verbs.Provider `json:"provider"`
	Device   string         `json:"device"`
	MAC      packet.MAC     `json:"mac"`
	Address  arp.Address    `json:"address"`
	GID      verbs.GID      `json:"gid"`
	QPN      verbs.QPN      `json:"qpn"`
	PKey     verbs.PKey     `json:"pkey"`
	Mode     Mode           `json:"mode"`
	MTU      int            `json:"mtu"`
	Carrier  bool           `json:"carrier"`
	// CarrierReason says why an interface has no carrier.
	CarrierReason string `json:"carrier_reason,omitempty"`
	// DatagramMTU is the largest IP packet that UD carries in one piece.
	DatagramMTU int     `json:"datagram_mtu"`
	CM          Carrier `json:"cm"`
	// Subnet is nil on RoCE.
	Subnet *SubnetStatus `json:"subnet,omitempty"`

	Retries  Retries   `json:"retries"`
	SRQ      srq.Stats `json:"srq"`
	SRQError string    `json:"srq_error,omitempty"`
	Counters Counters  `json:"counters"`
	// PortCounters says that the NAKs and retransmits are those of all users of the port.
	PortCounters bool              `json:"port_counters"`
	Drops        map[string]uint64 `json:"drops"`
	// PortDrops is the part of Drops that belongs to no one interface, and so is in that of each on the port.
	PortDrops map[string]uint64     `json:"port_drops"`
	Traffic   map[Transport]Traffic `json:"traffic"`
	Peers     []PeerStatus          `json:"peers"`
	Guests    []GuestStatus         `json:"guests"`

	// SendBuffers is how many of the port's hold a packet that waits or is in flight.
	SendBuffers int `json:"send_buffers"`
}

// Traffic is what one transport has carried since the start.
type Traffic struct {
	Sent     Volume `json:"sent"`
	Received Volume `json:"received"`
}

// Volume counts messages, and their bytes after the IPoIB header.
type Volume struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}

func (v *Volume) add(bytes int) { v.Packets, v.Bytes = v.Packets+1, v.Bytes+uint64(bytes) }

// SubnetStatus is what an InfiniBand subnet has given an interface and its port.
type SubnetStatus struct {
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

// Retries are an interface's own timers, as their codes, and counts.
type Retries struct {
	RNRTimer   uint8         `json:"rnr_timer"`
	RNRRetry   verbs.Retries `json:"rnr_retry"`
	AckTimeout verbs.Timeout `json:"ack_timeout"`
	Retry      verbs.Retries `json:"retry"`
}

// Counters count trouble since the start. One that the provider cannot know is nil.
type Counters struct {
	RNRNaksSent      *uint64 `json:"rnr_naks_sent"`
	RNRNaksReceived  *uint64 `json:"rnr_naks_received"`
	RNRRetryExceeded uint64  `json:"rnr_retry_exceeded"`
	RetryExceeded    uint64  `json:"retry_exceeded"`
	Retransmits      *uint64 `json:"retransmits"`
	Reconnects       uint64  `json:"reconnects"`
	// ReconnectSeconds is the time that all reconnects took, each from the failure until the new QP could send.
	ReconnectSeconds float64 `json:"reconnect_seconds"`
}

// Transport is how unicast goes to a peer.
type Transport string

// The transports.
const (
	RC Transport = "rc"
	UD Transport = "ud"
)

// PeerState is the state of the connection toward a peer.
type PeerState string

// The states.
const (
	PeerIdle       PeerState = "idle"
	PeerConnecting PeerState = "connecting"
	PeerConnected  PeerState = "connected"
	PeerBackoff    PeerState = "backoff"
	PeerDatagram   PeerState = "datagram"
)

// PeerStatus is a snapshot of a peer.
type PeerStatus struct {
	MAC packet.MAC `json:"mac"`
	GID verbs.GID  `json:"gid"`
	QPN verbs.QPN  `json:"qpn"`
	// IPs are the addresses that it has claimed in ARP and NDP.
	IPs []netip.Addr `json:"ips"`
	// LID is where its packets are sent on InfiniBand, once that is known.
	LID       verbs.LID `json:"lid,omitempty"`
	Transport Transport `json:"transport"`
	State     PeerState `json:"state"`
	// PathMTU and MTU are those agreed on a connection, or else those of datagrams.
	PathMTU int `json:"path_mtu"`
	MTU     int `json:"mtu"`
	Queued  int `json:"queued"`
	// FlightBytes is the most that we have promised one TCP flow will have in flight, if the peer relies on that.
	FlightBytes int `json:"flight_bytes,omitempty"`
	// Outbound is what governs our packets to it, and Inbound its packets to us. Each is nil without that connection.
	Outbound            *ConnRetries `json:"outbound"`
	Inbound             *ConnRetries `json:"inbound"`
	LastError           string       `json:"last_error,omitempty"`
	LastErrorAgeSeconds *float64     `json:"last_error_age_seconds,omitempty"`
}

// ConnRetries are the timers, as their codes, and the counts in force on a connection.
// One that setting it up does not tell is nil.
type ConnRetries struct {
	// RNRTimer is the receiver's, and the others are the sender's.
	RNRTimer   *uint8         `json:"rnr_timer"`
	RNRRetry   verbs.Retries  `json:"rnr_retry"`
	AckTimeout *verbs.Timeout `json:"ack_timeout"`
	Retry      verbs.Retries  `json:"retry"`
}

// snapshotStep is how many peers Snapshot looks at in one turn of the loop.
const snapshotStep = 256

// Status returns a snapshot of the interface. Its drops include the port's.
func (i *Interface) Status() Status {
	s := i.ownStatus()
	s.Peers = sortPeers(i.appendPeers(s.Peers, i.peers.byID))
	return s
}

// Snapshot is Status for any goroutine but the loop's. It takes the peers a few at a time,
// so packets never wait long for it. Once the loop has ended it returns [ErrClosed].
func (i *Interface) Snapshot() (Status, error) {
	var s Status
	var count int
	if err := i.port.Do(func() { s, count = i.ownStatus(), len(i.peers.byID) }); err != nil {
		return Status{}, err
	}
	s.Peers = slices.Grow(s.Peers, count)
	for from := 0; from < count; from += snapshotStep {
		if err := i.port.Do(func() {
			all := i.peers.byID
			s.Peers = i.appendPeers(s.Peers, all[min(from, len(all)):min(from+snapshotStep, len(all))])
		}); err != nil {
			return Status{}, err
		}
	}
	// One that was forgotten and came back meanwhile is there twice.
	s.Peers = slices.CompactFunc(sortPeers(s.Peers), func(a, b PeerStatus) bool { return a.MAC == b.MAC })
	return s, nil
}

// ownStatus is Status without the peers.
func (i *Interface) ownStatus() Status {
	p, c := i.port, &i.config
	transport := p.device.Counters()
	if card := p.device.PortCounters(); card.PortWide {
		card.Drops = transport.Drops
		transport = card
	}
	transport.Drops.Add(p.drops)
	drops := transport.Drops
	drops.Add(i.drops)
	s := Status{
		Name: i.link.Name, Provider: p.info.Provider, Device: p.info.Name,
		MAC: i.link.MAC, Address: i.address, GID: i.address.GID, QPN: i.address.QPN, PKey: c.PKey,
		Mode: c.Mode, MTU: i.link.MTU, Carrier: i.link.Carrier, DatagramMTU: i.datagramMTU(), CM: QP1,
		Retries: Retries{c.RNRTimer.Code(), c.RNRRetry, i.ackTimeout(), c.Retry},
		SRQ:     srq.Stats{Policy: c.SRQ.Policy},
		Counters: Counters{
			RNRNaksSent: transport.RNRNaksSent, RNRNaksReceived: transport.RNRNaksReceived,
			Retransmits:      transport.Retransmits,
			RNRRetryExceeded: i.rnrRetryExceeded, RetryExceeded: i.retryExceeded, Reconnects: i.reconnects,
			ReconnectSeconds: i.reconnecting.Seconds(),
		},
		PortCounters: transport.PortWide,
		Drops:        drops.ByName(),
		PortDrops:    transport.Drops.ByName(),
		Traffic:      map[Transport]Traffic{RC: i.rc, UD: i.ud.traffic},
		Peers:        []PeerStatus{},
		Guests:       i.guestStatus(),
		SendBuffers:  p.sendBuffers(),
	}
	p.subnet.describe(i, &s)
	if p.gsi == nil {
		s.CM = InBand
	}
	if i.srq != nil {
		s.SRQ = i.srq.Stats()
		if err := i.srq.Err(); err != nil {
			s.SRQError = err.Error()
		}
	}
	return s
}

func (i *Interface) appendPeers(list []PeerStatus, peers []*peer) []PeerStatus {
	now := i.port.config.clock()
	for _, p := range peers {
		if p != nil && p.resolved() {
			list = append(list, p.status(now))
		}
	}
	return list
}

func sortPeers(list []PeerStatus) []PeerStatus {
	slices.SortFunc(list, func(a, b PeerStatus) int {
		return cmp.Or(bytes.Compare(a.GID[:], b.GID[:]), cmp.Compare(a.QPN, b.QPN))
	})
	return list
}

func (p *peer) status(now time.Time) PeerStatus {
	i := p.ifc
	s := PeerStatus{
		MAC: p.mac, GID: p.address.GID, QPN: p.address.QPN, IPs: p.ips.list(), LID: p.path.DLID, Transport: RC, State: PeerIdle,
		PathMTU: i.mtu.Bytes(), MTU: i.datagramMTU(), Queued: p.queued(), LastError: p.lastError,
	}
	if p.lastError != "" {
		s.LastErrorAgeSeconds = new(now.Sub(p.lastErrorAt).Round(time.Millisecond).Seconds())
	}
	var agreed *conn
	if len(p.in) > 0 {
		agreed = p.in[len(p.in)-1]
		s.Inbound = agreed.inbound()
	}
	switch {
	case p.out != nil && p.out.ready:
		s.State, s.FlightBytes, agreed = PeerConnected, p.out.flight, p.out
		s.Outbound = p.out.outbound()
	case p.datagramOnly:
		s.Transport, s.State, agreed = UD, PeerDatagram, nil
	case p.out != nil:
		s.State = PeerConnecting
	case p.dialAt.After(now):
		s.State = PeerBackoff
	}
	if s.State != PeerConnected && !p.address.RC() && !p.marked {
		s.Transport = UD // until it shows otherwise
	}
	if agreed != nil {
		s.PathMTU, s.MTU = agreed.params.Path.MTU.Bytes(), agreed.mtu
	}
	s.MTU = min(s.MTU, i.link.MTU)
	return s
}

// outbound describes a connection that we dialled. No CM message has the peer's RNR timer.
func (c *conn) outbound() *ConnRetries {
	return &ConnRetries{RNRRetry: c.params.RNRRetry, AckTimeout: new(c.params.AckTimeout), Retry: c.params.Retry}
}

// inbound describes one that the peer dialled.
func (c *conn) inbound() *ConnRetries {
	i := c.peer.ifc
	// Our REP gives the RNR retry count. An ipoibd keeps to its own if that is lower, as we do.
	r := &ConnRetries{RNRTimer: new(c.params.RNRTimer.Code()), RNRRetry: i.config.RNRRetry, AckTimeout: new(c.peerAckTimeout), Retry: c.params.Retry}
	if c.peer.marked {
		r.RNRRetry = c.params.RNRRetry
	}
	return r
}
