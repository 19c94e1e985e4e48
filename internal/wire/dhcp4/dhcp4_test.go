package dhcp4

import (
	"bytes"
	"encoding/hex"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

var (
	tap    = packet.MAC{2, 0xac, 7, 0x76, 0x83, 0xd3}
	guest  = packet.MAC{2, 0, 0x5e, 0, 0x53, 1}
	guest2 = packet.MAC{2, 0, 0x5e, 0, 0x53, 2}
	peer   = packet.MAC{2, 0, 0x5e, 0, 0x53, 9}
	link   = Link{
		Address: arp.Address{QPN: 0x48, GID: verbs.GIDFromAddr(netip.MustParseAddr("fe80::2:c903:b:6521"))},
		PKey:    0x0001, MAC: tap,
	}
)

const (
	hostID  = "ff 00008001 0003 0020 fe80000000000000 0002c903000b6521"
	guestID = "ff 00008001 0003 0001 02005e005301"

	discover = "350101"
	offer    = "350102"
)

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

// idOption returns option 61, or nothing for no identifier.
func idOption(id string) string {
	if id == "" {
		return ""
	}
	return hex.EncodeToString([]byte{61, byte(len(unhex(id)))}) + id
}

// bootp describes a message. A zero mac stands for the IPoIB form.
type bootp struct {
	reply, broadcast, bound, relayed bool
	xid                              uint32
	mac                              packet.MAC
	options, file, sname             string
	size                             int // 300 if that holds it
}

// packet lays the message out by RFC 2131's figure 1.
func (b bootp) packet() packet.IP {
	m := slices.Concat(make([]byte, 236), unhex("63825363"+b.options+"ff"))
	m = append(m, make([]byte, max(0, max(300, b.size)-len(m)))...)
	copy(m, []byte{1, 1, 6})
	if b.mac == (packet.MAC{}) {
		copy(m, []byte{1, 32, 0})
	}
	be.PutUint32(m[4:], b.xid)
	copy(m[28:], b.mac[:])
	copy(m[44:], unhex(b.sname))
	copy(m[108:], unhex(b.file))
	ports := "0044 0043"
	if b.reply {
		m[0], ports = 2, "0043 0044"
	}
	if b.broadcast {
		m[10] = 0x80
	}
	if b.bound {
		copy(m[12:], []byte{198, 51, 100, 7})
	}
	if b.relayed {
		copy(m[24:], []byte{203, 0, 113, 1})
	}
	return checksummed(slices.Concat(unhex("4500 0000 1234 0000 4011 0000 00000000 ffffffff"+ports+"0000 0000"), m))
}

func checksummed(ip packet.IP) packet.IP {
	be.PutUint16(ip[2:], uint16(len(ip)))
	be.PutUint16(ip[24:], uint16(len(ip)-20))
	be.PutUint16(ip[10:], 0)
	be.PutUint16(ip[26:], 0)
	be.PutUint16(ip[10:], packet.Checksum(ip[:20]))
	be.PutUint16(ip[26:], ip.TransportChecksum(packet.UDP, 20))
	if be.Uint16(ip[26:]) == 0 {
		be.PutUint16(ip[26:], 0xffff)
	}
	return ip
}

func (t *Translator) send(from, to packet.MAC, ip packet.IP) (packet.IP, error) {
	buf := slices.Concat(ip, make([]byte, 64))
	n, err := t.ToFabric(link, packet.Ethernet{Src: from, Dst: to}, buf, len(ip))
	return buf[:n], err
}

// ask broadcasts a request, and returns its transaction ID on the wire.
func (t *Translator) ask(b bootp) uint32 {
	ip, err := t.send(b.mac, packet.Broadcast, b.packet())
	if err != nil {
		panic(err)
	}
	return be.Uint32(ip[32:])
}

func same(t *testing.T, got, want packet.IP) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Errorf("got\n%s\nwant\n%s", hex.Dump(got), hex.Dump(want))
	}
}

