// Package relay lets a RoCE card share multicast with a list of hosts.
//
// The embedded engine sends such hosts a unicast copy, to QPN 0xffffff. A card
// drops that, and its own QPN is not known before the first broadcast has
// arrived. So a daemon on a card sends and receives copies through the kernel's
// UDP, on a port that the card leaves alone.
//
// A sender cannot tell which kind a host is. About once a second a copy goes to both
// ports and asks for an answer, which only a card's daemon gives. That copy
// arrives whatever either side remembers, so a restart needs no care.
package relay

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"syscall"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/duplicate"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// CardPort is where a daemon on a card takes copies. It is above Linux's ephemeral ports.
const CardPort = 61791

const (
	// askEvery is a little under the second between two ARP requests.
	askEvery = 900 * time.Millisecond
	// maxUnanswered is how many questions in a row a host ignores before it is taken for no card.
	maxUnanswered = 3
)

// Socket is the UDP socket of a port's relays. On a card it has CardPort.
type Socket interface {
	Self() netip.AddrPort
	Send(to netip.AddrPort, class roce.Class, packet []byte) error
}

// Config describes an interface.
type Config struct {
	Socket Socket
	// Card is false on the embedded engine, which exchanges copies on the RoCEv2 port by itself.
	Card  bool
	QPN   verbs.QPN
	PKey  verbs.PKey
	QKey  verbs.QKey
	Hosts []netip.Addr
	Drops *drop.Counts
	// Class returns that of its packets, which can change.
	Class func() roce.Class
}

// Relay is the relay of one interface, for one goroutine.
type Relay struct {
	config Config
	hosts  map[netip.Addr]*host
	seen   duplicate.Filter
	icrc   roce.ICRC
	packet []byte
}

type host struct {
	askAt      time.Time
	unanswered int
}

// New returns a relay that knows nothing of its hosts yet.
func New(c Config) *Relay {
	r := &Relay{config: c, hosts: map[netip.Addr]*host{}}
	for _, addr := range c.Hosts {
		r.hosts[addr] = &host{}
	}
	return r
}

// Send gives each host a copy of a multicast message.
func (r *Relay) Send(now time.Time, message []byte) {
	for addr, h := range r.hosts {
		ask := !now.Before(h.askAt)
		if ask {
			h.askAt, h.unanswered = now.Add(askEvery), min(h.unanswered+1, maxUnanswered)
		}
		if ask || h.unanswered < maxUnanswered {
			r.send(netip.AddrPortFrom(addr, CardPort), message, ask)
		}
		if r.config.Card && h.unanswered > 0 {
			r.send(netip.AddrPortFrom(addr, roce.UDPPort), message, false)
		}
	}
}

func (r *Relay) send(to netip.AddrPort, message []byte, ask bool) {
	c := &r.config
	h := roce.Header{Opcode: roce.UDSend, MigReq: true, AckReq: ask, PKey: c.PKey, DestQPN: verbs.MulticastQPN, QKey: c.QKey, SrcQPN: c.QPN}
	headers := h.Append(r.packet[:0], len(message))
	r.icrc.SetFlow(c.Socket.Self(), to)
	icrc := r.icrc.Sum(0, headers, message)
	r.packet = append(append(headers, message...), "\x00\x00\x00"[:roce.Pad(len(message))]...)
	r.packet = binary.LittleEndian.AppendUint32(r.packet, icrc)
	switch err := c.Socket.Send(to, c.Class(), r.packet); {
	case errors.Is(err, syscall.EHOSTUNREACH):
		c.Drops[drop.HostUnreachable]++
	case err != nil:
		c.Drops[drop.SendFailed]++
	}
}

// Partition returns the P_Key that a packet claims, which tells whose it is.
func Partition(packet []byte) verbs.PKey {
	if len(packet) < roce.BTHLen {
		return 0
	}
	return verbs.PKey(binary.BigEndian.Uint16(packet[2:]))
}

// Receive takes a packet from the socket. It returns the multicast message in it, if there is one to deliver.
func (r *Relay) Receive(now time.Time, from netip.AddrPort, packet []byte) (source verbs.Source, message []byte) {
	sender := r.hosts[from.Addr()]
	if sender == nil {
		r.config.Drops[drop.NotAllowed]++
		return source, nil
	}
	var h roce.Header
	message, fault, ok := r.parse(&h, from, packet)
	switch {
	case !ok:
		r.config.Drops[fault]++
		return source, nil
	case len(message) == 0:
		sender.unanswered = 0
		return source, nil
	case !r.config.Card:
		r.config.Drops[drop.UnknownQP]++
		return source, nil
	case h.AckReq:
		r.send(from, nil, false)
	}
	source = verbs.Source{GID: verbs.GIDFromAddr(from.Addr()), QPN: h.SrcQPN, Multicast: true}
	if r.seen.Repeats(now, source, message, true) {
		return source, nil
	}
	return source, message
}

// parse makes the checks that a card would have made.
func (r *Relay) parse(h *roce.Header, from netip.AddrPort, packet []byte) (message []byte, fault drop.Reason, ok bool) {
	if len(packet) < roce.BTHLen+roce.ICRCLen || len(packet) > roce.MaxPacketLen {
		return nil, drop.Malformed, false
	}
	r.icrc.SetFlow(from, r.config.Socket.Self())
	if _, intact := r.icrc.Check(packet); !intact {
		return nil, drop.BadICRC, false
	}
	message, err := h.Parse(packet[:len(packet)-roce.ICRCLen])
	switch {
	case err != nil || len(message) > verbs.MTU4096.Bytes():
		return nil, drop.Malformed, false
	case h.Opcode != roce.UDSend:
		return nil, drop.BadOpcode, false
	case h.DestQPN != verbs.MulticastQPN:
		return nil, drop.UnknownQP, false
	case !r.config.PKey.Admits(h.PKey):
		return nil, drop.BadPKey, false
	case h.QKey != r.config.QKey:
		return nil, drop.BadQKey, false
	}
	return message, 0, true
}

// Repeats reports whether a datagram that the card has received is one whose copy came first.
func (r *Relay) Repeats(now time.Time, from verbs.Source, message []byte) bool {
	return r.config.Card && from.Multicast && r.hosts[from.GID.Addr()] != nil && r.seen.Repeats(now, from, message, false)
}
