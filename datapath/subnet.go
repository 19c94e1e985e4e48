package datapath

import (
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// subnet is where a port's paths, groups and keys come from: on RoCE from rules,
// and on InfiniBand from the subnet's administrator. Messages on a connection
// never come here.
type subnet interface {
	// open makes an interface's UD QP, and serve sets about starting it.
	open(i *Interface) (verbs.UD, error)
	serve(i *Interface)
	// shut ends the interface's part in the subnet, and reports whether no job has its QP or its TAP. It is called until then.
	shut(now time.Time, i *Interface) bool
	// fullKey returns a P_Key with which the port can reach itself: that of the partition if possible.
	fullKey(partition verbs.PKey) (verbs.PKey, bool)
	// linkChanged follows news of an interface's TAP.
	linkChanged(i *Interface)
	// describe adds what the subnet knows to an interface's status.
	describe(i *Interface, s *Status)

	// unicast and multicast take a packet that fits a datagram.
	unicast(now time.Time, to *peer, m message)
	multicast(now time.Time, i *Interface, m message)
	// back returns the way to the sender of a MAD.
	back(from verbs.Source, pkey verbs.PKey) verbs.Path

	// add and remove are told when a peer gets its address, and when it is forgotten.
	add(p *peer)
	remove(p *peer)
	// heardAt says that the peer has sent from a LID.
	heardAt(now time.Time, p *peer, lid verbs.LID)
	// route sets the peer's path for a dial. If it cannot, it reports false and
	// pumps the peer when that may have changed.
	route(now time.Time, p *peer) bool
	// doubt says that packets on the peer's path have gone unanswered.
	doubt(now time.Time, p *peer)
	// settle completes the path that a REQ or a REP gave c, and then calls done, unless c has closed.
	settle(now time.Time, c *conn, done func(now time.Time, err error))

	// complete takes a completion that belongs to no connection or interface.
	complete(now time.Time, c *verbs.Completion)
	// turn, deadline and close are the subnet's part of the port's.
	turn(now time.Time)
	deadline() time.Time
	close(now time.Time)
	// flushMADs stands in for turn while the port closes, and returns how many groups are still to be left.
	flushMADs(now time.Time) int
}
