package datapath

import (
	"net/netip"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/conn"
	"github.com/ipoibd/ipoibd/datapath/internal/subnet"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// Status is a snapshot of an interface.
type Status struct {
	Name string `json:"name"`
	// Parent names the interface whose child this is, if any.
	Parent   string         `json:"parent,omitempty"`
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
	// Waiting says that the interface lacks something beneath it, and CarrierReason says what.
	Waiting       bool   `json:"waiting"`
	CarrierReason string `json:"carrier_reason,omitempty"`
	// Loop says why the port's own packets come back into the interface, while they do.
	Loop string `json:"loop,omitempty"`
	// DatagramMTU is the largest IP packet that UD carries in one piece.
	DatagramMTU int         `json:"datagram_mtu"`
	CM          CMTransport `json:"cm"`
	// Subnet is nil on RoCE.
	Subnet *SubnetStatus `json:"subnet,omitempty"`

	QoS      QoS       `json:"qos"`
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
	Workers   []WorkerStatus        `json:"workers"`

	// Hosts is nil unless it is on a port on Ethernet.
	Hosts *HostsStatus `json:"hosts,omitempty"`
	// UnresolvedPeers are the listed names that have no address yet.
	UnresolvedPeers []UnresolvedPeer `json:"unresolved_peers,omitempty"`

	// SendBuffers is how many of the port's hold a packet that waits or is in flight.
	SendBuffers int `json:"send_buffers"`
	// Memory is the whole daemon's.
	Memory budget.Status `json:"memory,omitzero"`
}

// OnPort reports whether the interface has a port. Without one it has no link address, no peers and no counts.
func (s *Status) OnPort() bool { return s.GID != verbs.GID{} }

// HostsStatus is [Hosts] as it is in force, with the hosts of the neighbours that were given.
type HostsStatus struct {
	Networks  []netip.Prefix `json:"networks,omitempty"`
	Peers     []netip.Addr   `json:"peers,omitempty"`
	Neighbors []netip.Addr   `json:"neighbors,omitempty"`
}

// UnresolvedPeer is a name, and what came of its last lookup.
type UnresolvedPeer struct {
	Name  string `json:"name"`
	Error string `json:"error"`
}

// Parts of a status, from the packages that have them.
type (
	// Traffic is what has been carried since the start.
	Traffic = tx.Traffic
	// Volume is one direction of it.
	Volume = tx.Volume
	// SubnetStatus is what an InfiniBand subnet has given an interface and its port.
	SubnetStatus = subnet.Status
	// GuestStatus is an IP address behind the interface, as on a bridge.
	GuestStatus = bridge.Status
	// ConnRetries are the timers and the counts in force on a connection.
	ConnRetries = conn.Retries
	// PeerState is the state of the connections toward a peer.
	PeerState = conn.State
)

// WorkerStatus is the load of one worker.
type WorkerStatus struct {
	// BusySeconds is the time that it has spent on the packets of all the port's interfaces. The rest is this one's.
	BusySeconds float64 `json:"busy_seconds"`
	Traffic
	Connections int `json:"connections"`
	// HandedOver counts the packets that it has copied to another worker.
	HandedOver uint64 `json:"handed_over"`
}

// QoS is the class that an interface has been given. What is nil is left to the fabric.
type QoS struct {
	DSCP         *uint8 `json:"dscp"`
	TrafficClass *uint8 `json:"traffic_class"`
	SL           *uint8 `json:"sl"`
}

func describeQoS(q verbs.QoS, link verbs.LinkLayer) (s QoS) {
	if class := q.On(link).TrafficClass; class.Given {
		s.DSCP, s.TrafficClass = new(verbs.DSCPOf(class.Value)), new(class.Value)
	}
	if q.SL.Given {
		s.SL = new(q.SL.Value)
	}
	return s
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
	CongestionMarks  *uint64 `json:"congestion_marks"`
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

// The states of a peer.
const (
	PeerIdle       = conn.Idle
	PeerConnecting = conn.Connecting
	PeerConnected  = conn.Connected
	PeerBackoff    = conn.Backoff
	PeerDatagram   = conn.Datagram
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
	// These count from when it became known. Dropped are the packets for it that found its queue full, or waited in vain.
	Traffic
	Dropped          uint64 `json:"dropped"`
	RNRRetryExceeded uint64 `json:"rnr_retry_exceeded"`
	RetryExceeded    uint64 `json:"retry_exceeded"`
	// Connections counts those that work, both ways.
	Connections int `json:"connections"`
	// Outbound is what governs our packets to it, and Inbound its packets to us. Each is nil without that connection.
	Outbound            *ConnRetries `json:"outbound"`
	Inbound             *ConnRetries `json:"inbound"`
	LastError           string       `json:"last_error,omitempty"`
	LastErrorAgeSeconds *float64     `json:"last_error_age_seconds,omitempty"`
}
