package datapath

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

func smallFloor(s *settings) { s.SRQ.Size, s.slow = 32, true }

func TestNoTrafficFindsAStalledReceiverEmpty(t *testing.T) {
	for _, size := range []int{40, 200, 9000, MaxMTU} {
		t.Run(fmt.Sprint(size, " bytes"), func(t *testing.T) {
			r, a, b := pair(t, workers(2), smallFloor)
			r.until(t, a, b)
			for stall := range 4 {
				b.take()
				a.send(b, 0, 300, size)
				r.run(time.Duration(stall) * 100 * time.Microsecond) // at rest, and with grants growing
				b.frozen = true
				a.send(b, 300, 300, size)
				r.run(400 * ms)
				b.frozen = false
				r.run(100 * ms)
				expect(t, b, series(0, 600))
			}
			unharmed(t, a, b)
			if p := a.peer(b); !p.Outbound.Credits || !b.peer(a).Inbound.Credits {
				t.Errorf("the status does not show credits: %+v", p)
			}
		})
	}
}

func TestAPeerWithoutCreditsGetsTheFloorBeforeItIsAnswered(t *testing.T) {
	r, a, b := pair(t, classless, slowSetup)
	var posted []int
	b.tap.written = func(int, *tuntap.Header, []byte) { posted = append(posted, sizeOfPosted(b)) }
	a.send(b, 0, 1, 9000)
	r.run(50 * ms)
	if len(posted) != 1 || posted[0] < srq.DefaultSize-1 || b.peer(a).Inbound.Credits {
		t.Errorf("its first message found %v buffers; %+v", posted, b.peer(a).Inbound)
	}
}

func sizeOfPosted(n *node) int { return n.ifc.team.Links()[0].Stats().SRQ.Posted }

const sendFirst, sendOnly = 0, 4

// countSends counts the RC messages that n begins.
func (r *rig) countSends(n *node) *int {
	count := 0
	r.Filter = func(p underlay.Packet) bool {
		if p.Src == n.underlay && (p.Data[0] == sendFirst || p.Data[0] == sendOnly) {
			count++
		}
		return true
	}
	return &count
}

func TestWhatWaitsIsPackedAndNothingWaitsForThat(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	b.take()
	messages := r.countSends(a)
	a.send(b, 0, 1, 52)
	r.run(r.Delay)
	expect(t, b, series(0, 1))
	a.send(b, 0, 10*tx.MaxPacked, 52)
	r.run(10 * ms)
	expect(t, b, series(0, 10*tx.MaxPacked))
	if *messages != 1+10 {
		t.Errorf("%d messages", *messages)
	}
}

func TestPackedPacketsOutliveTheirQP(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	b.take()
	r.Filter = func(underlay.Packet) bool { return false }
	a.send(b, 0, 20, 100)
	r.run(ms)
	r.Filter = nil
	a.connection(b).fail() // so they go back to the queue, and some leave as datagrams
	r.run(100 * ms)
	expect(t, b, series(0, 20))
}

func TestASparseFlowDoesNotWaitForAGrant(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	b.frozen = true
	a.send(b, 0, 100, MaxMTU)
	r.run(10 * ms)
	messages := r.countSends(a)
	a.sendIP(b.mac, a.flowPacket(b.ip, 1, 0, 100))
	r.run(ms)
	if *messages != 1 || a.peer(b).Queued == 0 {
		t.Errorf("%d messages, with %+v", *messages, a.peer(b))
	}
}

// The receiver's card has acknowledged all that was sent, so no timeout will ever tell the sender.
func TestASenderWithoutCreditsFindsARestartedPeer(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	b.frozen = true
	a.send(b, 0, 100, MaxMTU)
	r.run(100 * ms)
	b.kill()
	b.frozen = false
	b.start(0)
	r.run(credit.Patience)
	if why := a.peer(b).LastError; !arrives(r, a, b) || !strings.Contains(why, "no credits") {
		t.Errorf("%+v", a.peer(b))
	}
}

func TestAStallDoesNotLengthenTheWaitForAGrant(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	r.run(100 * ms)
	a.send(b, 0, 1, 9000)
	a.turn()
	r.now = r.now.Add(10 * time.Second)
	b.frozen = true
	a.send(b, 0, 100, MaxMTU)
	r.run(100*ms + credit.Patience)
	if why := a.peer(b).LastError; !strings.Contains(why, "no credits") {
		t.Errorf("%+v", a.peer(b))
	}
}

