package dhcp4

import (
	"bytes"
	"slices"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const (
	maxExchanges = 1024
	maxHeard     = 256
)

// exchange is what a client's request lost on its way to the wire, and its replies get back.
type exchange struct {
	wireXID uint32 // no other exchange has it
	used    uint64

	xid       uint32
	chaddr    packet.MAC
	station   packet.MAC // where the request's frame came from
	broadcast bool
	id        []byte // as the client sent it
	wireID    []byte
}

// exchanges finds clients by transaction ID, which is all that a reply is sure to
// have: echoing the identifier came late (RFC 6842), and not to every server.
type exchanges struct {
	all   []exchange
	clock uint64 // counts requests

	// heard holds the IDs of the latest requests that other hosts broadcast.
	heard     []uint32
	nextHeard int
}

// open returns the exchange that a request belongs to. A new one takes the place of
// the one longest unused if it must, and keeps its client's ID unless that is taken.
func (t *exchanges) open(xid uint32, chaddr packet.MAC, id []byte) *exchange {
	t.clock++
	oldest := 0
	for i := range t.all {
		e := &t.all[i]
		if e.xid == xid && e.chaddr == chaddr && bytes.Equal(e.id, id) {
			e.used = t.clock
			return e
		}
		if e.used < t.all[oldest].used {
			oldest = i
		}
	}
	// Clients that clash step away by strides of their own, so as not to clash again
	// on another host. An odd stride reaches every ID.
	wire := xid
	for t.find(wire) != nil || t.wasHeard(wire) {
		wire += be.Uint32(chaddr[2:])<<1 | 1
	}
	if len(t.all) < maxExchanges {
		oldest = len(t.all)
		t.all = append(t.all, exchange{})
	}
	e := &t.all[oldest]
	e.wireXID, e.used, e.xid, e.chaddr, e.id = wire, t.clock, xid, chaddr, append(e.id[:0], id...)
	return e
}

func (t *exchanges) find(wireXID uint32) *exchange {
	for i := range t.all {
		if t.all[i].wireXID == wireXID {
			return &t.all[i]
		}
	}
	return nil
}

func (t *exchanges) hear(xid uint32) {
	switch {
	case t.wasHeard(xid):
	case len(t.heard) < maxHeard:
		t.heard = append(t.heard, xid)
	default:
		t.heard[t.nextHeard] = xid
		t.nextHeard = (t.nextHeard + 1) % maxHeard
	}
}

func (t *exchanges) wasHeard(xid uint32) bool { return slices.Contains(t.heard, xid) }
