//go:build ib

package ib

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
)

const broadcastGroup = "ff12:401b:ffff::ffff:ffff"

// One TCP connection lives through a restart of the SM, new LIDs and a flap, with no gratuitous ARP.
func TestSubnetChanges(t *testing.T) {
	for _, p := range []pairing{qp1AndConnectedKernel, andDatagramKernel, twoDaemons} {
		t.Run(p.name, func(t *testing.T) {
			s := newSubnet(t)
			d, peer := p.start(s)
			d.reach(peer.ip4, p.largest())
			cable, awaitTCP := s.capture(), d.trickle(peer)
			heals := func(change string) {
				t.Helper()
				start := time.Now()
				d.reach(peer.ip4, p.largest())
				awaitTCP()
				t.Logf("%s: ping and TCP are back after %v", change, time.Since(start).Round(100*time.Millisecond))
			}

			before := d.status()
			s.stopSM()
			heals("no SM")
			s.startSM()
			s.awaitJoinState(s.a, broadcastGroup, joinedFully)
			heals("SM restart")
			// A guest that pauses for long can cost a connection, but then its retries have run out.
			if was, is := before.Counters, d.status().Counters; is.Reconnects-was.Reconnects > is.RetryExceeded-was.RetryExceeded {
				t.Errorf("a working connection was replaced: from %+v to %+v", was, is)
			}

			s.moveLIDs(11, before.Subnet.SMLID)
			heals("our LID")
			s.moveLIDs(11, 12)
			heals("the peer's LID")
			if after := d.status(); after.Subnet.LID != 11 || after.Peers[0].LID != 12 {
				t.Errorf("the subnet is %+v, and the peer %+v", after.Subnet, after.Peers[0])
			}

			s.a.run("ibportstate -C hca0 -P 1 -D 0 1 disable")
			d.awaitNoCarrier("the port is not active: check the cable")
			s.a.run("ibportstate -C hca0 -P 1 -D 0 1 enable")
			await(t, func() error { return contains(s.b.run("cat %s/phys_state", port), "LinkUp") })
			s.sweep()
			d.awaitCarrier()
			heals("flap")

			// Address resolution needs the groups, which every change has made the ports join again.
			s.onBoth("ip neigh flush to 198.51.100.0/24")
			peer.reach(d.ip4, p.largest())
			peer.reach(d.ip6, p.largest())
			if after := d.status(); after.Address != before.Address || after.MAC != before.MAC || after.Peers[0].MAC != before.Peers[0].MAC {
				t.Errorf("an address has changed: from %+v to %+v", before, after)
			}
			announced := fmt.Sprintf("arp.src.proto_ipv4 == %v && arp.dst.proto_ipv4 == %[1]v || icmpv6.nd.na.flag.s == 0 && icmpv6.nd.na.target_address == %v", d.ip4, d.ip6)
			if all, unasked := cable.count("arp"), cable.count(announced); all == 0 || unasked > 0 {
				t.Errorf("%d ARP packets, and %d announcements", all, unasked)
			}
		})
	}
}

// Without ClientReregister, a port that keeps its LID gets no event at all from a new SM.
func TestSubnetChangesWithoutEvents(t *testing.T) {
	s := newCable(t)
	s.smConfig = "no_clients_rereg TRUE"
	s.startSM()
	a, b := s.a.daemon(""), s.b.daemon("--mode "+string(datapath.Datagram))
	b.reach(a.ip4, small)
	s.moveLIDs(11, b.status().Subnet.LID)
	b.reach(a.ip4, small)
	lab.Check(t, equal(b.status().Peers[0].LID, 11))
	s.awaitJoinState(s.b, broadcastGroup, joinedFully)
}

// trickle sends a block by TCP five times a second. The result waits for more of them to arrive.
func (i *iface) trickle(to *iface) (awaitMore func()) {
	i.t.Helper()
	receiver := to.start(`socat -u TCP-LISTEN:5002,reuseaddr - | perl -ne '$| = 1; print "."'`)
	sender := i.start(`perl -e '$| = 1; select undef, undef, undef, 0.2 while print "x" x 8000, "\n"' |
		socat -u - TCP:%v:5002,retry=1000,interval=0.1`, to.ip4)
	awaitMore = func() {
		i.t.Helper()
		from := len(receiver.Output())
		await(i.t, func() error {
			if sender.Ended() || receiver.Ended() {
				i.t.Fatal("the TCP connection has ended")
			}
			if len(receiver.Output()) < from+2 {
				return errors.New("TCP stands still")
			}
			return nil
		})
	}
	awaitMore()
	return awaitMore
}
