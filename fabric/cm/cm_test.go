package cm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

var now = time.Unix(1e9, 0)

// The tests read MADs by these attributes and offsets, not through the codec.
const (
	attrREQ, attrREJ, attrREP, attrRTU = 0x10, 0x12, 0x13, 0x14

	reqService, reqPrivate = 8, 140
	repPrivate, rtuPrivate = 36, 8
	rejReason, rejPrivate  = 10, 84
)

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}

func event(t *testing.T, m *Manager, kind EventKind) Event {
	t.Helper()
	e, _ := m.NextEvent()
	if e.Kind != kind {
		t.Fatalf("got event %d (%v), want %d", e.Kind, e.Cause, kind)
	}
	return e
}

type host struct {
	*Manager
	ifc Interface
}

// link joins two hosts on RoCE, and records the MADs between them.
type link struct {
	t      *testing.T
	a, b   host
	inBand bool
	tamper func(*mad.MAD)
	log    []mad.MAD
	qpn    verbs.QPN
}

func newLink(t *testing.T, portMTU, preferred verbs.MTU) *link {
	start := func(n byte, portMTU, preferred verbs.MTU) host {
		h := host{
			New(Config{Rand: rand.NewPCG(uint64(n), 0), Port: verbs.Port{
				LinkLayer: verbs.Ethernet, GID: verbs.GIDFromAddr(netip.AddrFrom4([4]byte{192, 0, 2, n})),
				GUID: verbs.GUID(n), MTU: portMTU, Burst: int(n) << 20,
			}}),
			Interface{QPN: 0x120 + verbs.QPN(n), PKey: 0x8001, ReceiveMTU: 65524, PathMTU: preferred},
		}
		h.Listen(h.ifc)
		return h
	}
	return &link{t: t, a: start(1, verbs.MTU4096, 0), b: start(2, portMTU, preferred), qpn: 10}
}

func (l *link) route(from, to host) Route {
	r := Route{Path: verbs.Path{DGID: to.port.GID, PKey: from.ifc.PKey}, QPN: verbs.GSIQPN, QKey: verbs.GSIQKey, Via: verbs.GSIQPN}
	if l.inBand {
		r.QPN, r.QKey, r.Via = to.ifc.QPN, 0x0b1b, from.ifc.QPN
	}
	return r
}

// settle carries MADs until there are no more.
func (l *link) settle() {
	carry := func(from, to host) bool {
		out, ok := from.NextMAD()
		if !ok {
			return false
		}
		out.Route.Path.MTU = 0
		equal(l.t, "route", out.Route, l.route(from, to))
		if l.tamper != nil {
			l.tamper(&out.MAD)
		}
		l.log = append(l.log, out.MAD)
		if err := to.Receive(now, l.route(to, from), out.MAD[:]); errors.Is(err, ErrMalformed) {
			l.t.Fatal(err)
		}
		return true
	}
	for busy := true; busy; {
		busy = carry(l.a, l.b) || carry(l.b, l.a)
	}
}

func (l *link) dial(from, to host) *Conn {
	l.qpn++
	c, err := from.Dial(now, Dial{
		Route: l.route(from, to), PeerQPN: to.ifc.QPN, Interface: from.ifc,
		QPN: l.qpn, AckTimeout: 14, Retry: 3, ResponseTimeout: 15, MaxRetries: 6,
	})
	equal(l.t, "error", err, nil)
	l.settle()
	return c
}

func (l *link) connect(from, to host) (requested, replied Event) {
	l.t.Helper()
	c := l.dial(from, to)
	requested = event(l.t, to.Manager, Requested)
	to.Accept(now, requested.Conn, l.qpn+1000, 4)
	l.settle()
	replied = event(l.t, from.Manager, Replied)
	equal(l.t, "the dialled connection", replied.Conn == c, true)
	from.Confirm(now, c)
	l.settle()
	event(l.t, to.Manager, Established)
	return requested, replied
}

// sent returns the data of the recorded MADs of one attribute.
func (l *link) sent(attr mad.Attribute) (all [][]byte) {
	for _, m := range l.log {
		if m.Header().Attribute == attr {
			all = append(all, m.Data())
		}
	}
	return all
}

