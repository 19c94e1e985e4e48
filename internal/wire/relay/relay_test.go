package relay

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

var (
	here  = netip.MustParseAddr("192.0.2.1")
	there = netip.MustParseAddr("192.0.2.2")
	start = time.Unix(1000, 0)
)

type sent struct {
	to     netip.AddrPort
	packet []byte
}

// station is a relay whose socket keeps what is sent.
type station struct {
	*Relay
	self  netip.AddrPort
	sent  []sent
	drops drop.Counts
}

func newStation(self, other netip.Addr, card bool, adjust ...func(*Config)) *station {
	s := &station{self: netip.AddrPortFrom(self, CardPort)}
	if !card {
		s.self = netip.AddrPortFrom(self, 40000)
	}
	c := Config{Class: func() roce.Class { return roce.Class{} }, Socket: s, Card: card, QPN: 0x11, PKey: verbs.DefaultPKey, QKey: 0xb1b, Hosts: []netip.Addr{other}, Drops: &s.drops}
	for _, f := range adjust {
		f(&c)
	}
	s.Relay = New(c)
	return s
}

func (s *station) Self() netip.AddrPort { return s.self }

func (s *station) Send(to netip.AddrPort, _ roce.Class, packet []byte) error {
	s.sent = append(s.sent, sent{to, bytes.Clone(packet)})
	return nil
}

func (s *station) take() (all []sent) {
	all, s.sent = s.sent, nil
	return all
}

// broadcast returns how many copies the other host can use, and how many were sent. It is an engine if nil.
func (s *station) broadcast(now time.Time, other *station, lose func() bool) (arrived, copies int) {
	s.Relay.Send(now, []byte("hello"))
	for _, p := range s.take() {
		switch copies++; {
		case lose():
		case other == nil && p.to.Port() == roce.UDPPort:
			arrived++
		case other != nil && p.to == other.self:
			if _, message := other.Receive(now, s.self, p.packet); string(message) == "hello" {
				arrived++
			}
			for _, answer := range other.take() {
				if answer.to == s.self && !lose() {
					s.Receive(now, other.self, answer.packet)
				}
			}
		}
	}
	return arrived, copies
}

// After any history of loss and of restarts as either kind, a host gets every broadcast
// once, within a second. Soon it costs its sender no more than one other packet a second.
func TestHealsAfterAnyHistory(t *testing.T) {
	never := func() bool { return false }
	for seed := range uint64(500) {
		random, now := rand.New(rand.NewPCG(seed, 0)), start
		sender := newStation(here, there, seed%2 == 0)
		var other *station
		for range 100 {
			switch now = now.Add(time.Duration(random.IntN(700)) * time.Millisecond); random.IntN(20) {
			case 0:
				other = nil
			case 1:
				other = newStation(there, here, true)
			case 2:
				sender = newStation(here, there, seed%2 == 0)
			default:
				sender.broadcast(now, other, func() bool { return random.IntN(2) == 0 })
			}
		}
		want := 1
		if other == nil && !sender.config.Card {
			want = 0 // between engines, the copies are their own
		}
		extra := 0
		now = now.Add(time.Second)
		for step := range 1000 {
			arrived, copies := sender.broadcast(now, other, never)
			if now = now.Add(10 * time.Millisecond); arrived != want {
				t.Fatalf("seed %d: broadcast %d arrived %d times", seed, step, arrived)
			}
			if step >= 300 {
				extra += copies - want
			}
		}
		if extra > 8 {
			t.Fatalf("seed %d: %d packets of no use in 7 s", seed, extra)
		}
	}
}

// question returns the first packet that a card sends.
func question(from netip.Addr, adjust ...func(*Config)) []byte {
	s := newStation(from, here, true, adjust...)
	s.Relay.Send(start, []byte("hello"))
	return s.sent[0].packet
}

func TestRefusalsAreCountedAndNotAnswered(t *testing.T) {
	stranger := netip.MustParseAddr("192.0.2.3")
	damaged := question(there)
	damaged[21] ^= 1
	for why, c := range map[drop.Reason]struct {
		from   netip.Addr
		packet []byte
	}{
		drop.NotAllowed: {stranger, question(stranger)},
		drop.Malformed:  {there, make([]byte, roce.MaxPacketLen+1)},
		drop.BadICRC:    {there, damaged},
		drop.BadPKey:    {there, question(there, func(c *Config) { c.PKey = 0x8001 })},
		drop.BadQKey:    {there, question(there, func(c *Config) { c.QKey = 1 })},
	} {
		s := newStation(here, there, true)
		if _, message := s.Receive(start, netip.AddrPortFrom(c.from, CardPort), c.packet); message != nil || len(s.sent) > 0 || s.drops[why] != 1 {
			t.Errorf("%v: delivered %q, sent %v, and counted %v", why, message, s.sent, s.drops)
		}
	}
}

func TestCopyAndMulticastPassOnce(t *testing.T) {
	s, from := newStation(here, there, true), netip.AddrPortFrom(there, CardPort)
	source, message := s.Receive(start, from, question(there))
	if want := (verbs.Source{GID: verbs.GIDFromAddr(there), QPN: 0x11, Multicast: true}); source != want || !s.Repeats(start, source, message) {
		t.Fatalf("the copy from %+v did not stand for its multicast", source)
	}
	if s.Repeats(start, source, message) {
		t.Fatal("the next multicast did not pass")
	}
	if _, message := s.Receive(start, from, question(there)); message != nil {
		t.Error("its copy passed too")
	}
}

// No packet draws more bytes than it has, or an answer that would be answered.
func FuzzReceive(f *testing.F) {
	good := question(there)
	f.Add(good[:len(good)-roce.ICRCLen])
	f.Add(good[:20])
	f.Add([]byte{})
	f.Fuzz(func(t *testing.T, data []byte) {
		s, other := newStation(here, there, true), newStation(there, here, true)
		packet := slices.Clone(data)
		if len(data) >= roce.BTHLen && len(data)%4 == 0 && len(data)+roce.ICRCLen <= roce.MaxPacketLen {
			var icrc roce.ICRC
			icrc.SetFlow(other.self, s.self)
			sum := icrc.Sum(0, data[:roce.BTHLen], data[roce.BTHLen:])
			packet = append(packet, byte(sum), byte(sum>>8), byte(sum>>16), byte(sum>>24))
		}
		_, message := s.Receive(start, other.self, packet)
		if message != nil && (Partition(packet).Full() != verbs.DefaultPKey || len(message) > 4096) {
			t.Fatalf("delivered %d bytes in %v", len(message), Partition(packet))
		}
		for n, answer := range s.sent {
			if other.Receive(start, s.self, answer.packet); n > 0 || len(answer.packet) > len(packet) || len(other.sent) > 0 {
				t.Fatalf("answered with %v, which drew %v", s.sent, other.sent)
			}
		}
	})
}
