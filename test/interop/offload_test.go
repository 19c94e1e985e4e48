//go:build interop

package interop

import (
	"net/netip"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

// The guest's Linux segments UDP for a TAP but knows no tunnels, so each side must do what the other's kernel would refuse.
func TestOffloadsBetweenTwoKernels(t *testing.T) {
	guest := rig.Guest(t)
	card, engine := onCard(t, guest, ""), onEngine(t, patient)
	card.ping(engine, datapath.MaxMTU)
	card.connected(engine)
	engine.connected(card)
	inner := func(n *node) netip.Addr { return netip.AddrFrom4([4]byte{203, 0, 113, n.ip.As4()[3]}) }
	ways := [][2]*node{{card, engine}, {engine, card}}
	guest.Run(t, "modprobe vxlan")
	for _, way := range ways {
		n, other := way[0], way[1]
		n.Run(t, "ip link add vx0 up mtu 1450 type vxlan id 1 dstport 4789 remote %v udpcsum && ip addr add %v/24 dev vx0", other.ip, inner(n))
		t.Cleanup(func() { n.Run(t, "ip link del vx0") })
	}
	for _, way := range ways {
		from, to := way[0], way[1]
		from.SendFile(t, to.Machine, inner(to), 2<<20)
		for _, addr := range []netip.Addr{to.ip, inner(to)} {
			from.sendSegmented(to, addr)
		}
		if drops := to.status().Drops; drops["host_refused"]+drops["bad_message"]+drops["bad_frame"] != 0 {
			t.Errorf("%v has dropped %v", to.ip, drops)
		}
	}
}

// sendSegmented requires that one send with UDP_SEGMENT reaches a socket as its 20 datagrams.
func (n *node) sendSegmented(to *node, addr netip.Addr) {
	const udpSegment = "17:103" // SOL_UDP, UDP_SEGMENT
	t := n.t
	t.Helper()
	receiver := to.Start(t, "socat -d -d -b 1000 -u UDP-RECV:5002,readbytes=20000 - | wc -c")
	receiver.Await(t, rig.Patience, "starting data transfer")
	n.Run(t, "socat -b 20000 -u OPEN:/dev/zero,readbytes=20000 UDP:%v:5002,setsockopt-int=%s:1000", addr, udpSegment)
	lab.Check(t, equal(number(t, `(?m)^(\d+)$`, rig.Finish(t, receiver)), 20000))
}