func (l *link) wantREJs(want ...uint16) {
	l.t.Helper()
	var got []uint16
	for _, data := range l.sent(attrREJ) {
		got = append(got, binary.BigEndian.Uint16(data[rejReason:]))
	}
	if !slices.Equal(got, want) {
		l.t.Fatalf("got REJs %v, want %v", got, want)
	}
}

func TestConnectOnBothTransports(t *testing.T) {
	for _, inBand := range []bool{false, true} {
		l := newLink(t, verbs.MTU4096, 0)
		l.inBand = inBand
		requested, replied := l.connect(l.a, l.b)
		equal(t, "interface", requested.Interface, 0x122)
		equal(t, "route", requested.Route, l.route(l.b, l.a))
		equal(t, "dialler", requested.Peer, Peer{QPN: 0x121, ReceiveMTU: 65524, Marked: true, GUID: 1})
		equal(t, "listener", replied.Peer, Peer{QPN: 0x122, ReceiveMTU: 65524, Marked: true, GUID: 2})
		equal(t, "bursts", [2]int{requested.Params.Burst, replied.Params.Burst}, [2]int{1 << 20, 2 << 20})
		for _, p := range []verbs.RCParams{requested.Params, replied.Params} {
			p.RNRTimer = 1
			equal(t, "parameters", p.Validate(), nil)
		}
		equal(t, "allocations in Seen", testing.AllocsPerRun(100, func() { l.b.Seen(now, requested.Conn) }), 0)

		l.a.Disconnect(now, replied.Conn)
		l.settle()
		equal(t, "cause", event(t, l.b.Manager, Closed).Cause, Cause{Ending: Disconnected})
	}
}

func TestCreditsAreOfferedAndPromised(t *testing.T) {
	l := newLink(t, verbs.MTU4096, 0)
	l.a.ifc.Credits, l.b.ifc.Credits = true, true
	l.b.Listen(l.b.ifc)
	requested, replied := l.connect(l.a, l.b)
	equal(t, "dialler", requested.Peer, Peer{QPN: 0x121, ReceiveMTU: 65524, Marked: true, GUID: 1, Credits: true})
	equal(t, "listener", replied.Peer, Peer{QPN: 0x122, ReceiveMTU: 65524, Marked: true, GUID: 2, Credits: true})
	equal(t, "the bound that a released peer reads", string(l.sent(attrREQ)[0][reqPrivate+20:][:4]), "\x00\x00\x00\x00")
	equal(t, "the REP's version and features", string(l.sent(attrREP)[0][repPrivate+12:][:4]), "\x01\x00\x00\x04")
}

func TestWorkersAndClassAreTold(t *testing.T) {
	l := newLink(t, verbs.MTU4096, 0)
	l.a.ifc.Workers, l.a.ifc.Class, l.b.ifc.Workers = 2, 5, 8
	l.b.Listen(l.b.ifc)
	requested, replied := l.connect(l.a, l.b)
	equal(t, "dialler", requested.Peer, Peer{QPN: 0x121, ReceiveMTU: 65524, Marked: true, GUID: 1, Workers: 2, Class: 5})
	equal(t, "listener", replied.Peer, Peer{QPN: 0x122, ReceiveMTU: 65524, Marked: true, GUID: 2, Workers: 8})
	equal(t, "the REQ's version and features", string(l.sent(attrREQ)[0][reqPrivate+12:][:4]), "\x01\x00\x00\x02")
	equal(t, "the REQ's workers and class", string(l.sent(attrREQ)[0][reqPrivate+24:][:3]), "\x02\x05\x00")
	equal(t, "the REP's workers and class", string(l.sent(attrREP)[0][repPrivate+24:][:3]), "\x08\x00\x00")
}

