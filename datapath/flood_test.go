package datapath

import (
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/subnet"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	wire "github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// carries requires that large packets pass each way between the hub and a node, after both their connections have broken.
func (c *crowd) carries(t *testing.T, n *node, whenBroken func()) {
	t.Helper()
	n.connection(c.hub).fail()
	c.hub.connection(n).fail()
	c.run(ms)
	whenBroken()
	n.send(c.hub, 1, 1, 30000)
	c.hub.send(n, 2, 1, 30000)
	c.run(10 * ms)
	if there, back := c.hub.take(), n.take(); !slices.Equal(there, []int{1}) || !slices.Equal(back, []int{2}) {
		t.Errorf("%v and %v have arrived: %+v", there, back, n.peer(c.hub))
	}
}

func crowdAround(t *testing.T, adjust func(*settings)) (*crowd, *node) {
	r := newRig(1)
	t.Cleanup(r.close)
	hub, old := r.add(adjust), r.add(adjust)
	r.meet(hub, old)
	r.both(t, hub, old, time.Second)
	hub.inbox, old.inbox = nil, nil
	return newCrowd(r, hub), old
}

func TestFloodOfRequestsThatAreNeverConfirmed(t *testing.T) {
	const halfOpen, flood = 256, 12000
	c, old := crowdAround(t, asIs)
	c.Filter = func(p underlay.Packet) bool { return c.byAddr[p.Dst] == nil }
	qps := c.hub.card.qps()
	c.admit(flood)
	if made, refused := c.hub.card.qps()-qps, c.hub.dropped(drop.PeerLimit); made != halfOpen || refused < flood-halfOpen {
		t.Errorf("%d QPs were made, and %d requests refused", made, refused)
	}
	c.carries(t, old, func() { c.admit(10) })
}

func TestFloodOfConnections(t *testing.T) {
	const excess = 100
	c, old := crowdAround(t, asIs)
	c.admit(neigh.MaxPeers - 1 + excess)
	in := len(slices.DeleteFunc(slices.Clone(c.visitors), func(v *visitor) bool { return v.out == nil }))
	if refused := c.hub.dropped(drop.PeerLimit); in != neigh.MaxPeers-1 || refused != excess {
		t.Errorf("%d got in, and %d were refused", in, refused)
	}
	// While the old peer has no connection, newcomers try every place in the table.
	c.carries(t, old, func() { c.admit(neigh.MaxPeers/evictionTries + 1) })
}

// inject has a datagram of the default partition come to one of n's QPs.
func (n *node) inject(from arp.Address, qpn verbs.QPN, qkey verbs.QKey, payload []byte) {
	h := wire.Header{Opcode: wire.UDSend, PKey: verbs.DefaultPKey, DestQPN: qpn, QKey: qkey, SrcQPN: from.QPN}
	data := slices.Concat(h.Append(nil, len(payload)), payload, make([]byte, wire.Pad(len(payload))))
	n.rig.Inject(n.rig.now, underlay.Packet{Src: from.GID.Addr(), Dst: n.underlay, Data: data})
}

// In datagram mode no connection shows that a peer is in use.
func TestFloodOfARPSendersSparesAPeerInUse(t *testing.T) {
	c, old := crowdAround(t, inDatagramMode)
	peers, was := c.hub.peers(), c.hub.peers().Find(old.mac)
	began, heard := c.now, c.hub.arpsHeard
	for n := range 3 * neigh.MaxPeers {
		from := arp.Address{QPN: verbs.QPN(2 + n), GID: verbs.GID{10: 0xff, 11: 0xff, 12: 198, 13: 18, 15: byte(n)}}
		request := make([]byte, arp.MaxRequestLen)
		_, size, _ := arp.Request(request, from, from.GID.Addr(), c.hub.ip)
		c.hub.inject(from, c.hub.ifc.address.QPN, subnet.QKey, tx.Append(nil, packet.ARP, request[:size]))
		if n%32 == 0 {
			c.step()
		}
	}
	c.run(ms)
	if n, counted := len(peers.All()), c.hub.dropped(drop.PeerLimit); n != neigh.MaxPeers || counted < 2*neigh.MaxPeers || peers.Find(old.mac) != was {
		t.Errorf("%d peers, %d counted, and the old one is %+v", n, counted, peers.Find(old.mac))
	}
	if got, most := c.hub.arpsHeard-heard, neigh.MaxPeers+1+int(c.now.Sub(began)/questionEvery); got > most {
		t.Errorf("the host was given %d requests, of at most %d", got, most)
	}
	delete(old.neighbors, c.hub.ip)
	if c.meet(old, c.hub); old.neighbors[c.hub.ip] != c.hub.mac {
		t.Error("the old peer's ARP is not answered")
	}
}
