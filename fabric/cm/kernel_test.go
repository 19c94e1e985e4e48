package cm

import (
	"encoding/binary"
	"fmt"
	"testing"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/test/capture"
	"github.com/ipoibd/ipoibd/verbs"
)

// script makes a manager draw the numbers that a recorded kernel drew.
type script []uint64

func (s *script) Uint64() uint64 {
	v := (*s)[0]
	*s = (*s)[1:]
	return v
}

// handshake is a connection between two Linux IPoIB hosts in infiniband.pcap.
type handshake struct {
	req, rep, rtu   *mad.MAD
	active, passive verbs.Port
	dataQPN         verbs.QPN // where the first data went
	dataPSN         verbs.PSN
}

func read24(b []byte) uint32 { return binary.BigEndian.Uint32(b) >> 8 }

func eachHandshake(t *testing.T, test func(*testing.T, handshake)) {
	frames := capture.InfiniBand(t)
	// The frames of REQ, REP, RTU and first data.
	for _, n := range [][4]int{{7, 8, 9, 10}, {27, 28, 29, 30}, {34, 35, 37, 36}} {
		at := func(i int) *mad.MAD { return (*mad.MAD)(capture.Payload(frames[n[i]-1].Data)) }
		port := func(lid uint16, gid, guid []byte) verbs.Port {
			return verbs.Port{
				LinkLayer: verbs.InfiniBand, LID: verbs.LID(lid), GID: verbs.GID(gid),
				GUID: verbs.GUID(binary.BigEndian.Uint64(guid)), MTU: verbs.MTU2048, AckTimeout: 15,
			}
		}
		h := handshake{req: at(0), rep: at(1), rtu: at(2)}
		first, data := frames[n[0]-1], frames[n[3]-1].Data
		h.active = port(first.SLID, h.req.Data()[56:], h.req.Data()[16:])
		h.passive = port(first.DLID, h.req.Data()[72:], h.rep.Data()[28:])
		h.dataQPN, h.dataPSN = verbs.QPN(read24(data[5:])), verbs.PSN(read24(data[9:]))
		t.Run(fmt.Sprint("frame ", n[0]), func(t *testing.T) { test(t, h) })
	}
}

// byLID is the route of a MAD that had no GRH.
func byLID(from, to verbs.Port) Route {
	return Route{
		Path: verbs.Path{SLID: from.LID, DLID: to.LID, PKey: verbs.DefaultPKey},
		QPN:  verbs.GSIQPN, QKey: verbs.GSIQKey, Via: verbs.GSIQPN,
	}
}

func linuxInterface(private []byte) Interface {
	return Interface{QPN: verbs.QPN(read24(private[1:])), PKey: verbs.DefaultPKey, ReceiveMTU: 65524}
}

// wantAsLinux checks that m's next MAD is Linux's, up to an offset in its data.
func wantAsLinux(t *testing.T, m *Manager, route Route, linux mad.MAD, end int) {
	t.Helper()
	out, _ := m.NextMAD()
	equal(t, "route", out.Route, route)
	equal(t, "MAD", fmt.Sprintf("%x", out.MAD[:mad.HeaderLen+end]), fmt.Sprintf("%x", linux[:mad.HeaderLen+end]))
}

func TestAcceptLinux(t *testing.T) {
	eachHandshake(t, func(t *testing.T, h handshake) {
		for _, dataFirst := range []bool{false, true} {
			m := New(Config{Port: h.passive, Rand: &script{uint64(h.dataPSN), uint64(binary.BigEndian.Uint32(h.rep.Data()))}})
			ifc := linuxInterface(h.rep.Data()[repPrivate:])
			ifc.PathMTU = verbs.MTU1024 // a preference that Linux must not be held to
			m.Listen(ifc)
			from := byLID(h.passive, h.active)
			equal(t, "REQ", m.Receive(now, from, h.req[:]), nil)

			e := event(t, m, Requested)
			equal(t, "interface", e.Interface, ifc.QPN)
			equal(t, "peer", e.Peer, Peer{QPN: linuxInterface(h.req.Data()[reqPrivate:]).QPN, ReceiveMTU: 65524, GUID: h.active.GUID})
			path := from.Path
			path.DGID, path.MTU, path.Rate = h.active.GID, verbs.MTU2048, h.req.Data()[91]
			equal(t, "parameters", e.Params, verbs.RCParams{
				Path: path, RemoteQPN: verbs.QPN(read24(h.req.Data()[32:])), RecvPSN: h.dataPSN, AckTimeout: 19})

			m.Accept(now, e.Conn, h.dataQPN, 0)
			wantAsLinux(t, m, from, *h.rep, repPrivate+8)
			if dataFirst {
				m.Seen(now, e.Conn)
			} else {
				equal(t, "RTU from another LID", m.Receive(now, byLID(h.passive, verbs.Port{LID: 99}), h.rtu[:]), ErrStray)
				equal(t, "RTU", m.Receive(now, from, h.rtu[:]), nil)
			}
			event(t, m, Established)
			equal(t, "late RTU", m.Receive(now, from, h.rtu[:]), nil)
			event(t, m, 0)
		}
	})
}

func TestDialLinux(t *testing.T) {
	eachHandshake(t, func(t *testing.T, h handshake) {
		m := New(Config{Port: h.active, Rand: &script{0, uint64(binary.BigEndian.Uint32(h.req.Data())), h.req.Header().TID}})
		peer := linuxInterface(h.rep.Data()[repPrivate:])
		from := byLID(h.active, h.passive)
		to := from
		to.Path.DGID, to.Path.MTU, to.Path.Rate = h.passive.GID, verbs.MTU2048, h.req.Data()[91]
		c, err := m.Dial(now, Dial{
			Route: to, PeerQPN: peer.QPN, Interface: linuxInterface(h.req.Data()[reqPrivate:]),
			QPN: verbs.QPN(read24(h.req.Data()[32:])), AckTimeout: 19, ResponseTimeout: 20, MaxRetries: 15,
		})
		equal(t, "error", err, nil)
		req := *h.req
		req.Data()[35] = 0 // Linux offers to serve RDMA READs, and we do not
		wantAsLinux(t, m, to, req, reqPrivate+8)

		equal(t, "REP", m.Receive(now, from, h.rep[:]), nil)
		e := event(t, m, Replied)
		equal(t, "peer", e.Peer, Peer{QPN: peer.QPN, ReceiveMTU: 65524, GUID: h.passive.GUID})
		equal(t, "parameters", e.Params, verbs.RCParams{Path: to.Path, RemoteQPN: h.dataQPN, SendPSN: h.dataPSN, AckTimeout: 19})
		m.Confirm(now, c)
		wantAsLinux(t, m, from, *h.rtu, rtuPrivate)
	})
}
