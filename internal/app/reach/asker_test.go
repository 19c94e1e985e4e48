package reach

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/probe"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// Whatever comes, only a packet that holds the token answers a question.
func FuzzArrivals(f *testing.F) {
	const token = "\x11\x22\x33\x44\x55\x66\x77\x88"
	host := netip.MustParseAddrPort("192.0.2.2:4791")
	drep := mad.New(mad.Header{Class: mad.ClassCM, TID: be.Uint64([]byte(token)), Attribute: attrDREP})
	f.Add(probe.Seal(host, host, roce.Header{DestQPN: verbs.GSIQPN}, drep[:]))
	f.Add(probe.Question{}.Packet(host, host))
	f.Add([]byte("\x00\x00\x00\x00\x00\x00\x00\x00" + token))
	f.Fuzz(func(t *testing.T, packet []byte) {
		var r Result
		a := asker{sent: map[uint64]sent{be.Uint64([]byte(token)): {trial: &trial{Result: &r}}}}
		a.onDatagram(host.Addr(), packet, true)
		a.onICMP(host.Addr(), packet)
		parseError(packet)
		if r.Answered && !bytes.Contains(packet, []byte(token)) {
			t.Errorf("%x is taken for an answer", packet)
		}
	})
}
