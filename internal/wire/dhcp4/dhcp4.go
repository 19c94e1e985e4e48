// Package dhcp4 lets DHCP clients that believe in Ethernet take leases on IPoIB (RFC 4390).
//
// The requests of the clients behind a TAP lose their MAC and gain a client identifier,
// and the replies to them are changed back. Servers and relays behind it are given the
// IPoIB form, as on the kernel's interface, and all else passes as it is.
package dhcp4

import (
	"bytes"
	"errors"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// maxPacket bounds the packets that are translated. It is a jumbo frame's MTU.
const maxPacket = 9000

// ErrMalformed means that a client's request is damaged, or too long to translate.
var ErrMalformed = errors.New("malformed DHCP request")

// Translator is the state of one interface. Its zero value is ready. It allocates
// only while its tables grow to their bounds.
type Translator struct {
	exchanges exchanges
	fragments fragments

	id, wireID, scratch []byte
}

// Concerns reports whether ip must go through a Translator, which takes no other
// packet: it is UDP to one of DHCP's ports, or a fragment that does not tell.
func Concerns(ip packet.IP) bool {
	if packet.Protocol(ip[9]) != packet.UDP || !ip.Is4() {
		return false
	}
	udp := ip[headerLen(ip):]
	return isLaterFragment(ip) || len(udp) >= udpHeaderLen && udp[2] == 0 && (udp[3] == serverPort || udp[3] == clientPort)
}

// IsMessage reports whether ip is, or begins, a packet for a client's or a server's port.
func IsMessage(ip packet.IP) bool { return Concerns(ip) && !isLaterFragment(ip) }

// ToFabric gives the packet in buf[:n], from the frame eth, its IPoIB form if it is a
// request of a client behind the TAP. It returns the new length.
func (t *Translator) ToFabric(link Link, eth packet.Ethernet, buf []byte, n int) (int, error) {
	ip := packet.IP(buf[:n])
	m, whole := find(ip)
	if !whole || m[atOp] != opRequest || !m.isEthernet() || m.relayed() {
		return n, nil
	}
	if m.chaddr() != eth.Src && !eth.Dst.IsMulticast() {
		return n, nil // a router passes it on, for a client elsewhere
	}
	if n > maxPacket || !intact(ip, m) {
		return n, ErrMalformed
	}
	kind, id, ok := m.read(t.id)
	t.id = id
	if !ok || len(id) > maxIDLen {
		return n, ErrMalformed
	}
	if kind == 0 {
		// BOOTP knows a client by its MAC alone, so that stays. Nothing on the link can send to it.
		m.setBroadcast(m.broadcast() || !m.hasAddress())
		seal(ip, m)
		return n, nil
	}

	t.wireID = link.identifier(t.wireID, m.chaddr(), id)
	out, wire := t.withID(ip, m, t.wireID)
	if len(out) > len(buf) {
		return n, ErrMalformed
	}
	e := t.exchanges.open(m.xid(), m.chaddr(), id)
	e.station, e.broadcast, e.wireID = eth.Src, m.broadcast(), append(e.wireID[:0], t.wireID...)
	wire.setClient(e.wireXID, htypeInfiniBand, nil)
	// RFC 4390 §2.2. Two types get no reply, and so have no flags (RFC 2131 table 5).
	wire.setBroadcast(!m.hasAddress() && kind != typeDecline && kind != typeRelease)
	seal(out, wire)
	return copy(buf, out), nil
}

// AnswersBroadcast reports whether ip, from the host, is a reply to a client on the link
// that asked by broadcast. Some servers send that to the MAC from which the request
// came, and ARP may never have told whose that is.
func (t *Translator) AnswersBroadcast(ip packet.IP) bool {
	m, _ := find(ip)
	return m != nil && m[atOp] == opReply && (toAll(ip) || t.exchanges.wasHeard(m.xid()))
}

// ToHost returns the Ethernet form of a reply to a client behind the TAP, and that
// client's MAC. It returns any other packet as it is, and never changes ip.
// The result is valid until the next call.
//
// The last fragment of such a reply, or of a broadcast request, becomes the whole.
// Those before it pass, and the host lets them expire.
func (t *Translator) ToHost(ip packet.IP) (packet.IP, packet.MAC) {
	if isLaterFragment(ip) {
		if whole := t.fragments.add(ip); whole != nil {
			return t.ToHost(whole)
		}
		return ip, packet.MAC{}
	}
	m, whole := find(ip)
	var e *exchange
	switch {
	case m == nil:
		return ip, packet.MAC{}
	case m[atOp] == opRequest && toAll(ip) && !m.relayed():
		t.exchanges.hear(m.xid())
	case m[atOp] == opReply && m[atHtype] == htypeInfiniBand:
		e = t.exchanges.find(m.xid())
		if e == nil {
			return ip, packet.MAC{}
		}
	default:
		return ip, packet.MAC{}
	}
	if !whole {
		t.fragments.begin(ip)
	} else if e != nil {
		return t.restore(ip, m, e)
	}
	return ip, packet.MAC{}
}

// restore gives a reply what its request lost. One that is damaged, or names
// another client, keeps the form that Ethernet clients ignore.
func (t *Translator) restore(ip packet.IP, m message, e *exchange) (packet.IP, packet.MAC) {
	if len(ip) > maxPacket || !intact(ip, m) {
		return ip, packet.MAC{}
	}
	_, id, ok := m.read(t.id)
	t.id = id
	if !ok || len(id) > 0 && !bytes.Equal(id, e.wireID) {
		return ip, packet.MAC{}
	}
	if len(id) > 0 {
		id = e.id
	}
	ip, m = t.withID(ip, m, id)
	m.setClient(e.xid, htypeEthernet, e.chaddr[:])
	m.setBroadcast(e.broadcast)
	seal(ip, m)
	return ip, e.station
}

// withID copies ip to the scratch buffer, with id in place of the identifier that was
// last read from its message m. The copy is still to be sealed.
func (t *Translator) withID(ip packet.IP, m message, id []byte) (packet.IP, message) {
	at := len(ip) - len(m)
	if bytes.Equal(id, t.id) {
		t.scratch = append(t.scratch[:0], ip...)
	} else {
		t.scratch = m.appendWithID(append(t.scratch[:0], ip[:at]...), id)
	}
	return t.scratch, t.scratch[at:]
}

// toAll reports whether ip is for 255.255.255.255, which no router passes on.
func toAll(ip packet.IP) bool { return be.Uint32(ip[16:]) == 1<<32-1 }