func TestWorkersAreReadAsAPowerOfTwoOrNone(t *testing.T) {
	for _, c := range []struct {
		mark            string
		workers         byte
		want, wantClass int
	}{
		{"ipbd\x01\x00\x00\x02", 0, 1, 3},
		{"ipbd\x01\x00\x00\x02", 7, 4, 3},
		{"ipbd\x02\x00\x00\x02", 255, verbs.MaxQueues, 3},
		{"ipbd\x01\xff\xff\xfd", 4, 0, 0},
		{"none\x01\x00\x00\x02", 4, 0, 0},
	} {
		area := [92]byte{24: c.workers, 25: 3}
		copy(area[8:], c.mark)
		if peer, _ := parsePrivate(area[:]); peer.Workers != c.want || peer.Class != c.wantClass {
			t.Errorf("%+v is read as %+v", c, peer)
		}
	}
}

// RFC 4755 wants the private data in all four messages of the set-up.
func TestPrivateData(t *testing.T) {
	l := newLink(t, verbs.MTU1024, 0)
	l.connect(l.a, l.b)
	fromA := []byte("\x00\x00\x01\x21\x00\x00\xff\xf4ipbd\x01\x00\x00\x00\x00\x10\x00\x00\x00")
	fromB := []byte("\x00\x00\x01\x22\x00\x00\xff\xf4ipbd\x01\x00\x00\x00\x00\x20\x00\x00\x00")
	equal(t, "REQ", bytes.HasPrefix(l.sent(attrREQ)[0][reqPrivate:], fromA), true)
	equal(t, "REJ", bytes.HasPrefix(l.sent(attrREJ)[0][rejPrivate:], fromB), true)
	equal(t, "REP", bytes.HasPrefix(l.sent(attrREP)[0][repPrivate:], fromB), true)
	equal(t, "RTU", bytes.HasPrefix(l.sent(attrRTU)[0][rtuPrivate:], fromA), true)
}

func TestVetoIsHeardEachTime(t *testing.T) {
	l := newLink(t, verbs.MTU4096, verbs.MTU1024)
	for range 2 {
		requested, replied := l.connect(l.a, l.b)
		equal(t, "MTUs", [2]verbs.MTU{requested.Params.Path.MTU, replied.Params.Path.MTU}, [2]verbs.MTU{verbs.MTU1024, verbs.MTU1024})
		l.a.Disconnect(now, replied.Conn)
		l.settle()
		event(t, l.b.Manager, Closed)
	}
	_, replied := l.connect(l.b, l.a)
	equal(t, "MTU the other way", replied.Params.Path.MTU, verbs.MTU1024)
	l.wantREJs(26, 26)
}

func TestUnmarkedPeerIsHeldOnlyToThePort(t *testing.T) {
	l := newLink(t, verbs.MTU2048, verbs.MTU1024)
	l.tamper = func(m *mad.MAD) {
		if m.Header().Attribute == attrREQ {
			clear(m.Data()[reqPrivate+8:])
		}
	}
	requested, _ := l.connect(l.a, l.b)
	equal(t, "MTU", requested.Params.Path.MTU, verbs.MTU2048)
	equal(t, "marked", requested.Peer.Marked, false)
}

func TestPeerWithOnlyTheRFCService(t *testing.T) {
	l := newLink(t, verbs.MTU4096, 0)
	var dialled []uint64
	l.tamper = func(m *mad.MAD) {
		if service := m.Data()[reqService:]; m.Header().Attribute == attrREQ {
			dialled = append(dialled, binary.BigEndian.Uint64(service))
			service[0] &^= 0x10
		}
	}
	l.connect(l.a, l.b)
	l.connect(l.a, l.b)
	if want := []uint64{0x1000000000000122, 0x0100000000000122, 0x0100000000000122}; !slices.Equal(dialled, want) {
		t.Errorf("dialled %x, want %x", dialled, want)
	}
}