func TestAPeerThatBreaksTheRulesLosesOnlyItsOwnConnection(t *testing.T) {
	ip := tx.Append(nil, packet.IPv4, (&stack{ip: guestIP(1)}).datagram(guestIP(2), 0, 40, 0))
	grant := []byte{0x88, 0xb6, 0, 0, 0, 0, 0, 1}
	for name, c := range map[string]struct {
		dialled  bool // the QP that it sends on
		messages [][]byte
		counted  drop.Reason
	}{
		"beyond its credits":    {true, slices.Repeat([][]byte{ip}, 4*credit.Initial), drop.BadCredit},
		"returns too many":      {true, [][]byte{{0x88, 0xb6, 0, 0, 0, 0, 1, 0}}, drop.BadCredit},
		"grants too many":       {false, [][]byte{{0x88, 0xb6, 0, 0, 0, 1, 0, 0}}, drop.BadCredit},
		"grants too often":      {false, [][]byte{grant, grant, grant}, drop.BadCredit},
		"data for a grant":      {false, [][]byte{ip}, drop.BadCredit},
		"a pack with a bad end": {true, [][]byte{append([]byte{8, 0, 0, 41}, ip[4:]...)}, drop.BadMessage},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(1)
			defer r.close()
			host, good, bad := r.add(), r.add(), r.add()
			for _, n := range []*node{good, bad} {
				r.meet(n, host)
				r.until(t, n, host)
				r.until(t, host, n)
			}
			host.take()
			bad.frozen = true // its daemon knows nothing of these
			for _, m := range c.messages {
				must(0, bad.connections(host, c.dialled)[0].PostSend(0, verbs.Buffer{Data: bytes.Clone(m)}))
			}
			r.run(ms)
			if len(host.inbox) > credit.Initial || host.dropped(c.counted) == 0 {
				t.Errorf("%d packets came; %v", len(host.inbox), host.status().Drops)
			}
			if lost := len(host.connections(bad, !c.dialled)) == 0; lost != (c.counted == drop.BadCredit) {
				t.Errorf("the connection was ended: %t", lost)
			}
			host.take()
			good.send(host, 0, 100, MaxMTU)
			r.run(50 * ms)
			expect(t, host, series(0, 100))
			unharmed(t, good, host)
		})
	}
}

func TestALostGrantIsSoonSentAgain(t *testing.T) {
	for _, port := range []verbs.Timeout{0, 19} { // the second is rxe's, of 2.1 s
		r, a, b := pair(t, asIs, func(s *settings) { s.portAckTimeout = port })
		a.send(b, 0, 1, 100) // as a datagram, so the connection has carried nothing
		r.run(time.Second)
		lost := false
		r.Filter = func(p underlay.Packet) bool {
			first := !lost && p.Src == b.underlay && p.Data[0] == sendOnly
			lost = lost || first
			return !first
		}
		a.send(b, 1, 100, MaxMTU)
		r.run(max(20*ms, min(port.Duration(), 200*ms)))
		expect(t, b, series(0, 101))
		if !lost {
			t.Error("no grant was lost")
		}
	}
}

func TestAGrantCrossesALongPath(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.Delay = 150 * ms
	for n := range 20 {
		a.send(b, n, 1, 9000)
		r.run(200 * ms)
	}
	r.run(time.Second)
	expect(t, b, series(0, 20))
	unharmed(t, a, b)
	if c := b.status().Counters; c.RetryExceeded > 0 {
		t.Errorf("the receiver has %+v", c)
	}
}

func TestSegmentsThatAreCutHereArePacked(t *testing.T) {
	r, a, b := pair(t, asIs, noOffload)
	r.until(t, a, b)
	b.inbox, a.tap.leaves = nil, cutInto1000
	messages, sender := r.countSends(a), scripted(a, b)
	for range 20 {
		sender.segment(layers.TCP{}, 60000)
	}
	r.run(50 * ms)
	if len(b.inbox) != 1200 || *messages > 1200/8 {
		t.Errorf("%d segments in %d messages", len(b.inbox), *messages)
	}
}

func TestAFloodShutsOutNoOtherClass(t *testing.T) {
	r, a, b := pair(t, workers(1), workers(4))
	a.sendFlows(b, 0, 9000)
	r.run(100 * ms)
	a.sendFlows(b, 0, 9000)
	r.run(100 * ms)
	r.Link(b.underlay).Ingress = netsim.Bottleneck{Rate: 100e6 / 8, Queue: 256 << 10}
	b.inbox = nil
	for range 2 * peerQueue {
		a.sendIP(b.mac, a.flowPacket(b.ip, 0, 0, 1400))
	}
	a.sendFlows(b, 0, 100)
	r.run(time.Second)
	if small := slices.DeleteFunc(b.inbox, func(p packet.IP) bool { return flowOf(p) == 0 }); len(small) != manyFlows-1 {
		t.Errorf("%d of the other flows have come through", len(small))
	}
}

func TestCreditsComeBackFromAnIdleOrDeadSender(t *testing.T) {
	for _, dead := range []bool{false, true} {
		r, a, b := pair(t, asIs, asIs)
		r.Delay = 2 * ms
		a.send(b, 0, 700, 40000)
		r.run(70 * ms)
		if granted := b.status().SRQ.Granted; granted < 2*credit.KeepBusy {
			t.Fatalf("only %d were granted", granted)
		}
		r.Filter = func(p underlay.Packet) bool { return !dead || p.Src != a.underlay }
		r.run(10 * time.Second)
		if q, kept := b.status().SRQ, len(b.connections(a, false)) == 1; q.Granted != 0 || kept == dead {
			t.Errorf("dead is %t, and kept %t: %+v", dead, kept, q)
		}
	}
}

func TestAnOpenWindowIsGrantedItsFirstBurst(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	r.until(t, a, b)
	r.until(t, b, a)
	sender, receiver := r.handshake(a, b)
	r.run(10 * time.Second)
	receiver.announce(1 << 20)
	r.run(ms)
	b.frozen = true
	sender.write(20)
	r.run(10 * ms)
	const burst = 10 // of which the last is kept for a sparse flow
	if left := a.peer(b).Queued; left != 20-(burst-1) {
		t.Errorf("%d segments of 20 wait", left)
	}
}
