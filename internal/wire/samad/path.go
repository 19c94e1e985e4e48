package samad

import (
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/verbs"
)

// PathLen is the size of a [PathRecord].
const PathLen = 64

// Components of a [PathRecord].
const (
	PathDGID    Mask = 1 << 2
	PathSGID    Mask = 1 << 3
	PathDLID    Mask = 1 << 4
	PathSLID    Mask = 1 << 5
	PathNumPath Mask = 1 << 12
	PathPKey    Mask = 1 << 13
	PathSL      Mask = 1 << 15
)

// PathRecord is the way from one port to another.
type PathRecord struct {
	ServiceID    uint64
	DGID, SGID   verbs.GID
	DLID, SLID   verbs.LID
	Raw          bool
	FlowLabel    uint32
	HopLimit     uint8
	TrafficClass uint8
	Reversible   bool
	NumPath      uint8
	PKey         verbs.PKey
	QoSClass     uint16
	SL           uint8
	MTUSelector  Selector
	MTU          verbs.MTU
	RateSelector Selector
	Rate         uint8
	LifeSelector Selector
	PacketLife   verbs.Timeout
	Preference   uint8
}

// Attribute implements [Record].
func (PathRecord) Attribute() mad.Attribute { return AttrPath }

// Append implements [Record].
func (r PathRecord) Append(b []byte) []byte {
	b = be.AppendUint64(b, r.ServiceID)
	b = append(append(b, r.DGID[:]...), r.SGID[:]...)
	b = be.AppendUint16(b, uint16(r.DLID))
	b = be.AppendUint16(b, uint16(r.SLID))
	b = be.AppendUint32(b, uint32(bit(r.Raw))<<31|r.FlowLabel&low20<<8|uint32(r.HopLimit))
	b = append(b, r.TrafficClass, bit(r.Reversible)<<7|r.NumPath&0x7f)
	b = be.AppendUint16(b, uint16(r.PKey))
	b = be.AppendUint16(b, r.QoSClass<<4|uint16(r.SL&0xf))
	b = append(b, selected(r.MTUSelector, r.MTU), selected(r.RateSelector, r.Rate), selected(r.LifeSelector, r.PacketLife))
	return append(b, r.Preference, 0, 0, 0, 0, 0, 0)
}

// ParsePath reads the record at the start of b.
func ParsePath(b []byte) (PathRecord, error) {
	if len(b) < PathLen {
		return PathRecord{}, ErrLength
	}
	r := PathRecord{
		ServiceID:    be.Uint64(b),
		DGID:         verbs.GID(b[8:]),
		SGID:         verbs.GID(b[24:]),
		DLID:         verbs.LID(be.Uint16(b[40:])),
		SLID:         verbs.LID(be.Uint16(b[42:])),
		Raw:          b[44]>>7 == 1,
		FlowLabel:    be.Uint32(b[44:]) >> 8 & low20,
		HopLimit:     b[47],
		TrafficClass: b[48],
		Reversible:   b[49]>>7 == 1,
		NumPath:      b[49] & 0x7f,
		PKey:         verbs.PKey(be.Uint16(b[50:])),
		QoSClass:     be.Uint16(b[52:]) >> 4,
		SL:           b[53] & 0xf,
		Preference:   b[57],
	}
	r.MTUSelector, r.MTU = selection[verbs.MTU](b[54])
	r.RateSelector, r.Rate = selection[uint8](b[55])
	r.LifeSelector, r.PacketLife = selection[verbs.Timeout](b[56])
	return r, nil
}

// Path returns r for an address handle or a QP. A hop limit above 1 leaves the subnet.
func (r PathRecord) Path() verbs.Path {
	return verbs.Path{
		DGID: r.DGID, DLID: r.DLID, SLID: r.SLID, PKey: r.PKey, SL: r.SL, MTU: r.MTU, Rate: r.Rate,
		Global: r.HopLimit > 1, HopLimit: r.HopLimit, TrafficClass: r.TrafficClass, FlowLabel: r.FlowLabel,
	}
}
