package ibv

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/verbs"
)

// What a card leaves unsaid about unsignalled sends is filled in, including the
// ways of flushing that rxe does not have.
func TestUnsignalledSendsComplete(t *testing.T) {
	const ok, flushed, failed = verbs.Success, verbs.Flushed, verbs.RetryExceeded
	type cqe struct {
		number uint64
		status verbs.Status
	}
	for name, test := range map[string]struct {
		cqes []cqe
		want []verbs.Status
	}{
		"success":                {[]cqe{{1, ok}, {3, ok}}, []verbs.Status{ok, ok, ok, ok}},
		"failure":                {[]cqe{{2, failed}, {3, flushed}}, []verbs.Status{ok, ok, failed, flushed}},
		"only signalled flushed": {[]cqe{{1, failed}, {3, flushed}}, []verbs.Status{ok, failed, flushed, flushed}},
		"no flush at all":        {[]cqe{{0, ok}}, []verbs.Status{ok, flushed, flushed, flushed}},
	} {
		d := &device{loop: loop{senders: map[verbs.QPN]*sendQueue{}}}
		q := &sendQueue{dev: d, qpn: 7, ring: make([]send, len(test.want))}
		var want []verbs.Completion
		for i, status := range test.want {
			check(t, q.post(send{id: uint64(100 + i)}))
			want = append(want, verbs.Completion{Kind: verbs.Sent, Status: status, QPN: 7, ID: uint64(100 + i)})
		}
		for _, c := range test.cqes {
			q.complete(c.number, c.status)
		}
		q.abandon()
		if !slices.Equal(d.ready, want) {
			t.Errorf("%s: got %+v", name, d.ready)
		}
	}
}

func gid(ip string) verbs.GID { return verbs.GIDFromAddr(netip.MustParseAddr(ip)) }

// grhOf returns the start of a receive buffer: an IP header, behind whatever was there.
func grhOf(t testing.TB, stale []byte, header gopacket.SerializableLayer) *[verbs.GRHLen]byte {
	out := gopacket.NewSerializeBuffer()
	check(t, header.SerializeTo(out, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}))
	var grh [verbs.GRHLen]byte
	copy(grh[:], stale)
	copy(grh[len(grh)-len(out.Bytes()):], out.Bytes())
	return &grh
}

func TestSource(t *testing.T) {
	wc := &cWC{srcQPN: 9, slid: 5, sl: 2, flags: wcHasGRH}
	const lookalike = "2001:db8::4500:1" // puts 0x45 where an IPv4 header would start
	grh := grhOf(t, nil, &layers.IPv6{Version: 6, SrcIP: net.ParseIP(lookalike), DstIP: net.ParseIP("ff12:401b::1")})

	if got, want := source(verbs.Ethernet, wc, grh), (verbs.Source{GID: gid(lookalike), QPN: 9, Multicast: true}); got != want {
		t.Errorf("RoCE: got %+v", got)
	}
	if got, want := source(verbs.InfiniBand, wc, grh), (verbs.Source{GID: gid(lookalike), QPN: 9, LID: 5, SL: 2, Multicast: true}); got != want {
		t.Errorf("InfiniBand: got %+v", got)
	}
	wc.flags = 0
	if got, want := source(verbs.InfiniBand, wc, grh), (verbs.Source{QPN: 9, LID: 5, SL: 2}); got != want {
		t.Errorf("with no GRH: got %+v", got)
	}
}

// An IPv4 header is recognised whatever the card leaves in front of it.
func FuzzSourceIPv4(f *testing.F) {
	f.Add([]byte{}, uint16(0), byte(1))
	f.Add([]byte{0x60, 1, 2, 3}, uint16(0xffff), byte(239))
	f.Fuzz(func(t *testing.T, stale []byte, id uint16, first byte) {
		header := &layers.IPv4{Version: 4, Id: id, TTL: 64, SrcIP: net.IP{192, 0, 2, 1}, DstIP: net.IP{first, 0, 0, 1}}
		want := verbs.Source{GID: gid("192.0.2.1"), Multicast: header.DstIP.IsMulticast()}
		if got := source(verbs.Ethernet, &cWC{flags: wcHasGRH}, grhOf(t, stale, header)); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	})
}

// On InfiniBand a path goes by LID, with a GRH only if it asks or is multicast.
func TestAddressVector(t *testing.T) {
	port := dir(t.TempDir())
	writeGID(t, port, 2, "fe80::1", v1, "")
	d := &device{port: verbs.Port{LinkLayer: verbs.InfiniBand}, info: PortInfo{Number: 2}, sysfs: port, gid: port.gids()[0]}
	peer, group := gid("fe80::2"), gid("ff12:401b::1")
	for path, want := range map[verbs.Path]cAHAttr{
		{DGID: peer, DLID: 5, SL: 1, Rate: 7}: {dlid: 5, sl: 1, rate: 7, port: 2},
		{DGID: group, DLID: 0xc000}:           {dlid: 0xc000, port: 2, global: true, dgid: group, sgidIndex: 2},
		{DGID: peer, DLID: 5, Global: true, HopLimit: 3, TrafficClass: 4, FlowLabel: 6}: {
			dlid: 5, port: 2, global: true, dgid: peer, sgidIndex: 2, hopLimit: 3, trafficClass: 4, flowLabel: 6,
		},
	} {
		if got, err := d.addressVector(path); got != want || err != nil {
			t.Errorf("%+v gives %+v, %v", path, got, err)
		}
	}
	_, err := d.addressVector(verbs.Path{DGID: peer})
	wantMessage(t, err, "no LID")
}

func TestPathBitsFollowTheLMC(t *testing.T) {
	d := &device{port: verbs.Port{LinkLayer: verbs.InfiniBand}, sysfs: dir(t.TempDir())}
	for lmc, want := range map[string]uint8{"0": 0, "2": 3, "7": 0x77} {
		write(t, d.sysfs, "lid_mask_count", lmc)
		if got, err := d.addressVector(verbs.Path{DLID: 5, SLID: 0x1f7}); got.pathBits != want || err != nil {
			t.Errorf("LMC %s gives path bits %#x, %v", lmc, got.pathBits, err)
		}
	}
}

func TestPortThatNeedsAGRH(t *testing.T) {
	port := dir(t.TempDir())
	writeGID(t, port, 0, "fec0:0:0:7::1", v1, "")
	d := &device{port: verbs.Port{LinkLayer: verbs.InfiniBand}, sysfs: port, gid: port.gids()[0], needsGRH: true}
	peer := gid("fec0:0:0:7::9")
	for to, want := range map[verbs.GID]verbs.GID{peer: peer, {}: gid("fec0:0:0:7:200::2")} {
		if got, err := d.addressVector(verbs.Path{DGID: to, DLID: 5}); !got.global || got.dgid != want || err != nil {
			t.Errorf("the path to %v gives %+v, %v", to, got, err)
		}
	}
}
