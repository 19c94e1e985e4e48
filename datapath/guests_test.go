package datapath

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/subnet"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
)

// simBridge stands between a daemon and several stacks, its host's among them.
type simBridge struct {
	*stack
	guests  []*stack
	written []frame
}

// bridged puts a bridge under the node's daemon.
func (n *node) bridged() *simBridge {
	b := &simBridge{stack: &n.stack}
	n.tap.write = b.Write
	n.setMaster("br0")
	return b
}

func (n *node) setMaster(name string) {
	link := n.ifc.link.state
	n.master, link.Master, link.MAC = name, name, n.mac
	n.ifc.SetLink(link)
}

func guestIP(id int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(id >> 8), byte(id)}) }

func guestMAC(id int) packet.MAC { return packet.MAC{0x52, 0x54, 0, 0, byte(id >> 8), byte(id)} }

func (b *simBridge) add(id int) *stack {
	g := &stack{ip: guestIP(id), mac: guestMAC(id), neighbors: map[netip.Addr]packet.MAC{}}
	b.guests = append(b.guests, g)
	return g
}

func (b *simBridge) Write(h *tuntap.Header, payload []byte) error {
	f := frame{Ethernet: h.Ethernet, payload: bytes.Clone(payload)}
	b.written = append(b.written, f)
	b.switchFrame(nil, f)
	b.forward()
	return nil
}

// switchFrame reports whether the frame was for one of the stacks alone.
func (b *simBridge) switchFrame(from *stack, f frame) (placed bool) {
	for _, s := range append(slices.Clip(b.guests), b.stack) {
		if s != from && (s.mac == f.Dst || f.Dst.IsMulticast()) {
			if said := arp.Describe(f.Type, f.payload); s.neighbors[said.Claims] != (packet.MAC{}) {
				s.neighbors[said.Claims] = said.At // as RFC 826 has it, whoever is asked
			}
			placed = s.mac == f.Dst
			_ = s.Write(&tuntap.Header{Ethernet: f.Ethernet}, f.payload)
		}
	}
	return placed
}

// forward moves what the guests have sent. The host's outbox is the TAP's queue.
func (b *simBridge) forward() {
	for _, g := range b.guests {
		for len(g.outbox) > 0 {
			f := g.outbox[0]
			if g.outbox = g.outbox[1:]; !b.switchFrame(g, f) {
				b.outbox = append(b.outbox, f)
			}
		}
	}
}

func (s *stack) sendTo(ip netip.Addr, serial int) {
	if mac, ok := s.neighbors[ip]; ok {
		s.sendIP(mac, s.datagram(ip, uint32(serial), 100, 0))
	} else {
		s.sendARP(arpRequest, packet.Broadcast, ip)
	}
}

// Whatever becomes of guests and daemons, a host that keeps sending finds each guest,
// though it never checks its own entries, and the tables end up true.
func TestGuestsAreFoundAfterAnyHistory(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := newRig(rapid.Uint64().Draw(t, "seed"))
		defer r.close()
		hosts, sender := []*node{r.add(), r.add()}, r.add()
		bridges := []*simBridge{hosts[0].bridged(), hosts[1].bridged()}
		guests, at := []*stack{bridges[0].add(1), bridges[0].add(2), bridges[1].add(3)}, []int{0, 0, 1}
		run := func(d time.Duration) {
			bridges[0].forward()
			bridges[1].forward()
			r.run(d)
		}
		found := func() {
			for n, g := range guests {
				g.inbox = nil
				for began := r.now; !slices.ContainsFunc(g.inbox, func(p packet.IP) bool { return p.Dst() == g.ip }); run(100 * ms) {
					if sender.sendTo(g.ip, 0); r.now.Sub(began) > 10*time.Second {
						t.Fatalf("%v is lost behind host %d", g.ip, at[n])
					}
				}
			}
		}
		found()
		for step := range rapid.IntRange(1, 8).Draw(t, "steps") {
			n := rapid.IntRange(0, 2).Draw(t, "guest")
			switch g, b := guests[n], bridges[at[n]]; rapid.SampledFrom([]string{"move", "new MAC", "restart", "wait", "forward"}).Draw(t, "event") {
			case "move":
				b.guests, at[n] = slices.DeleteFunc(b.guests, func(s *stack) bool { return s == g }), 1-at[n]
				bridges[at[n]].guests = append(bridges[at[n]].guests, g)
			case "new MAC":
				g.mac = guestMAC(100 + step)
			case "restart":
				hosts[at[n]].kill()
				hosts[at[n]].start(0)
				hosts[at[n]].tap.write = b.Write
			case "wait":
				run(rapid.SampledFrom([]time.Duration{time.Second, 2 * neigh.PeerLife}).Draw(t, "for"))
			case "forward": // in the name of another guest, or of a stranger
				forger := stack{ip: guestIP(rapid.IntRange(1, 5).Draw(t, "source"))}
				g.sendIP(sender.mac, forger.datagram(sender.ip, 0, 100, 0))
			}
			if rapid.Bool().Draw(t, "announce") {
				guests[n].sendARP(arpRequest, packet.Broadcast, guests[n].ip)
			}
			run(10 * ms)
			found()
		}
		for n, h := range hosts {
			for _, s := range h.status().Guests {
				if g := slices.IndexFunc(guests, func(g *stack) bool { return g.ip == s.IP }); g < 0 || at[g] != n || guests[g].mac != s.MAC {
					t.Fatalf("host %d lists %v", n, s)
				}
			}
		}
	})
}