func TestIdentifiers(t *testing.T) {
	const mellanox = "ff 00000000 0002 000002c9 00 0002c903000b6521"
	for name, c := range map[string]struct {
		mac        packet.MAC
		sent, want string
	}{
		"none":                  {tap, "", hostID},
		"MAC":                   {tap, "01 02ac077683d3", hostID},
		"MAC of the address":    {link.Address.MAC(), "", hostID},
		"DUID of the MAC":       {tap, "ff 00000001 0003 0001 02ac077683d3", hostID},
		"IAID of the MAC":       {tap, "ff 077683d3 0001 0001 32c22730 02005e005309", hostID},
		"stored DUID, own IAID": {tap, "ff 00000001 0001 0001 32c22730 02ac077683d3", ""},
		"another MAC":           {tap, "01 02005e005309", ""},
		"Mellanox":              {tap, mellanox, ""},
		"cut short":             {tap, "ff 0776", ""},
		"guest with none":       {guest, "", guestID},
		"guest's MAC":           {guest, "01 02005e005301", guestID},
		"guest's DUID":          {guest, "ff 5e005301 0003 0001 02005e005301", ""},
	} {
		t.Run(name, func(t *testing.T) {
			if c.want == "" {
				c.want = c.sent
			}
			var tr Translator
			got, _ := tr.send(c.mac, packet.Broadcast, bootp{xid: 7, mac: c.mac, options: discover + idOption(c.sent)}.packet())
			same(t, got, bootp{xid: 7, broadcast: true, options: discover + idOption(c.want)}.packet())

			for wire, back := range map[string]string{"": "", c.want: c.sent} { // a server may echo it or not
				got, to := tr.ToHost(bootp{reply: true, xid: 7, broadcast: true, options: offer + idOption(wire)}.packet())
				same(t, got, bootp{reply: true, xid: 7, mac: c.mac, options: offer + idOption(back)}.packet())
				if to != c.mac {
					t.Errorf("the reply is for %v", to)
				}
			}
		})
	}
}

func TestRequests(t *testing.T) {
	id, filler := idOption(guestID), "0c35"+strings.Repeat("78", 0x35)
	for name, c := range map[string]struct{ sent, want bootp }{
		"renewal":  {bootp{bound: true, broadcast: true, options: "350103"}, bootp{bound: true, options: "350103" + id}},
		"decline":  {bootp{options: "350104"}, bootp{options: "350104" + id}},
		"no room":  {bootp{options: discover + filler}, bootp{broadcast: true, options: discover + id + filler}},
		"padded":   {bootp{options: "0000" + discover + "00 52020100", size: 548}, bootp{broadcast: true, options: discover + id + "52020100", size: 548}},
		"in parts": {bootp{options: discover + "3d03 010200 0c0178 3d04 5e005301"}, bootp{broadcast: true, options: discover + id + "0c0178"}},
		"overloaded": {
			bootp{options: "340103 3d01 01", file: "3d02 0200" + discover + "ff", sname: "3d04 5e005301 0c0178 ff"},
			bootp{broadcast: true, options: "340103" + id, file: "00000000" + discover + "ff", sname: "000000000000 0c0178 ff"},
		},
		"a file's name": {bootp{options: discover, file: "3d7f"}, bootp{broadcast: true, options: discover + id, file: "3d7f"}},
		"BOOTP":         {bootp{}, bootp{broadcast: true, mac: guest}},
	} {
		t.Run(name, func(t *testing.T) {
			c.sent.mac = guest
			got, err := new(Translator).send(guest, peer, c.sent.packet())
			if err != nil {
				t.Fatal(err)
			}
			same(t, got, c.want.packet())
		})
	}
}

func TestOthersPass(t *testing.T) {
	for name, b := range map[string]bootp{
		"routed renewal":        {mac: guest2, bound: true, options: "350103"},
		"relayed request":       {mac: guest, relayed: true, options: discover},
		"IPoIB request":         {options: discover + idOption(hostID)},
		"Ethernet reply":        {reply: true, mac: guest2, options: offer},
		"reply to another host": {reply: true, xid: 1, options: offer},
		"reply to another name": {reply: true, options: offer + idOption(hostID)},
		"reply cut short":       {reply: true, options: offer + "0cff"},
	} {
		t.Run(name, func(t *testing.T) {
			var tr Translator
			tr.ask(bootp{mac: guest, options: discover})
			got, err := tr.send(guest, peer, b.packet())
			same(t, got, b.packet())
			got, to := tr.ToHost(b.packet())
			same(t, got, b.packet())
			if err != nil || to != (packet.MAC{}) {
				t.Errorf("got %v and %v", err, to)
			}
		})
	}
}

