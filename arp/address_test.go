package arp

import (
	"math"
	"net/netip"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

func gid(s string) verbs.GID { return verbs.GIDFromAddr(netip.MustParseAddr(s)) }

var (
	alice = Address{FlagRC, 0x000405, gid("fe80::2:c902:24:f636")}
	bob   = Address{FlagRC, 0xabcdef, gid("192.0.2.1")}
	carol = Address{0, 0x000048, gid("2001:db8::1")}
)

const aliceText = "80:00:04:05:fe:80:00:00:00:00:00:00:00:02:c9:02:00:24:f6:36"

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Hosts keep these MACs in tables and files: a change here breaks them.
func TestMACNeverChanges(t *testing.T) {
	for a, want := range map[Address]string{alice: "1a:1f:b5:0a:09:1b", bob: "26:5c:a2:da:a9:9f", carol: "4a:2b:0f:24:65:40"} {
		for _, a.Flags = range []Flags{0, FlagRC, 0xff} {
			if got := a.MAC().String(); got != want {
				t.Errorf("%v: got %s, want %s", a, got, want)
			}
		}
	}
}

func TestMACIsWellMixed(t *testing.T) {
	const samples = 2000
	seen := map[packet.MAC]bool{}
	for in := 8; in < 8*addressLen; in++ {
		var flips [8 * macLen]int
		for i := range samples {
			a := bob
			a.QPN, a.GID[15] = verbs.QPN(i/250), byte(i%250)
			var b [addressLen]byte
			a.put(b[:])
			b[in/8] ^= 1 << (in % 8)
			before, after := a.MAC(), readAddress(b[:]).MAC()
			seen[before] = true
			if after[0]&3 != 2 {
				t.Fatalf("%v is not local and unicast", after)
			}
			for out := range flips {
				flips[out] += int((before[out/8] ^ after[out/8]) >> (out % 8) & 1)
			}
		}
		for out := 2; out < len(flips); out++ {
			if share := float64(flips[out]) / samples; math.Abs(share-0.5) > 0.1 {
				t.Errorf("bit %d of the address flips bit %d of the MAC in %.2f of cases", in, out, share)
			}
		}
	}
	if len(seen) != samples {
		t.Errorf("%d addresses share %d MACs", samples, len(seen))
	}
}

func TestText(t *testing.T) {
	if got := alice.String(); got != aliceText {
		t.Errorf("got %s", got)
	}
	for _, text := range []string{
		aliceText, strings.ToUpper(aliceText), " " + aliceText + "\r\n", strings.ReplaceAll(aliceText, ":", " "),
		strings.ReplaceAll(aliceText, ":", ""), "80000405 fe80:0000:0000:0000:0002:c902:0024:f636",
	} {
		var a Address
		if err := a.UnmarshalText([]byte(text)); err != nil || a != alice {
			t.Errorf("%q: got %v, %v", text, a, err)
		}
	}
	for _, text := range []string{"", "02:00:00:00:00:01", aliceText + ":00", aliceText + ":0", "8:0" + aliceText[2:], "g" + aliceText[1:]} {
		if a := bob; a.UnmarshalText([]byte(text)) == nil || a != bob {
			t.Errorf("%q was read as %v", text, a)
		}
	}
}

func FuzzText(f *testing.F) {
	f.Add([]byte(aliceText))
	f.Fuzz(func(t *testing.T, text []byte) {
		var a, again Address
		if a.UnmarshalText(text) != nil {
			return
		}
		written, err := a.MarshalText()
		if err != nil || again.UnmarshalText(written) != nil || again != a {
			t.Fatalf("%v came back as %v", a, again)
		}
	})
}

func TestGroups(t *testing.T) {
	for dst, want := range map[string]string{
		"255.255.255.255":          "ff12:401b:8001::ffff:ffff",
		"192.0.2.255":              "ff12:401b:8001::ffff:ffff",
		"224.0.0.1":                "ff12:401b:8001::1",
		"239.255.255.250":          "ff12:401b:8001::fff:fffa",
		"ff05::1":                  "ff12:601b:8001::1",
		"ff3e:1111:2222:3:4:5:6:7": "ff12:601b:8001:3:4:5:6:7",
		"ff02::1:ff00:1895":        "ff12:601b:8001::1:ff00:1895",
	} {
		if got := MGID(BroadcastMGID(0x0001), netip.MustParseAddr(dst)); got != gid(want) {
			t.Errorf("%s: got %v, want %s", dst, got, want)
		}
	}
	if got := MGID(gid("ff15:401b:ffff::ffff:ffff"), netip.IPv6LinkLocalAllNodes()); got != gid("ff15:601b:ffff::1") {
		t.Errorf("%v lacks the broadcast group's scope", got)
	}
	if got := UnderlayGroup(0x0102, bob.GID); got != gid("239.192.129.2") {
		t.Errorf("over IPv4: %v", got)
	}
	if got := UnderlayGroup(0x0102, carol.GID); got != gid("ff12:401b:8102::ffff:ffff") {
		t.Errorf("over IPv6: %v", got)
	}
}