func TestNoService(t *testing.T) {
	for name, spoil := range map[string]func(*link){
		"unlistened":          func(l *link) { l.b.Unlisten(l.b.ifc.QPN) },
		"another interface":   func(l *link) { l.b.ifc.QPN++ },
		"another partition":   func(l *link) { l.b.Listen(Interface{QPN: l.b.ifc.QPN, PKey: 0x8002}) },
		"two limited members": func(l *link) { l.a.ifc.PKey, l.b.ifc.PKey = 1, 1; l.b.Listen(l.b.ifc) },
		"through another interface's QP": func(l *link) {
			l.inBand = true
			l.b.ifc.QPN++
			l.tamper = func(m *mad.MAD) {
				if m.Header().Attribute == attrREQ {
					m.Data()[reqService+7]--
				}
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLink(t, verbs.MTU4096, 0)
			spoil(l)
			l.dial(l.a, l.b)
			l.wantREJs(8, 8)
			equal(t, "ending", event(t, l.a.Manager, Closed).Cause.Ending, NoService)
		})
	}
}

func TestLimitedMemberKeepsItsKey(t *testing.T) {
	l := newLink(t, verbs.MTU4096, 0)
	l.b.ifc.PKey = 1
	l.b.Listen(l.b.ifc)
	requested, _ := l.connect(l.a, l.b)
	equal(t, "P_Key", requested.Params.Path.PKey, 1)
}

func TestRefused(t *testing.T) {
	l := newLink(t, verbs.MTU4096, 0)
	l.dial(l.a, l.b)
	l.b.Reject(now, event(t, l.b.Manager, Requested).Conn, NoResources)
	l.settle()
	equal(t, "cause", event(t, l.a.Manager, Closed).Cause.String(), "refused (REJ 3, no resources)")
}

func TestReplyWithNoRoom(t *testing.T) {
	l := newLink(t, verbs.MTU4096, 0)
	l.b.ifc.ReceiveMTU = 4
	l.b.Listen(l.b.ifc)
	l.dial(l.a, l.b)
	l.b.Accept(now, event(t, l.b.Manager, Requested).Conn, 99, 0)
	l.settle()
	equal(t, "dialler", event(t, l.a.Manager, Closed).Cause, Cause{Ending: BadReply})
	equal(t, "listener", event(t, l.b.Manager, Closed).Cause, Cause{Ending: Refused, Reason: ConsumerReject})
}

func FuzzPrivateData(f *testing.F) {
	f.Add(privateData(Interface{QPN: 0x404, ReceiveMTU: 65524}, 1<<20))
	f.Add(privateData(Interface{QPN: 0x404, ReceiveMTU: 65524, Workers: 200, Class: 255}, 0))
	f.Add([]byte("\xff\xff\xff\xff\xff\xff\xff\xffipbd\xff\xff\xff\xff\xff\xff\xff\xff"))
	f.Add([]byte("\x00\x00\x04\x04\x00\x00\xff\xf4none\x01\x00\x00\x01\x00\x10\x00\x00\x00\x40\x00\x00"))
	f.Fuzz(func(t *testing.T, b []byte) {
		var area [92]byte
		copy(area[:], b)
		peer, burst := parsePrivate(area[:])
		if peer.QPN > qpnMask || peer.ReceiveMTU < 0 || burst < 0 || !peer.Marked && (burst != 0 || peer.Credits || peer.Offloads != 0) {
			t.Fatalf("read %+v, burst %d", peer, burst)
		}
		if w := peer.Workers; w&(w-1) != 0 || w > verbs.MaxQueues || w == 0 && peer.Class != 0 || !peer.Marked && w != 0 {
			t.Fatalf("read %+v", peer)
		}
		again, burstAgain := parsePrivate(privateData(Interface{
			QPN: peer.QPN, ReceiveMTU: peer.ReceiveMTU, Credits: peer.Credits, ECN: peer.ECN, Offloads: peer.Offloads,
			Workers: peer.Workers, Class: peer.Class,
		}, burst))
		peer.Marked = true
		equal(t, "peer", again, peer)
		equal(t, "burst", burstAgain, burst)
	})
}

func TestEachOffloadHasItsBit(t *testing.T) {
	for kind, bit := range map[packet.Offloads]byte{packet.OffloadTCP: 0x80, packet.OffloadUDP: 0x40, packet.OffloadTunnel: 0x20} {
		b := privateData(Interface{Offloads: kind}, 0)
		peer, _ := parsePrivate(b)
		equal(t, "features", b[15], bit)
		equal(t, "offloads", peer.Offloads, kind)
	}
}
