package samad

import (
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/verbs"
)

// Sizes in bytes.
const (
	InformLen  = 36
	NoticeLen  = 80
	detailsLen = 54
)

// Trap numbers a kind of generic notice.
type Trap uint16

// The traps that concern a host.
const (
	TrapInService    Trap = 64
	TrapOutOfService Trap = 65
	TrapGroupCreated Trap = 66
	TrapGroupDeleted Trap = 67
	TrapUnPath       Trap = 68
)

// The type and the producer of all those.
const (
	typeSubnetManagement = 3
	producerClassManager = 4
)

// InformInfo starts or ends a subscription to notices.
type InformInfo struct {
	GID               verbs.GID
	FirstLID, LastLID verbs.LID
	Generic           bool
	Subscribe         bool
	Type              uint16
	Trap              Trap
	QPN               verbs.QPN
	ResponseTime      verbs.Timeout
	Producer          uint32
}

// Subscription asks for a trap at QP 1, whatever port it concerns and whoever raises it.
func Subscription(trap Trap, subscribe bool) InformInfo {
	const anyType, anyProducer, aboutASecond = 0xffff, low24, 18
	return InformInfo{
		FirstLID: verbs.PermissiveLID, Generic: true, Subscribe: subscribe, Type: anyType, Trap: trap,
		QPN: verbs.GSIQPN, ResponseTime: aboutASecond, Producer: anyProducer,
	}
}

// Attribute implements [Record].
func (InformInfo) Attribute() mad.Attribute { return AttrInformInfo }

// Append implements [Record].
func (r InformInfo) Append(b []byte) []byte {
	b = append(b, r.GID[:]...)
	b = be.AppendUint16(b, uint16(r.FirstLID))
	b = be.AppendUint16(b, uint16(r.LastLID))
	b = append(b, 0, 0, bit(r.Generic), bit(r.Subscribe))
	b = be.AppendUint16(b, r.Type)
	b = be.AppendUint16(b, uint16(r.Trap))
	b = be.AppendUint32(b, uint32(r.QPN)<<8|uint32(r.ResponseTime&verbs.MaxTimeout))
	return be.AppendUint32(b, r.Producer&low24)
}

// ParseInform reads the record at the start of b.
func ParseInform(b []byte) (InformInfo, error) {
	if len(b) < InformLen {
		return InformInfo{}, ErrLength
	}
	return InformInfo{
		GID:          verbs.GID(b),
		FirstLID:     verbs.LID(be.Uint16(b[16:])),
		LastLID:      verbs.LID(be.Uint16(b[18:])),
		Generic:      b[22] != 0,
		Subscribe:    b[23] != 0,
		Type:         be.Uint16(b[24:]),
		Trap:         Trap(be.Uint16(b[26:])),
		QPN:          verbs.QPN(be.Uint32(b[28:]) >> 8),
		ResponseTime: verbs.Timeout(b[31]) & verbs.MaxTimeout,
		Producer:     be.Uint32(b[32:]) & low24,
	}, nil
}

// Notice is news of the subnet, which comes in a Report.
type Notice struct {
	Generic   bool // if not, Producer and Trap are a vendor's
	Type      uint8
	Producer  uint32
	Trap      Trap
	IssuerLID verbs.LID
	Toggle    bool
	Count     uint16
	Details   [detailsLen]byte
	IssuerGID verbs.GID
}

const subjectOffset = 6

func newNotice(trap Trap) Notice {
	return Notice{Generic: true, Type: typeSubnetManagement, Producer: producerClassManager, Trap: trap}
}

// GIDNotice returns one of traps 64 to 67, which still lacks its issuer.
func GIDNotice(trap Trap, subject verbs.GID) Notice {
	n := newNotice(trap)
	copy(n.Details[subjectOffset:], subject[:])
	return n
}

// Subject returns the port or the group that traps 64 to 67 are about.
func (n Notice) Subject() verbs.GID { return verbs.GID(n.Details[subjectOffset:]) }

// Attribute implements [Record].
func (Notice) Attribute() mad.Attribute { return AttrNotice }

// Append implements [Record].
func (n Notice) Append(b []byte) []byte {
	b = be.AppendUint32(b, uint32(bit(n.Generic)<<7|n.Type&0x7f)<<24|n.Producer&low24)
	b = be.AppendUint16(b, uint16(n.Trap))
	b = be.AppendUint16(b, uint16(n.IssuerLID))
	b = be.AppendUint16(b, uint16(bit(n.Toggle))<<15|n.Count&0x7fff)
	return append(append(b, n.Details[:]...), n.IssuerGID[:]...)
}

// ParseNotice reads the record at the start of b.
func ParseNotice(b []byte) (Notice, error) {
	if len(b) < NoticeLen {
		return Notice{}, ErrLength
	}
	return Notice{
		Generic:   b[0]>>7 == 1,
		Type:      b[0] & 0x7f,
		Producer:  be.Uint32(b) & low24,
		Trap:      Trap(be.Uint16(b[4:])),
		IssuerLID: verbs.LID(be.Uint16(b[6:])),
		Toggle:    b[8]>>7 == 1,
		Count:     be.Uint16(b[8:]) & 0x7fff,
		Details:   [detailsLen]byte(b[10:]),
		IssuerGID: verbs.GID(b[64:]),
	}, nil
}