func TestDamage(t *testing.T) {
	var tr Translator
	long := "3dff" + strings.Repeat("00", 255) + "3d0100"
	bad := []packet.IP{
		bootp{mac: guest, options: discover + "0cff"}.packet(),
		bootp{mac: guest, options: discover + long}.packet(),
		bootp{mac: guest, options: discover, size: maxPacket}.packet(),
	}
	for _, at := range []int{8, 25, 100} { // the TTL, UDP's length, the message
		request, reply := bootp{mac: guest, options: discover}.packet(), bootp{reply: true, options: offer}.packet()
		request[at]++
		reply[at]++
		bad = append(bad, request)
		tr.ask(bootp{mac: guest, options: discover})
		got, _ := tr.ToHost(slices.Clone(reply))
		same(t, got, reply)
	}
	for i, ip := range bad {
		if _, err := tr.send(guest, peer, ip); !errors.Is(err, ErrMalformed) {
			t.Errorf("request %d: %v", i, err)
		}
	}

	unchecked := bootp{mac: guest, options: discover}.packet()
	clear(unchecked[26:28])
	got, _ := tr.send(guest, peer, unchecked)
	same(t, got, bootp{broadcast: true, options: discover + idOption(guestID)}.packet())
}

// Clients here and on other hosts pick few transaction IDs, and the server echoes no identifier.
func TestRepliesFindTheirClients(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var tr Translator
		mine, theirs := map[uint32]bootp{}, map[uint32]bool{}
		for range rapid.IntRange(1, 40).Draw(t, "requests") {
			b := bootp{xid: rapid.Uint32Range(0, 7).Draw(t, "xid"), options: discover}
			if rapid.Bool().Draw(t, "elsewhere") {
				tr.ToHost(b.packet())
				theirs[b.xid] = true
				continue
			}
			b.mac = packet.MAC{2, 5: rapid.ByteRange(0, 3).Draw(t, "client")}
			_, taken := mine[b.xid]
			wire := tr.ask(b)
			if old, ok := mine[wire]; ok && old != b || !ok && theirs[wire] || !taken && !theirs[b.xid] && wire != b.xid {
				t.Fatalf("%v has the ID %d for its %d", b.mac, wire, b.xid)
			}
			mine[wire] = b
		}
		for wire, b := range mine {
			got, to := tr.ToHost(bootp{reply: true, xid: wire, options: offer}.packet())
			if to != b.mac || !bytes.Equal(got, bootp{reply: true, xid: b.xid, mac: b.mac, options: offer}.packet()) {
				t.Fatalf("the reply to %v went to %v as %x", b.mac, to, got)
			}
		}
	})
}

func TestBounds(t *testing.T) {
	var tr Translator
	for xid := range uint32(3 * maxExchanges) {
		tr.ask(bootp{xid: 1 << 30, mac: tap, options: discover}) // it keeps trying, so it stays
		tr.ask(bootp{xid: xid, mac: guest, options: discover})
		tr.ToHost(bootp{xid: 1<<31 + xid, options: discover}.packet())
	}
	for xid, want := range map[uint32]packet.MAC{1 << 30: tap, 2*maxExchanges + 1: guest, 2 * maxExchanges: {}} {
		if _, to := tr.ToHost(bootp{reply: true, xid: xid, options: offer}.packet()); to != want {
			t.Errorf("the reply %d is for %v, want %v", xid, to, want)
		}
	}
	if len(tr.exchanges.all) != maxExchanges || len(tr.exchanges.heard) != maxHeard {
		t.Errorf("it remembers %d and %d", len(tr.exchanges.all), len(tr.exchanges.heard))
	}
}

func split(ip packet.IP) (all []packet.IP) {
	const mtu = 1020
	f, _ := ip.ForceFragment(mtu, 0)
	for f.More() {
		buf := make([]byte, mtu)
		all = append(all, buf[:f.Next(buf)])
	}
	return all
}

func TestFragments(t *testing.T) {
	var tr Translator
	tr.ask(bootp{mac: guest, options: discover})
	reply := bootp{reply: true, options: offer + idOption(guestID), size: 2500}.packet()
	request := bootp{xid: 5, options: discover, size: 2500}.packet()
	stranger := bootp{reply: true, xid: 6, options: offer, size: 2500}.packet()
	request[12], stranger[12] = 1, 2 // their sources
	a, b, c := split(reply), split(checksummed(request)), split(checksummed(stranger))

	for _, piece := range []packet.IP{a[0], b[0], c[0], a[2], b[1], a[1], a[1], c[1], c[2]} {
		got, _ := tr.ToHost(slices.Clone(piece))
		same(t, got, piece)
	}
	got, _ := tr.ToHost(a[2])
	same(t, got, bootp{reply: true, mac: guest, options: offer, size: 2500}.packet())
	got, _ = tr.ToHost(b[2])
	same(t, got, request)
}

