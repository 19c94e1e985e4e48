package neigh

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// maxUnresolved bounds the MACs being asked for on a shared TAP, to which a bridge floods what it cannot place.
	maxUnresolved = 64
	// growth is the most that ARP or NDP gains in its IPoIB form.
	growth = 32
)

// Config describes a [Resolver].
type Config struct {
	Peers  *Table
	Guests *bridge.Guests
	Jobs   *loop.Jobs
	// Write gives the TAP a frame, and HostNeighbors, which is slow, returns what the host believes to be at a MAC.
	Write         func(tuntap.Header, []byte)
	HostNeighbors func(packet.MAC) ([]tuntap.Neighbor, error)
	// HeardAt says that a peer has sent from a LID, and Arrived that an address has come behind the TAP.
	HeardAt func(now time.Time, p *Peer, lid verbs.LID)
	Arrived func(netip.Addr)
	// Record has the neighbours of the last run. RecordFailed hears why it could not be written.
	Record       *Record
	RecordFailed func(error)
	// Unanswered, unless nil, hears of each request that is a repetition.
	Unanswered func()
}

// Resolver is an interface's ARP and NDP.
type Resolver struct {
	// Static are the addresses of peers that broadcasts do not reach, such as those beyond a router.
	Static map[netip.Addr]arp.Address

	config Config
	peers  *Table
	guests *bridge.Guests
	record *Record
	sought sought
	open   map[netip.Addr]question // that have had no answer, by what they seek
	pacer  bridge.Pacer            // of the requests in a station's or a peer's name
}

// NewResolver returns a resolver for a table that is still empty.
func NewResolver(c Config) *Resolver {
	c.Peers.Observe(c.Record)
	return &Resolver{config: c, peers: c.Peers, guests: c.Guests, record: c.Record, sought: sought{}, open: map[netip.Addr]question{}}
}

// Wanted answers a worker that has a packet for a MAC.
func (r *Resolver) Wanted(now time.Time, mac packet.MAC, by int) {
	p, why := r.need(now, mac)
	if p == nil {
		r.peers.team.ForgetPeer(by, mac, why)
		return
	}
	p.Subscribe(by)
}

// need returns the peer with a MAC, which it adds if there is room.
func (r *Resolver) need(now time.Time, mac packet.MAC) (*Peer, drop.Reason) {
	switch p := r.peers.Find(mac); {
	case p != nil:
		return p, 0
	case r.guests.Shared && r.peers.unresolved >= maxUnresolved:
		return nil, drop.UnknownNeighbor
	}
	return r.peers.add(now, mac), drop.PeerLimit
}

// FromHost takes ARP or NDP from the TAP.
func (r *Resolver) FromHost(now time.Time, eth packet.Ethernet, frame []byte) {
	said, body := arp.Describe(eth.Type, frame), make([]byte, len(frame)+growth)
	n, err := arp.ToFabric(eth, body, copy(body, frame), r.peers.self, r.peers.address)
	if err != nil {
		r.peers.drops[drop.BadFrame]++
		return
	}
	body = body[:n]
	r.noteClaim(now, eth, said)

	switch p := r.peers.Find(eth.Dst); {
	case eth.Dst.IsMulticast():
		r.noteQuestion(now, said)
		r.broadcast(now, eth, body)
	case p != nil && p.Resolved():
		r.unicast(now, eth, said, body)
	case bridge.IsAgent(eth.Dst), eth.Type == packet.IPv6 && r.guests.Shared && r.guests.Answers(packet.IP(body).Dst(), eth.Dst):
		// It has reached its station.
	case eth.Type == packet.ARP && r.guests.Shared && !said.Seeks.IsValid():
		r.peers.drops[drop.UnknownNeighbor]++ // a reply that nobody on the fabric asked for
	case eth.Type == packet.ARP:
		r.broadcast(now, eth, body) // the sender is checking a neighbour that only it remembers
	default:
		r.unicast(now, eth, said, body)
	}
}

func (r *Resolver) noteClaim(now time.Time, eth packet.Ethernet, said arp.Message) {
	arrived := r.guests.Said(now, eth, said)
	if !arrived {
		return
	}
	r.config.Arrived(said.Claims)
	moved := r.peers.disown(said.Claims)
	if moved && r.guests.Shared {
		r.guests.Introduce(said.Claims)
	}
}

func (r *Resolver) unicast(now time.Time, eth packet.Ethernet, said arp.Message, body []byte) {
	p, why := r.need(now, eth.Dst)
	if p == nil {
		r.peers.drops[why]++
		return
	}
	r.noteStation(p, eth.Src)
	r.record.note(p, said, eth.Type, body, false, r.guests.Agent)
	s := sample{from: eth.Src}
	if eth.Type == packet.IPv6 {
		s.src, s.dst = packet.IP(body).Src(), packet.IP(body).Dst()
	}
	r.sentTo(now, p, s)
	p.Subscribe(0)
	r.peers.team.Send(eth, body)
}