func TestFloodSparesGuestsInUse(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	br := a.bridged()
	busy, guests := br.add(1), a.ifc.link.guests
	for id := 2; id < 3*bridge.MaxGuests; id++ {
		s := stack{ip: guestIP(id), mac: guestMAC(id)}
		s.sendARP(arpRequest, packet.Broadcast, s.ip)
		if a.outbox = append(a.outbox, s.outbox...); id%100 == 2 {
			b.sendTo(busy.ip, id)
			r.run(ms)
			b.sendTo(busy.ip, id)
			r.run(ms)
			if !guests.Has(busy.ip) || len(busy.take()) == 0 {
				t.Fatalf("the guest is out after %d others", id)
			}
		}
	}
	r.run(ms)
	if n, out := sizeOf(guests, "byIP"), a.dropped(drop.GuestLimit); n != bridge.MaxGuests || out < 2*bridge.MaxGuests-2 {
		t.Errorf("%d guests are in, and %d were counted out", n, out)
	}
	if n := len(b.peer(a).IPs); n != maxClaims || sizeOf(b.peers(), "owners") != n {
		t.Errorf("the peer keeps %d claims, and %d owners", n, sizeOf(b.peers(), "owners"))
	}

	for _, ip := range guests.Addresses() {
		guests.Sent(r.now, packet.Ethernet{Src: guests.MACOf(ip)}, ip)
	}
	late := br.add(4 * bridge.MaxGuests)
	for range 3 {
		b.sendTo(late.ip, 7)
		r.run(ms)
	}
	if guests.Has(late.ip) || !slices.Contains(late.take(), 7) {
		t.Error("a guest for which there is no room should stay out, and be reached as a gateway is")
	}
}

func TestBridgeFloodsMakeFewPeersAndRequests(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	br := a.bridged()
	g := br.add(1)
	g.sendARP(arpRequest, packet.Broadcast, b.ip)
	heard := b.arpsHeard
	for id := range 5000 {
		g.sendIP(guestMAC(2+id), g.datagram(guestIP(2+id), 0, 100, 0))
		br.forward()
		if r.run(200 * time.Microsecond); len(a.peers().All()) > 1+maxUnresolved {
			t.Fatalf("%d peers", len(a.peers().All()))
		}
	}
	if n := b.arpsHeard - heard; n > 3*paceSlots {
		t.Errorf("%d requests in a second", n)
	}
	g.sendTo(b.ip, 9)
	br.forward()
	r.run(10 * ms)
	expect(t, b, []int{9})
}

func TestGuestFindsAGatewayThatWasForgotten(t *testing.T) {
	r, a, b := pair(t, asIs, asIs)
	br := a.bridged()
	g := br.add(1)
	clear(a.neighbors)
	g.sendARP(arpRequest, packet.Broadcast, b.ip)
	br.forward()
	r.run(2 * neigh.PeerLife)
	g.sendIP(g.neighbors[b.ip], g.datagram(netip.MustParseAddr("203.0.113.1"), 5, 100, 0))
	br.forward()
	r.run(10 * ms)
	expect(t, b, []int{5})
}

// A guest's sockets are in another namespace or kernel, so no census lists them.
func TestCensusSparesGuestsFlows(t *testing.T) {
	const window = 8 << 20
	r, a, b := pair(t, classless, asIs)
	b.setMaster("br0")
	b.mac, b.ip = guestMAC(1), guestIP(1)
	r.meet(a, b)
	_, rx := r.handshake(a, b)
	rx.announce(window)
	for range 3 {
		r.run(time.Second)
		must(0, b.ifc.ApplyCensus(r.now, nil, func(srq.Socket) bool { return true }))
		if s := b.status(); len(s.Guests) != 1 || s.SRQ.OpenWindowBytes != window || s.SRQ.Target < srq.DefaultSize+window/segmentSize {
			t.Fatalf("guests %v, and %+v", s.Guests, s.SRQ)
		}
	}
}

