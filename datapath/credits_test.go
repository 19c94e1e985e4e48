package datapath

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/credit"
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

// countSends counts the RC messages that n begins.
func (r *rig) countSends(n *node) *int {
	const sendFirst, sendOnly = 0, 4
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
