//go:build ib

package ib

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
)

// fullDatagram is the IP MTU of the default partition's broadcast group.
const fullDatagram = 2044

// pairing is a daemon on a, and either ib_ipoib or a second daemon on b.
type pairing struct {
	name      string
	flags     string
	kernel    datapath.Mode // of ib_ipoib, if that is the peer
	peerFlags string
	// sends and receives are the daemon's transports.
	sends, receives datapath.Transport
}

func (p pairing) start(s *subnet) (d *daemon, peer *iface) {
	s.t.Helper()
	d = s.a.daemon(p.flags)
	if p.kernel == "" {
		return d, s.b.daemon(p.peerFlags).iface
	}
	return d, s.b.kernel(p.kernel)
}

// largest is the largest packet that crosses in one piece.
func (p pairing) largest() int {
	if p.receives == datapath.RC {
		return large
	}
	return fullDatagram
}

var (
	qp1AndConnectedKernel = pairing{name: "QP 1 and a connected kernel", flags: "--cm qp1", kernel: datapath.Connected, sends: datapath.RC, receives: datapath.RC}
	andDatagramKernel     = pairing{name: "defaults and a datagram kernel", kernel: datapath.Datagram, sends: datapath.UD, receives: datapath.UD}
	twoDaemons            = pairing{name: "two daemons", sends: datapath.RC, receives: datapath.RC}
)

// The largest ping and a file cross each way, over IPv4 and IPv6, by the transport that both ends can use.
func TestTraffic(t *testing.T) {
	for _, p := range []pairing{
		qp1AndConnectedKernel,
		andDatagramKernel,
		twoDaemons,
		{name: "defaults and a connected kernel", kernel: datapath.Connected, sends: datapath.UD, receives: datapath.UD},
		// In datagram mode ib_ipoib makes no connection, but still offers and accepts them.
		{name: "QP 1 and a datagram kernel", flags: "--cm qp1", kernel: datapath.Datagram, sends: datapath.RC, receives: datapath.UD},
		{name: "daemons on QP 1 and in-band", flags: "--cm qp1", sends: datapath.RC, receives: datapath.RC},
	} {
		t.Run(p.name, func(t *testing.T) {
			d, peer := p.start(newSubnet(t))
			if p.sends == datapath.RC {
				await(t, func() error {
					d.reach(peer.ip4, p.largest())
					return equal(d.status().Peers[0].State, datapath.PeerConnected)
				})
			}
			for _, way := range [][2]*iface{{d.iface, peer}, {peer, d.iface}} {
				from, to := way[0], way[1]
				for _, addr := range []netip.Addr{to.ip4, to.ip6} {
					from.reach(addr, p.largest())
					from.send(to, addr)
				}
			}
			// Of two files each way, a few packets may be datagrams while a connection is made.
			carried := d.status().Traffic
			if most := uint64(bulk()) * 3 / 2; carried[p.sends].Sent.Bytes < most || carried[p.receives].Received.Bytes < most {
				t.Errorf("the files did not leave by %s and come by %s: %+v", p.sends, p.receives, carried)
			}
		})
	}
}

// tshark reads the daemon's side of a connection with ib_ipoib, which each end dials.
func TestHandshakeWithKernel(t *testing.T) {
	s := newSubnet(t)
	cable := s.capture()
	d, k := qp1AndConnectedKernel.start(s)
	d.reach(k.ip4, large)
	status := d.status()
	ours := fmt.Sprintf("infiniband.lrh.slid == %d && infiniband.cm.", uint16(status.Subnet.LID))
	lab.Check(t, equal(status.Peers[0].MTU, large))
	d.stop()
	for _, message := range []string{"req", "rtu.localcommid", "rep", "dreq.localcommid"} {
		if cable.count(ours+message) == 0 {
			t.Errorf("the daemon sent no %s", message)
		}
	}
	if rejected := cable.fields("infiniband.cm.rej.reason", "infiniband.lrh.slid", "infiniband.cm.rej.reason"); rejected != nil {
		t.Errorf("rejections, by LID and reason: %v", rejected)
	}
}
