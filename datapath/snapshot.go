package datapath

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// Snapshot returns the status of an interface that is being served, and otherwise [ErrClosed]. Its drops include the port's.
func (i *Interface) Snapshot() (Status, error) {
	var s Status
	var own, port drop.Counts
	served := false
	i.do(func(now time.Time, l *link) {
		s, own, port, served = l.status(now), l.drops, i.port.control.drops, true
	})
	if !served {
		return Status{}, ErrClosed
	}
	if err := i.addWorkers(&s, &own, &port); err != nil {
		return Status{}, err
	}
	if b := i.port.config.Budget; b != nil {
		s.Memory = b.Status()
	}
	own.Add(port)
	s.Drops, s.PortDrops = own.ByName(), port.ByName()
	slices.SortFunc(s.Peers, func(a, b PeerStatus) int {
		return cmp.Or(bytes.Compare(a.GID[:], b.GID[:]), cmp.Compare(a.QPN, b.QPN))
	})
	return s, nil
}

// Last returns the status that the interface had as its port was asked to stop, if it was.
func (i *Interface) Last() Status { return *cmp.Or(i.last.Load(), &Status{}) }

// addWorkers adds what the workers have counted.
func (i *Interface) addWorkers(s *Status, own, port *drop.Counts) error {
	peers := make(map[packet.MAC]*PeerStatus, len(s.Peers))
	for n := range s.Peers {
		peers[s.Peers[n].MAC] = &s.Peers[n]
	}
	links, transport := i.team.Links(), i.port.device.PortCounters()
	var rc, ud Traffic
	var parts []srq.Stats
	for n, w := range i.port.allWorkers() {
		var all worker.Stats
		var ours worker.LinkStats
		err := w.Do(func() {
			all = w.Stats()
			if n < len(links) {
				ours = links[n].Stats()
			}
		})
		if err != nil {
			return err
		}
		s.SendBuffers += all.SendBuffers
		port.Add(all.Counters.Drops)
		if !transport.PortWide {
			addCounters(&transport, all.Counters)
		}
		if n >= len(links) {
			continue
		}
		own.Add(ours.Drops)
		rc.Add(ours.RC)
		ud.Add(ours.UD)
		for _, counts := range ours.Peers {
			if p := peers[counts.MAC]; p != nil {
				p.Add(counts.Traffic)
				p.Dropped, p.Queued = p.Dropped+counts.Dropped, p.Queued+counts.Queued
			}
		}
		if ours.SRQError != nil {
			s.SRQError = ours.SRQError.Error()
		}
		parts = append(parts, ours.SRQ)
		ours.RC.Add(ours.UD)
		s.Workers = append(s.Workers, WorkerStatus{BusySeconds: all.Busy.Seconds(), Traffic: ours.RC, Connections: ours.Connections, HandedOver: ours.HandedOver})
	}
	if s.Mode != Datagram {
		s.SRQ = srq.Sum(parts)
	}
	s.Traffic, s.PortCounters = map[Transport]Traffic{RC: rc, UD: ud}, transport.PortWide
	s.Counters.RNRNaksSent, s.Counters.RNRNaksReceived, s.Counters.Retransmits = transport.RNRNaksSent, transport.RNRNaksReceived, transport.Retransmits
	s.Counters.CongestionMarks = transport.CongestionMarks
	return nil
}

func addCounters(sum *verbs.Counters, c verbs.Counters) {
	add := func(sum, n *uint64) *uint64 {
		if sum == nil || n == nil {
			return n
		}
		return new(*sum + *n)
	}
	sum.RNRNaksSent, sum.RNRNaksReceived = add(sum.RNRNaksSent, c.RNRNaksSent), add(sum.RNRNaksReceived, c.RNRNaksReceived)
	sum.Retransmits, sum.CongestionMarks = add(sum.Retransmits, c.Retransmits), add(sum.CongestionMarks, c.CongestionMarks)
}

// status is the control loop's part.
func (l *link) status(now time.Time) Status {
	peers := []PeerStatus{}
	for _, p := range l.peers.All() {
		if p.Resolved() {
			peers = append(peers, l.peerStatus(now, p))
		}
	}
	c, address, port, counters := &l.config, l.owner.address, l.owner.port, l.conns.Counters
	return Status{
		Name: l.state.Name, Provider: port.info.Provider, Device: port.info.Name,
		MAC: l.state.MAC, Address: address, GID: address.GID, QPN: address.QPN, PKey: c.PKey,
		Mode: c.Mode, MTU: l.state.MTU, DatagramMTU: l.datagramMTU(), CM: port.control.config.CM,
		Carrier: l.state.Carrier && l.member.Reason() == "", CarrierReason: l.member.Reason(), Subnet: l.member.Status(),
		Loop:    l.reentry.Cause(),
		QoS:     describeQoS(c.QoS, port.info.LinkLayer),
		Retries: Retries{c.RNRTimer.Code(), c.RNRRetry, l.conns.AckTimeout(), c.Retry},
		SRQ:     srq.Stats{Policy: c.SRQ.Policy},
		Counters: Counters{
			RNRRetryExceeded: counters.RNRRetryExceeded, RetryExceeded: counters.RetryExceeded,
			Reconnects: counters.Reconnects, ReconnectSeconds: counters.Reconnecting.Seconds(),
		},
		Peers: peers, Guests: l.guests.Status(),
	}
}

func (l *link) peerStatus(now time.Time, p *neigh.Peer) PeerStatus {
	c := l.conns.Status(now, p)
	s := PeerStatus{
		MAC: p.MAC, GID: p.Address.GID, QPN: p.Address.QPN, IPs: p.IPs(), LID: l.member.LIDOf(p), Transport: UD, State: c.State,
		PathMTU: cmp.Or(c.PathMTU, cmp.Or(p.PathMTU, l.terms.MTU).Bytes()), MTU: min(cmp.Or(c.MTU, l.datagramMTU()), l.state.MTU),
		Outbound: c.Outbound, Inbound: c.Inbound, Connections: c.Out + c.In, LastError: p.LastError,
		RNRRetryExceeded: p.Failures.RNRRetryExceeded, RetryExceeded: p.Failures.RetryExceeded,
	}
	if c.RC {
		s.Transport = RC
	}
	if p.LastError != "" {
		s.LastErrorAgeSeconds = new(now.Sub(p.LastErrorAt).Round(time.Millisecond).Seconds())
	}
	return s
}
