package probe

import (
	"bytes"
	"encoding/hex"
	"iter"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

var (
	engine   = netip.MustParseAddrPort("192.0.2.2:4791")
	friend   = netip.MustParseAddrPort("192.0.2.1:50000")
	stranger = netip.MustParseAddrPort("203.0.113.1:50000")
	group    = netip.MustParseAddr("239.192.128.1")
	start    = time.Unix(1000, 0)
)

// newResponder lets friend into two partitions of three, and nobody else into any.
func newResponder() *Responder {
	return NewResponder(engine.Addr(), verbs.MTU4096, func(host netip.Addr) iter.Seq[Partition] {
		known := host == friend.Addr()
		return slices.Values([]Partition{{PKey: 0x0002, Admits: known}, {PKey: 0x8001, Group: group, Admits: known, Lists: known}, {PKey: 0x8003}})
	})
}

func arrival(from netip.AddrPort, dst netip.Addr, q Question) Arrival {
	return Arrival{From: from, Dst: dst, Packet: q.Packet(from, netip.AddrPortFrom(dst, roce.UDPPort)), Intact: true}
}

// The bytes are those of docs/internals/wire.md, which later releases have to keep.
func TestLayout(t *testing.T) {
	in := arrival(friend, engine.Addr(), Question{PKey: 0x8001, Token: 0x0102030405060708, Way: ToRoCEPort, Padded: true, Target: engine.Addr()})
	reply, _ := newResponder().Respond(start, in)
	const header = "6440 8001 00000000 00000000 69706264 00000000"
	for want, packet := range map[string][]byte{
		header + "01 01 01 0000000000 0102030405060708 00000000000000000000ffffc0000202":                                              in.Packet,
		header + "02 03 05 02 c350 0000 0102030405060708 00000000000000000000ffffc0000201 00000000000000000000ffffc0000202 8001 0002": reply.Packet(engine),
	} {
		start, _ := hex.DecodeString(strings.ReplaceAll(want, " ", ""))
		if body := packet[:len(packet)-roce.ICRCLen]; !bytes.Equal(body, append(start, make([]byte, HeaderLen+MinSize-len(start))...)) {
			t.Errorf("got %x, want %s and zeros", body, want)
		}
	}
}

func TestWhoIsToldWhat(t *testing.T) {
	self := engine.Addr()
	full := func(listed bool, keys ...verbs.PKey) *Answer {
		return &Answer{Seen: friend, Self: self, Intact: true, Listed: listed, MTU: verbs.MTU4096, PKeys: keys}
	}
	for _, tc := range []struct {
		name string
		in   Arrival
		want *Answer
		to   netip.AddrPort
		done bool
	}{
		{"a friend", arrival(friend, self, Question{PKey: 0x8001}), full(true, 0x8001, 0x0002), friend, true},
		{"in another partition", arrival(friend, self, Question{PKey: 0xffff}), full(false, 0x0002, 0x8001), friend, true},
		{"in one that keeps it out", arrival(friend, self, Question{PKey: 0x8003}), &Answer{Refused: true, Seen: friend}, friend, false},
		{"to its RoCEv2 port", arrival(friend, self, Question{PKey: 0x8001, Way: ToRoCEPort}), full(true, 0x8001, 0x0002), netip.AddrPortFrom(friend.Addr(), 4791), true},
		{"to the group", arrival(friend, self, Question{PKey: 0x0001, Way: ToGroup}), full(true, 0x8001, 0x0002), netip.AddrPortFrom(group, 4791), true},
		{name: "to the group of another partition", in: arrival(friend, self, Question{PKey: 0xffff, Way: ToGroup})},
		{"through the group", arrival(friend, group, Question{PKey: 0x8001, Target: self}), full(true, 0x8001, 0x0002), friend, true},
		{name: "through the group, for another host", in: arrival(friend, group, Question{PKey: 0x8001, Target: stranger.Addr()}), done: true},
		{name: "from a service's port", in: arrival(netip.AddrPortFrom(friend.Addr(), 53), self, Question{PKey: 0x8001})},
		{"a stranger", arrival(stranger, self, Question{PKey: 0x8001, Size: 4096, Padded: true}), &Answer{Refused: true, Seen: stranger}, stranger, false},
		{"a stranger cannot tell partitions apart", arrival(stranger, self, Question{PKey: 0xffff}), &Answer{Refused: true, Seen: stranger}, stranger, false},
		{name: "a stranger, to its RoCEv2 port", in: arrival(stranger, self, Question{PKey: 0x8001, Way: ToRoCEPort})},
		{name: "a stranger, to the group", in: arrival(stranger, self, Question{PKey: 0x8001, Way: ToGroup})},
		{name: "a stranger, through the group", in: arrival(stranger, group, Question{PKey: 0x8001})},
	} {
		reply, done := newResponder().Respond(start, tc.in)
		if done != tc.done || (reply == nil) != (tc.want == nil) {
			t.Errorf("%s: reply %+v, done %v", tc.name, reply, done)
		} else if reply != nil {
			got, err := ParseAnswer(reply.Packet(engine))
			if err != nil || !reflect.DeepEqual(&got, tc.want) || reply.To != tc.to {
				t.Errorf("%s: %+v (%v) to %v, want %+v to %v", tc.name, got, err, reply.To, tc.want, tc.to)
			}
		}
	}
}

func TestStrangersCannotUseUpTheAnswers(t *testing.T) {
	r, replies := newResponder(), map[netip.AddrPort]int{}
	for ms := range 10_000 {
		for _, from := range []netip.AddrPort{stranger, friend} {
			if reply, _ := r.Respond(start.Add(time.Duration(ms)*time.Millisecond), arrival(from, engine.Addr(), Question{PKey: 0x8001})); reply != nil {
				replies[from]++
			}
		}
	}
	// Ten seconds, and a second's worth at once.
	if replies[friend] < 1000 || replies[friend] > 1100 || replies[stranger] < 200 || replies[stranger] > 220 {
		t.Errorf("replies: %v", replies)
	}
}

func FuzzRespond(f *testing.F) {
	for _, q := range []Question{{PKey: 0x8001}, {PKey: 0x8001, Size: 1024, Padded: true}, {PKey: 0x8001, Way: ToGroup}, {Way: ToRoCEPort, Target: engine.Addr()}} {
		in := arrival(friend, engine.Addr(), q)
		reply, _ := newResponder().Respond(start, in)
		f.Add(in.Packet, true, false)
		f.Add(in.Packet, false, false)
		f.Add(reply.Packet(engine), true, true)
	}
	f.Fuzz(func(t *testing.T, packet []byte, known, multicast bool) {
		r, in := newResponder(), Arrival{From: stranger, Dst: engine.Addr(), Packet: packet}
		if known {
			in.From = friend
		}
		if multicast {
			in.Dst = group
		}
		reply, _ := r.Respond(start, in)
		if reply == nil {
			return
		}
		sent := reply.Packet(engine)
		answer, err := ParseAnswer(sent)
		switch {
		case err != nil || len(sent) > len(packet):
			t.Fatalf("%d bytes drew %d: %v", len(packet), len(sent), err)
		case !known && (!answer.Refused || len(sent) != HeaderLen+refusalSize+roce.ICRCLen || reply.To != stranger):
			t.Fatalf("a stranger drew %x to %v", sent, reply.To)
		case reply.To.Addr() != in.From.Addr() && reply.To.Addr() != group:
			t.Fatalf("the answer goes to %v", reply.To)
		}
		in.Packet = sent
		if again, done := r.Respond(start, in); again != nil || !done {
			t.Fatal("an answer is answered, or counted")
		}
	})
}
