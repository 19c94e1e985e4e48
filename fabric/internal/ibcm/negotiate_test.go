package ibcm

import (
	"slices"
	"testing"

	"github.com/ipoibd/ipoibd/internal/base/ring"

	"github.com/ipoibd/ipoibd/verbs"
)

func gidBytes(n int) []byte { g := gid(n); return g[:] }

// redirectTo returns a ClassPortInfo for QP 0x000107 of host 3, with Q_Key 0x0b1b and SL 2.
func redirectTo(lid, pkeyLow byte) rejectInfo {
	return newRejectInfo(ReasonRedirectCM, slices.Concat(
		make([]byte, 8), gidBytes(3), []byte{0, 0x20, 0, 0, 0, lid, 0xff, pkeyLow, 0, 0, 1, 7, 0, 0, 0x0b, 0x1b}, make([]byte, 32))...)
}

// objectTo answers h's next REQ with o.
func (h *host) objectTo(o rejectInfo) *req {
	h.t.Helper()
	msg := said[*req](h)
	must(h.t, h.hear(2, &rej{commIDs: commIDs{remote: msg.localID}, rejectInfo: o}))
	return msg
}

func TestSuggestions(t *testing.T) {
	const roce, ib = verbs.Ethernet, verbs.InfiniBand
	for name, c := range map[string]struct {
		link   verbs.LinkLayer
		o      rejectInfo
		change func(*req, *Route) // nil if the suggestion is of no use
	}{
		"lower MTU":      {roce, newRejectInfo(26, 0x20), func(m *req, _ *Route) { m.mtu = verbs.MTU512 }},
		"unnamed MTU":    {roce, newRejectInfo(26), func(m *req, _ *Route) { m.mtu = verbs.MTU1024 }},
		"same MTU":       {roce, newRejectInfo(26, 0x40), nil},
		"higher MTU":     {roce, newRejectInfo(26, 0x50), nil},
		"GID":            {roce, newRejectInfo(12, gidBytes(3)...), func(m *req, r *Route) { m.primary.remoteGID, r.Path.DGID = gid(3), gid(3) }},
		"own GID":        {roce, newRejectInfo(12, gidBytes(1)...), nil},
		"no GID":         {roce, newRejectInfo(12), nil},
		"cut GID":        {roce, newRejectInfo(12, gidBytes(3)[:15]...), nil},
		"other family":   {roce, newRejectInfo(12, slices.Concat([]byte{0xfe, 0x80}, make([]byte, 13), []byte{1})...), nil},
		"multicast GID":  {roce, newRejectInfo(25, append(gidBytes(3)[:12], 239, 1, 1, 1)...), nil},
		"LID":            {ib, newRejectInfo(13, 1, 2), func(m *req, _ *Route) { m.primary.remoteLID = 0x102 }},
		"multicast LID":  {ib, newRejectInfo(13, 0xc0, 0), nil},
		"LID on RoCE":    {roce, newRejectInfo(13, 1, 2), nil},
		"SL":             {ib, newRejectInfo(14, 0x30), func(m *req, _ *Route) { m.primary.sl = 3 }},
		"traffic class":  {roce, newRejectInfo(15, 0x68), func(m *req, _ *Route) { m.primary.trafficClass = 0x68 }},
		"hop limit":      {roce, newRejectInfo(16, 9), func(m *req, _ *Route) { m.primary.hopLimit = 9 }},
		"no hops":        {roce, newRejectInfo(16, 0), nil},
		"unknown router": {ib, newRejectInfo(16, 9), nil},
		"rate":           {ib, newRejectInfo(17, 3<<2), func(m *req, _ *Route) { m.primary.rate = 3 }},
		"unknown rate":   {ib, newRejectInfo(17, 63<<2), nil},
		"flow label":     {roce, newRejectInfo(32, 0x12, 0x34, 0x50), func(m *req, _ *Route) { m.primary.flowLabel = 0x12345 }},
		"port":           {roce, newRejectInfo(25, gidBytes(3)...), func(m *req, r *Route) { m.primary.remoteGID, r.Path.DGID = gid(3), gid(3) }},
		"port, no LID":   {ib, newRejectInfo(25, gidBytes(3)...), nil},
		"CM": {ib, redirectTo(9, 0xff), func(m *req, r *Route) {
			m.primary.remoteGID, m.primary.remoteLID = gid(3), 9
			r.Path.DGID, r.Path.DLID, r.Path.SL, r.QPN, r.QKey = gid(3), 9, 2, 0x107, 0x0b1b
		}},
		"CM, no LID":          {ib, redirectTo(0, 0xff), nil},
		"CM, other partition": {roce, redirectTo(0, 1), nil},
		"no suggestion":       {roce, newRejectInfo(28, 0x20), nil},
	} {
		t.Run(name, func(t *testing.T) {
			a, _ := pair(t)
			a.cfg.Port.LinkLayer, a.cfg.Port.MTU = c.link, verbs.MTU2048
			conn := a.dial(dialTo(2, 10))
			want := a.objectTo(c.o)
			if c.change == nil {
				a.closed(conn, Cause{Refused, c.o.reason})
				a.quiet()
				return
			}
			route, firstID := routeTo(2), want.localID
			c.change(want, &route)
			for range 2 { // the second round, then a new dial
				equal(t, "route", a.outgoing.At(0).Route, route)
				got := said[*req](a)
				equal(t, "ID reused", got.localID == firstID, false)
				want.localID, want.psn = got.localID, got.psn
				equal(t, "REQ", *got, *want)
				if c.o.reason == ReasonMTU {
					break // which a new dial does not remember
				}
				a.dial(dialTo(2, 10))
			}
		})
	}
}

func TestRoundsAreBounded(t *testing.T) {
	a, _ := pair(t)
	c := a.dial(dialTo(2, 10))
	for class := range byte(maxRounds + 1) {
		a.objectTo(newRejectInfo(ReasonTrafficClass, class+1))
	}
	a.closed(c, Cause{Refused, ReasonTrafficClass})
	a.quiet()
}

func TestNegotiationsFade(t *testing.T) {
	a, _ := pair(t)
	a.dial(dialTo(2, 10))
	a.objectTo(newRejectInfo(ReasonRedirectPort, gidBytes(3)...))
	a.runOut()
	a.outgoing = ring.Ring[Outgoing]{}

	a.dial(dialTo(2, 10))
	a.objectTo(newRejectInfo(ReasonMTU, 0x30))
	a.objectTo(newRejectInfo(ReasonSL, 0x30))
	a.outgoing = ring.Ring[Outgoing]{}
	a.dial(dialTo(2, 11))
	msg := said[*req](a)
	equal(t, "target after the redirect led nowhere", msg.primary.remoteGID, gid(2))
	equal(t, "MTU after a veto", msg.mtu, verbs.MTU4096)
	equal(t, "SL", msg.primary.sl, 3)
	a.dial(dialTo(4, 12))
	equal(t, "SL to another peer", said[*req](a).primary.sl, 0)

	a.now = a.now.Add(negotiatedLife)
	a.dial(dialTo(2, 13))
	equal(t, "SL much later", said[*req](a).primary.sl, 0)
}

func TestLateCopiesOfAVetoedRound(t *testing.T) {
	a, b := pair(t)
	b.cfg.Port.MTU = verbs.MTU1024
	a.dial(dialTo(2, 10))
	vetoed := pass[*req](a, b)
	pass[*rej](b, a)
	pass[*req](a, b)
	b.event(Requested)

	must(t, b.hear(1, vetoed))
	wantErr(t, a.hear(2, said[*rej](b)), ErrStray)
	a.quiet()
	b.quiet()
}
