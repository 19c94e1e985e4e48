package soft

import (
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

func TestUDQPNSurvivesARestart(t *testing.T) {
	qpn := func(addr netip.Addr, pkey verbs.PKey, seed uint64) verbs.QPN {
		d := must(New(newRig(0).Attach(addr, 1500), nil, seed))
		return must(d.CreateUD(verbs.UDConfig{PKey: pkey, SendDepth: 1, RecvDepth: 1})).QPN()
	}
	// Every host's MAC follows from this number, so it must never change.
	const want = 0x5ea64b
	if got := qpn(addrA, 0xffff, 1); got != want || qpn(addrA, 0x7fff, 2) != want {
		t.Errorf("QPN %v, want %v whatever the seed and the membership bit", got, verbs.QPN(want))
	}
	if qpn(addrB, 0xffff, 1) == want || qpn(addrA, 0x8001, 1) == want {
		t.Error("another host or partition has the same QPN")
	}
}

func TestPathMTUFollowsTheUnderlay(t *testing.T) {
	for link, want := range map[int]verbs.MTU{336: verbs.MTU256, 1500: verbs.MTU1024, 4175: verbs.MTU2048, 4176: verbs.MTU4096, 65536: verbs.MTU4096} {
		if got := must(New(newRig(0).Attach(addrA, link), nil, 0)).Port().MTU; got != want {
			t.Errorf("underlay MTU %d gives %v, want %v", link, got, want)
		}
	}
	if _, err := New(newRig(0).Attach(addrA, 335), nil, 0); err == nil {
		t.Error("an MTU of 335 was accepted")
	}
}

func TestListedPeerGetsMulticastOnce(t *testing.T) {
	group := verbs.GIDFromAddr(netip.MustParseAddr("239.192.255.255"))
	for _, filtered := range []bool{false, true} {
		r := newRig(0)
		r.Filter = func(p underlay.Packet) bool { return !filtered || !p.Dst.IsMulticast() }
		a, b := r.add(addrA, addrB), r.add(addrB)
		c := verbs.UDConfig{PKey: 0xffff, QKey: 7, SendDepth: 8, RecvDepth: 16}
		tx, rx := must(a.CreateUD(c)), must(b.CreateUD(c))
		check(rx.Attach(group, 0))
		to := verbs.Destination{AH: must(a.CreateAH(verbs.Path{DGID: group})), QPN: verbs.MulticastQPN, QKey: 7}
		for range 8 {
			check(rx.PostRecv(0, buffer(100)))
			check(rx.PostRecv(0, buffer(100)))
			check(tx.PostSend(0, buffer(10), to))
		}
		if r.run(0); len(b.done) != 8 || !b.done[0].From.Multicast {
			t.Errorf("multicast filtered %v: 8 datagrams arrived as %+v", filtered, b.done)
		}
	}
}

// narrowLink is congested once it has been given a datagram, until the test takes that.
type narrowLink struct {
	underlay.Link
	from verbs.QPN
}

func (l *narrowLink) Send(_ netip.Addr, h *roce.Header, _ []byte) { l.from = h.SrcQPN }
func (*narrowLink) Bundled() bool                                 { return false }
func (l *narrowLink) Congested() bool                             { return l.from != 0 }

func TestDatagramQPsTakeTurnsOnACongestedLink(t *testing.T) {
	link := &narrowLink{Link: newRig(0).Attach(addrA, 1500)}
	d := must(New(link, nil, 0))
	to := verbs.Destination{AH: must(d.CreateAH(verbs.Path{DGID: verbs.GIDFromAddr(addrB)}))}
	for key := range verbs.PKey(3) {
		qp := must(d.CreateUD(verbs.UDConfig{PKey: 0x8001 + key, SendDepth: 8, RecvDepth: 1}))
		for range 8 {
			check(qp.PostSend(0, buffer(10), to))
		}
	}
	served := map[verbs.QPN]bool{}
	for range 3 {
		d.Flush(time.Time{})
		d.Flush(time.Time{}) // to no effect
		served[link.from], link.from = true, 0
	}
	if len(served) != 3 {
		t.Errorf("only %v have had a turn", served)
	}
}
