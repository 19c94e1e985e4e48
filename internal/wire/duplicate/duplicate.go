// Package duplicate finds the multicast datagrams that come twice: a host that is
// listed as a peer, on a network that does carry multicast, gets each one both ways.
package duplicate

import (
	"hash/crc32"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// window is the longest that a datagram and its copy are apart.
const window = time.Second

// Filter remembers recent datagrams. It knows them by their contents, since a card
// shows no PSNs and cannot give its copies the same ones. The zero value is ready.
type Filter struct{ recent [64]bucket }

// bucket has room for several records, since a whole burst may come one way before any of it comes the other.
type bucket [16]record

type key struct {
	gid verbs.GID
	qpn verbs.QPN
	sum uint32
}

// record counts the equal datagrams that have come one way and not yet the other.
type record struct {
	key
	unicast bool
	count   int
	at      time.Time
}

// Repeats reports whether the same datagram has just come the other way.
func (f *Filter) Repeats(now time.Time, from verbs.Source, payload []byte, unicast bool) bool {
	k := key{from.GID, from.QPN, crc32.ChecksumIEEE(payload)}
	host := uint32(k.gid[14])<<8 | uint32(k.gid[15])
	r := f.recent[(k.sum+host+uint32(k.qpn))%uint32(len(f.recent))].find(k)
	switch {
	case r.key != k || r.count == 0 || now.Sub(r.at) >= window:
		*r = record{k, unicast, 1, now}
	case r.unicast == unicast:
		r.count, r.at = r.count+1, now
	default:
		r.count--
		return true
	}
	return false
}

// find returns the record of k, or else the one to replace: a free one, or the oldest.
func (b *bucket) find(k key) *record {
	spare := &b[0]
	for i := range b {
		switch r := &b[i]; {
		case r.key == k:
			return r
		case spare.count > 0 && (r.count == 0 || r.at.Before(spare.at)):
			spare = r
		}
	}
	return spare
}
