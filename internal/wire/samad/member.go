package samad

import (
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/verbs"
)

// MemberLen is the size of a [MemberRecord].
const MemberLen = 52

// Components of a [MemberRecord]. MTU and rate include their selectors.
const (
	MemberMGID         Mask = 1 << 0
	MemberPortGID      Mask = 1 << 1
	MemberQKey         Mask = 1 << 2
	MemberMTU          Mask = 3 << 4
	MemberTrafficClass Mask = 1 << 6
	MemberPKey         Mask = 1 << 7
	MemberRate         Mask = 3 << 8
	MemberSL           Mask = 1 << 12
	MemberFlowLabel    Mask = 1 << 13
	MemberHopLimit     Mask = 1 << 14
	MemberJoinState    Mask = 1 << 16
)

// JoinState is a set of ways to belong to a group.
type JoinState uint8

// The ways that IPoIB uses.
const (
	FullMember JoinState = 1
	SendOnly   JoinState = 4
)

// MemberRecord is an MCMemberRecord: a multicast group, and one port's part in it.
type MemberRecord struct {
	MGID, PortGID verbs.GID
	QKey          verbs.QKey
	MLID          verbs.LID
	MTUSelector   Selector
	MTU           verbs.MTU
	TrafficClass  uint8
	PKey          verbs.PKey
	RateSelector  Selector
	Rate          uint8
	LifeSelector  Selector
	PacketLife    verbs.Timeout
	SL            uint8
	FlowLabel     uint32
	HopLimit      uint8
	Scope         uint8
	JoinState     JoinState
	Proxy         bool
}

// Attribute implements [Record].
func (MemberRecord) Attribute() mad.Attribute { return AttrMember }

// Append implements [Record].
func (r MemberRecord) Append(b []byte) []byte {
	b = append(append(b, r.MGID[:]...), r.PortGID[:]...)
	b = be.AppendUint32(b, uint32(r.QKey))
	b = be.AppendUint16(b, uint16(r.MLID))
	b = append(b, selected(r.MTUSelector, r.MTU), r.TrafficClass)
	b = be.AppendUint16(b, uint16(r.PKey))
	b = append(b, selected(r.RateSelector, r.Rate), selected(r.LifeSelector, r.PacketLife))
	b = be.AppendUint32(b, uint32(r.SL)<<28|r.FlowLabel&low20<<8|uint32(r.HopLimit))
	return append(b, r.Scope<<4|byte(r.JoinState)&0xf, bit(r.Proxy)<<7, 0, 0)
}

// ParseMember reads the record at the start of b.
func ParseMember(b []byte) (MemberRecord, error) {
	if len(b) < MemberLen {
		return MemberRecord{}, ErrLength
	}
	r := MemberRecord{
		MGID:         verbs.GID(b),
		PortGID:      verbs.GID(b[16:]),
		QKey:         verbs.QKey(be.Uint32(b[32:])),
		MLID:         verbs.LID(be.Uint16(b[36:])),
		TrafficClass: b[39],
		PKey:         verbs.PKey(be.Uint16(b[40:])),
		SL:           b[44] >> 4,
		FlowLabel:    be.Uint32(b[44:]) >> 8 & low20,
		HopLimit:     b[47],
		Scope:        b[48] >> 4,
		JoinState:    JoinState(b[48] & 0xf),
		Proxy:        b[49]>>7 == 1,
	}
	r.MTUSelector, r.MTU = selection[verbs.MTU](b[38])
	r.RateSelector, r.Rate = selection[uint8](b[42])
	r.LifeSelector, r.PacketLife = selection[verbs.Timeout](b[43])
	return r, nil
}
