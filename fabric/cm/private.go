package cm

import (
	"encoding/binary"
	"math"
	"math/bits"

	"github.com/ipoibd/ipoibd/fabric/internal/ibcm"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

// A service ID is a prefix and the UD QPN of the interface that is dialled.
// Linux has the prefix of RFC 4755 shifted by four bits, and knows no other.
const (
	linuxService ibcm.ServiceID = 0x1000000000000000
	rfcService   ibcm.ServiceID = 0x0100000000000000
)

const qpnMask = 0xffffff

func interfaceOf(service ibcm.ServiceID) (qpn verbs.QPN, ok bool) {
	prefix := service &^ qpnMask
	return verbs.QPN(service & qpnMask), prefix == linuxService || prefix == rfcService
}

// The private data of REQ, REP, RTU and REJ is RFC 4755's eight bytes, and then
// ipoibd's mark, where other implementations leave zeros:
//
//	 0  reserved:8, UD QPN:24
//	 4  receive MTU:32
//	 8  magic, "ipbd"
//	12  version:8, feature bits:24
//	16  burst in bytes:32
//	20  zero:32, where an earlier ipoibd may state a bound on its TCP flows
//	24  workers:8, class:8
//
// Unknown feature bits are ignored, and a later version may only add fields.
const (
	magic   = "ipbd"
	version = 1

	// In byte 15. An earlier ipoibd may set 0x01, which concerns that bound.
	featureClasses       = 0x02
	featureCredits       = 0x04
	featureECN           = 0x08
	featureTunnelOffload = 0x20
	featureUDPOffload    = 0x40
	featureTCPOffload    = 0x80
)

var offloadFeatures = map[packet.Offloads]byte{
	packet.OffloadTCP: featureTCPOffload, packet.OffloadUDP: featureUDPOffload, packet.OffloadTunnel: featureTunnelOffload,
}

// encapLen is the size of the IPoIB header, which a receive MTU counts.
const encapLen = 4

func privateData(ifc Interface, burst int) []byte {
	b := binary.BigEndian.AppendUint32(nil, uint32(ifc.QPN)&qpnMask)
	b = binary.BigEndian.AppendUint32(b, uint32(ifc.ReceiveMTU))
	b = append(b, magic...)
	var features byte
	if ifc.Credits {
		features |= featureCredits
	}
	if ifc.ECN {
		features |= featureECN
	}
	for kind, bit := range offloadFeatures {
		if ifc.Offloads.Has(kind) {
			features |= bit
		}
	}
	if ifc.Workers > 0 {
		features |= featureClasses
	}
	b = append(b, version, 0, 0, features)
	b = binary.BigEndian.AppendUint32(b, uint32(burst))
	return append(b, 0, 0, 0, 0, byte(ifc.Workers), byte(ifc.Class))
}

// parsePrivate reads the private area of a CM message, which is always long enough.
func parsePrivate(b []byte) (p Peer, burst int) {
	size := func(at int) int { return int(min(binary.BigEndian.Uint32(b[at:]), math.MaxInt32)) }
	p = Peer{
		QPN:        verbs.QPN(binary.BigEndian.Uint32(b) & qpnMask),
		ReceiveMTU: size(4),
		Marked:     string(b[8:12]) == magic && b[12] >= version,
	}
	if p.Marked {
		burst = size(16)
		p.Credits, p.ECN = b[15]&featureCredits != 0, b[15]&featureECN != 0
		for kind, bit := range offloadFeatures {
			if b[15]&bit != 0 {
				p.Offloads |= kind
			}
		}
	}
	if p.Marked && b[15]&featureClasses != 0 {
		// A later version may have more workers. Its classes beyond ours are then refused.
		p.Workers, p.Class = 1<<(bits.Len8(min(max(b[24], 1), verbs.MaxQueues))-1), int(b[25])
	}
	return p, burst
}
