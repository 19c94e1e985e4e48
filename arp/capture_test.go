package arp

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/test/capture"
	"github.com/ipoibd/ipoibd/verbs"
)

// senderMAC has gopacket check a packet in Ethernet form, and find its sender.
func senderMAC(t *testing.T, kind packet.EtherType, b []byte) packet.MAC {
	t.Helper()
	p := gopacket.NewPacket(b, layers.EthernetType(kind), gopacket.Default)
	if icmp, ok := p.Layer(layers.LayerTypeICMPv6).(*layers.ICMPv6); ok {
		must(t, icmp.SetNetworkLayerForChecksum(p.NetworkLayer()))
		if err, sum := icmp.VerifyChecksum(); err != nil || !sum.Valid {
			t.Errorf("bad checksum in %v", p)
		}
	}
	var mac []byte
	switch last := p.Layers()[len(p.Layers())-1].(type) {
	case *layers.ARP:
		mac = last.SourceHwAddress
	case *layers.ICMPv6NeighborSolicitation:
		mac = last.Options[0].Data
	case *layers.ICMPv6NeighborAdvertisement:
		mac = last.Options[0].Data
	}
	if len(mac) != macLen {
		t.Fatalf("no sender in %v", p)
	}
	return packet.MAC(mac)
}

// roundTrip takes IPoIB messages, by frame number, to Ethernet form and back.
// senders has the address that tshark shows in each one that is ARP or NDP.
func roundTrip(t *testing.T, messages map[int][]byte, senders map[int]string) {
	var known []Address
	for frame, text := range senders {
		var a Address
		must(t, a.UnmarshalText([]byte(text)))
		known = append(known, a)
		if messages[frame] == nil {
			t.Fatalf("no frame %d", frame)
		}
	}
	for frame, message := range messages {
		kind, original := packet.EtherType(be.Uint16(message)), message[4:]
		var sender Address
		text, translates := senders[frame]
		if translates {
			must(t, sender.UnmarshalText([]byte(text)))
		}
		buf := bytes.Clone(original)
		n, learned, err := ToHost(kind, buf, carol, localMAC)
		if err != nil || learned != (Learned{Sender: sender}) || Translates(kind, original) != translates {
			t.Fatalf("frame %d: learned %v, %v", frame, learned, err)
		}
		if translates && senderMAC(t, kind, buf[:n]) != sender.MAC() {
			t.Errorf("frame %d: %x is not from %v", frame, buf[:n], sender.MAC())
		}
		n, err = ToFabric(packet.Ethernet{Src: sender.MAC(), Type: kind}, buf, n, sender, knowing(known...))
		if err != nil || !bytes.Equal(buf[:n], original) {
			t.Errorf("frame %d: %v\n got %x\nwant %x", frame, err, buf[:n], original)
		}
	}
}

func TestInfiniBandCapture(t *testing.T) {
	frames, messages := capture.InfiniBand(t), map[int][]byte{}
	for _, frame := range []int{3, 5, 6, 10, 26, 30, 36, 39} {
		messages[frame] = capture.Payload(frames[frame-1].Data)
	}
	roundTrip(t, messages, map[int]string{
		5:  aliceText,
		6:  "80000404fe800000000000000002c9020020b4dd",
		26: aliceText,
		30: "80000048fe800000000000000002c90300001895",
	})
}

func TestIPoIBCapture(t *testing.T) {
	const pseudoHeaderLen = 40
	messages := map[int][]byte{}
	for i, frame := range capture.Frames(t, capture.Public(t, "ipoib.pcap")) {
		messages[i+1] = frame[pseudoHeaderLen:]
	}
	const asker, answerer = "8000004ffe800000000000000010e000014ad211", "80000550fe800000000000000010e000664ab451"
	roundTrip(t, messages, map[int]string{6: asker, 7: answerer, 25: asker, 26: answerer})
}

func TestRequestIsWhatLinuxSent(t *testing.T) {
	frames := capture.InfiniBand(t)
	for frame, ips := range map[int][2]string{5: {"10.0.1.34", "10.0.0.58"}, 26: {"fe80::202:c902:24:f636", "fe80::202:c903:0:1895"}} {
		want, buf := capture.Payload(frames[frame-1].Data), bytes.Repeat([]byte{0xee}, MaxRequestLen)
		kind, n, group := Request(buf, alice, netip.MustParseAddr(ips[0]), netip.MustParseAddr(ips[1]))
		if uint16(kind) != be.Uint16(want) || !bytes.Equal(buf[:n], want[4:]) {
			t.Errorf("frame %d: type %#x\n got %x\nwant %x", frame, kind, buf[:n], want[4:])
		}
		if got, want := MGID(BroadcastMGID(verbs.DefaultPKey), group), verbs.GID(frames[frame-1].GRH[24:]); got != want {
			t.Errorf("frame %d: sent to %v, want %v", frame, got, want)
		}
	}
}