func TestGuestsGroupsAreJoinedWithinABound(t *testing.T) {
	r, a, _ := subnetPair(t, asIs)
	br, link := a.bridged(), a.ifc.link.state
	link.Up = true
	a.ifc.SetLink(link)
	g := br.add(1)
	report := func(kind byte, group netip.Addr) {
		p := g.datagram(group, 0, 28, 0)
		p[9], p[20] = 2, kind
		copy(p[24:], group.AsSlice())
		g.sendIP(packet.MulticastMAC(group), p)
		br.forward()
	}
	joined := func(group netip.Addr) bool {
		return a.card.ud(a.ifc.address.QPN).attached[arp.MGID(r.subnet.broadcast.MGID, group)]
	}
	const join, leave = 0x16, 0x17
	kept, left := netip.MustParseAddr("239.1.1.1"), netip.MustParseAddr("239.1.1.2")
	report(join, kept)
	report(join, left)
	if r.run(2 * time.Second); !joined(kept) || !joined(left) {
		t.Fatal("the guest's groups are not joined")
	}
	g.inbox = nil
	report(leave, kept)
	report(leave, left)
	if r.run(2 * time.Second); len(g.inbox) != 2 {
		t.Fatalf("the leaves drew %d queries, not one of IGMP and one of MLD", len(g.inbox))
	}
	report(join, kept)
	if r.run(leaveLife + subnet.MaxListing); !joined(kept) || joined(left) {
		t.Error("only the group that was reported again should be left")
	}
	if r.run(snoopLife + subnet.MaxListing); joined(kept) {
		t.Error("a group outlives its reports")
	}
	for id := range 2 * maxSnooped {
		report(join, netip.AddrFrom4([4]byte{239, 2, byte(id >> 8), byte(id)}))
	}
	if r.run(ms); sizeOf(a.ifc.link.member, "groups.reported") != maxSnooped {
		t.Errorf("%d groups are kept", sizeOf(a.ifc.link.member, "groups.reported"))
	}
}

// FuzzGuests takes a series of packets, each behind a byte for its way and one for its length.
func FuzzGuests(f *testing.F) {
	var seed []byte
	for way, target := range []netip.Addr{guestIP(1), netip.MustParseAddr("fe80::1")} {
		buf := make([]byte, arp.MaxRequestLen)
		_, n, _ := arp.HostRequest(buf, guestMAC(1), target.Next(), target)
		seed = slices.Concat(seed, []byte{byte(way) | 0x10, byte(n)}, buf[:n])
		_, n, _ = arp.Request(buf, arp.Address{QPN: 9, GID: [16]byte{15: 9}}, target.Next(), target)
		seed = slices.Concat(seed, []byte{byte(way) | 4, byte(n)}, buf[:n])
	}
	f.Add(slices.Concat(seed, []byte{2 | 4, 24}, []byte((&stack{ip: guestIP(2)}).datagram(guestIP(2), 0, 24, 0))))
	f.Fuzz(func(t *testing.T, data []byte) {
		r := newSubnetRig(1)
		defer r.close()
		a, b := r.add(inDatagramMode), r.add(inDatagramMode)
		r.run(ms)
		r.meet(a, b)
		br := a.bridged()
		for len(data) >= 2 {
			way, body := data[0], data[2:min(2+int(data[1]), len(data))]
			data = data[2+len(body):]
			kind := []packet.EtherType{packet.ARP, packet.IPv6, packet.IPv4, rarp}[way&3]
			if way&4 != 0 {
				b.ifc.team.Send(packet.Ethernet{Dst: a.mac, Src: b.mac, Type: kind}, body)
			} else {
				to := []packet.MAC{packet.Broadcast, b.mac, guestMAC(0), a.ifc.link.guests.Agent.MAC}[way>>4&3]
				a.outbox = append(a.outbox, frame{Ethernet: packet.Ethernet{Dst: to, Src: guestMAC(int(way >> 6)), Type: kind}, payload: body})
			}
			r.run(time.Duration(way&8) * 50 * ms)
		}
		r.run(5 * time.Second)
		if guests, addresses := sizeOf(a.ifc.link.guests, "all"), sizeOf(a.ifc.link.guests, "byIP"); a.slotsOut() != 0 || guests != addresses {
			t.Errorf("%d slots are out; %d guests have %d addresses", a.slotsOut(), guests, addresses)
		}
		var claimed []netip.Addr
		for _, p := range a.peers().All() {
			claimed = append(claimed, p.IPs()...)
		}
		if owned := sizeOf(a.peers(), "owners"); owned != len(claimed) {
			t.Errorf("%d addresses have an owner, and the peers claim %v", owned, claimed)
		}
		for _, w := range br.written {
			if _, err := packet.ParseIP(w.Type, w.payload); w.Dst == (packet.MAC{}) || w.Type != packet.ARP && err != nil {
				t.Errorf("the TAP was given %+v", w)
			}
		}
	})
}

func TestOldOwnerDoesNotDrawPeersBack(t *testing.T) {
	r, old, sender := pair(t, asIs, asIs)
	next := r.add()
	from, to := old.bridged(), next.bridged()
	holder, taker := from.add(1), to.add(1)
	sender.sendTo(holder.ip, 0)
	r.run(10 * ms)
	taker.sendARP(arpReply, packet.Broadcast, taker.ip)
	to.forward()
	r.run(10 * ms)
	for range 3 { // packets that were on their way, and their answers
		sender.sendIP(old.mac, sender.datagram(holder.ip, 0, 100, 0))
		holder.sendTo(sender.ip, 0)
		from.forward()
		r.run(10 * ms)
	}
	if guests, ips := old.status().Guests, sender.peer(next).IPs; len(guests) != 0 || !slices.Contains(ips, taker.ip) {
		t.Errorf("the old host has %v, and the new one %v", guests, ips)
	}
}
