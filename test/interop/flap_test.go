//go:build interop

package interop

import (
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
)

// As its link goes down, rxe fails every QP: the connections', the datagram QP, and the kernel's QP 1.
func TestInterfaceOutlivesALinkFlap(t *testing.T) {
	guest := rig.Guest(t)
	// Only a new device has a QP 1 again.
	t.Cleanup(func() { guest.Run(t, "rdma link delete rxe0 && rdma link add rxe0 type rxe netdev eth0") })
	guest.Run(t, "echo 1 >/proc/sys/net/ipv6/conf/eth0/keep_addr_on_down")
	card, peer := onCard(t, guest, "--cm in-band"), onEngine(t, patient)
	peer.ping(card, datapath.MaxMTU)
	address := card.status().Address
	for range 2 {
		guest.Run(t, "ip link set eth0 down && sleep 1 && ip link set eth0 up")
		// So that broadcasts have to work again too, each way.
		peer.Run(t, "ip neigh flush dev ibcm0")
		peer.ping(card, datapath.MaxMTU)
		card.Run(t, "ip neigh flush dev ibcm0")
		card.ping(peer, datapath.MaxMTU)
	}
	card.sendFile(peer)
	peer.sendFile(card)
	contains(t, card.process.Output(), "the datagram QP has failed", "carrier is back")
	if s := card.status(); s.Address != address || !s.Carrier {
		t.Errorf("the address was %v and is %v, with carrier %v", address, s.Address, s.Carrier)
	}
}