// broadcast sends a request for one of Static to that peer alone, so it passes routers, and both hosts learn from it as from any other.
func (r *Resolver) broadcast(now time.Time, eth packet.Ethernet, body []byte) {
	eth.Dst = packet.Broadcast
	target := arp.Sought(eth.Type, body)
	if r.config.Unanswered != nil && target.IsValid() && r.sought.repeats(now, target) {
		r.config.Unanswered()
	}
	if address, ok := r.Static[target]; ok {
		p := r.peers.Find(address.MAC())
		if p == nil || !p.Resolved() { // or else it keeps the flags that it has given itself
			p = r.peers.Learn(now, address)
		}
		if p != nil {
			eth.Dst = p.MAC
		}
	}
	r.peers.team.Send(eth, body)
}

func (r *Resolver) noteStation(p *Peer, mac packet.MAC) {
	if p.Stations[0] != mac {
		p.Stations.Note(mac)
		p.Publish()
	}
}

// Moved says that a station has another MAC, which the peers that it was a gateway for are now to reach.
func (r *Resolver) Moved(from, to packet.MAC) {
	r.peers.team.ForgetStation(from)
	for _, p := range r.peers.All() {
		if slices.Contains(p.Stations[:], from) {
			r.noteStation(p, to)
		}
	}
}

// FromFabric learns from ARP or NDP, and gives the host its Ethernet form.
func (r *Resolver) FromFabric(now time.Time, eth packet.Ethernet, from verbs.Source, body []byte) {
	said := arp.Describe(eth.Type, body)
	if !r.mayHear(now, r.peers.Find(eth.Src), from, said) {
		r.peers.drops[drop.PeerLimit]++
		return
	}
	self, to := r.guests.Named(now, said)
	n, learned, err := arp.ToHost(eth.Type, body, r.peers.self, self)
	if err != nil {
		r.peers.drops[drop.BadMessage]++
		return
	}
	body, eth.Dst = body[:n], to
	if eth.Type == packet.IPv6 {
		self, eth.Dst = r.guests.MACOf(packet.IP(body).Dst()), packet.MulticastMAC(packet.IP(body).Dst())
	} else if from.Multicast {
		eth.Dst = packet.Broadcast
	}

	if p := r.peers.Learn(now, learned.Sender); p != nil {
		// On InfiniBand, a datagram that gives the peer's address may be from the peer itself.
		if from.LID != 0 && from.QPN == p.Address.QPN && (from.GID == verbs.GID{} || from.GID == p.Address.GID) {
			eth.Src = p.MAC
			r.config.HeardAt(now, p, from.LID)
		}
		if eth.Src == p.MAC {
			p.Heard(now)
		}
		if said.Claims.IsValid() {
			if !said.Seeks.IsValid() {
				delete(r.open, said.Claims)
			}
			r.peers.claim(p, said.Claims)
			r.guests.Claimed(now, said.Claims)
		}
		if !from.Multicast {
			r.record.note(p, said, eth.Type, body, true, r.guests.Agent)
		}
		if !from.Multicast && r.guests.Shared {
			r.noteStation(p, self)
		}
	}
	r.peers.Learn(now, learned.Target)

	if from.Multicast && r.guests.Shared {
		eth.Src = r.guests.Agent.MAC // so that another interface on the same Ethernet does not send it back
	}
	if eth.Type == packet.ARP || from.Multicast {
		r.config.Write(tuntap.Header{Ethernet: eth}, body)
	} else {
		r.peers.team.Deliver(eth, body) // as any other packet for that address
	}
}

// mayHear reports whether ARP or NDP is to be looked at now. Its peer may be nil.
// A reply by unicast always is, since the host has probably asked for it.
func (r *Resolver) mayHear(now time.Time, p *Peer, from verbs.Source, said arp.Message) bool {
	limits := r.peers.limits
	return p != nil && p.confirmed || limits.Confirmed(from.GID) || !from.Multicast && !said.Seeks.IsValid() ||
		limits.questions.take(now, questionBurst, questionEvery)
}

// Sent takes a sample of the host's IP packets.
func (r *Resolver) Sent(now time.Time, e *worker.Event) {
	if r.guests.Shared {
		r.guests.Sent(now, e.Header.Ethernet, e.Src)
	}
	if p := r.peers.Find(e.Header.Dst); p != nil && e.ToPeer {
		p.Confirm()
		r.sentTo(now, p, sample{e.Header.Src, e.Src, e.Dst})
	}
}

// Delivered takes a sample of the packets for stations.
func (r *Resolver) Delivered(now time.Time, e *worker.Event, ip packet.IP) {
	missing := r.guests.Delivered(now, e.Dst, e.Header, ip)
	if p := r.peers.Find(e.Header.Src); missing && p != nil && p.Resolved() {
		r.refer(now, p, e.Src, e.Dst)
	}
}