func TestAnswersBroadcast(t *testing.T) {
	var tr Translator
	tr.ToHost(bootp{xid: 1, bound: true, options: "350103"}.packet())
	for xid, want := range map[uint32]bool{1: true, 2: false} {
		reply := bootp{reply: true, xid: xid, bound: true, options: "350105"}.packet()
		toAll := tr.AnswersBroadcast(reply)
		copy(reply[16:], []byte{198, 51, 100, 7})
		if got := tr.AnswersBroadcast(reply); got != want || !toAll {
			t.Errorf("reply %d: %v to its client, and %v to all", xid, got, toAll)
		}
	}
}

func TestNoAllocation(t *testing.T) {
	var tr Translator
	request, reply := bootp{mac: guest, options: discover}.packet(), bootp{reply: true, options: offer + idOption(guestID)}.packet()
	buf := make([]byte, 1000)
	if n := testing.AllocsPerRun(10, func() {
		_, err := tr.ToFabric(link, packet.Ethernet{Src: guest}, buf, copy(buf, request))
		if _, to := tr.ToHost(reply); err != nil || to != guest {
			t.Fatalf("got %v and %v", err, to)
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

// A request that is translated has the IPoIB form, and its echo gets back what it had.
func FuzzTranslator(f *testing.F) {
	f.Add([]byte(bootp{mac: guest, options: discover}.packet()), true)
	f.Add([]byte(bootp{mac: tap, options: "340103 3d01 01", file: "3d02 02ac" + discover, sname: "3d04 077683d3"}.packet()), true)
	f.Add([]byte(bootp{reply: true, options: offer + idOption(guestID)}.packet()), true)
	f.Add([]byte(split(bootp{options: discover, size: 1200}.packet())[1]), false)
	first := split(bootp{options: discover, size: 1200}.packet())[0]
	f.Fuzz(func(t *testing.T, b []byte, mend bool) {
		if b = slices.Clone(b); mend && len(b) >= 28 && b[0]>>4 == 4 {
			checksummed(b)
		}
		ip, err := packet.ParseIP(packet.IPv4, b)
		if err != nil || !Concerns(ip) {
			return
		}
		var tr Translator
		tr.ask(bootp{mac: guest, options: discover})
		tr.ToHost(first)
		tr.AnswersBroadcast(ip)
		before := slices.Clone(ip)
		got, _ := tr.ToHost(ip)
		if whole, err := packet.ParseIP(packet.IPv4, got); err != nil || len(whole) != len(got) {
			t.Fatalf("the host got %x", got)
		}
		same(t, ip, before)

		wire, err := tr.send(guest, packet.Broadcast, ip)
		sent, _ := find(ip)
		if err != nil || bytes.Equal(wire, ip) {
			same(t, wire, ip)
			return
		}
		kind, id, _ := sent.read(nil)
		m, _ := find(wire)
		wireKind, wireID, ok := m.read(nil)
		if !ok || !intact(wire, m) || wireKind != kind || kind != 0 && (len(wireID) == 0 || m[atHtype] != htypeInfiniBand) {
			t.Fatalf("the wire got %x", wire)
		}
		if kind == 0 || len(wire) > maxPacket {
			return
		}
		m[atOp], wire[headerLen(wire)+3] = opReply, clientPort
		seal(wire, m)
		back, to := tr.ToHost(wire)
		m, _ = find(back)
		_, backID, _ := m.read(nil)
		if to != guest || !intact(back, m) || m.xid() != sent.xid() || m.chaddr() != sent.chaddr() || m.broadcast() != sent.broadcast() || !bytes.Equal(backID, id) {
			t.Fatalf("%v got %x", to, back)
		}
	})
}

func BenchmarkOtherUDP(b *testing.B) {
	ip := bootp{}.packet()
	be.PutUint16(ip[22:], 443)
	for b.Loop() {
		if Concerns(ip) {
			b.Fatal("not DHCP")
		}
	}
}
