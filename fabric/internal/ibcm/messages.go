package ibcm

import (
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/verbs"
)

// In every message "local" means its sender and "remote" its receiver.

const (
	attrREQ mad.Attribute = 0x10 + iota
	attrMRA
	attrREJ
	attrREP
	attrRTU
	attrDREQ
	attrDREP
)

// commID is one end's name for a connection.
type commID uint32

// commIDs opens every message but the REQ.
type commIDs struct{ local, remote commID }

func (ids *commIDs) layout(c *cursor) {
	field(c, &ids.local, 32)
	field(c, &ids.remote, 32)
}

// subject is the message that an MRA or a REJ is about.
type subject uint8

const (
	aboutREQ subject = iota
	aboutREP
	aboutOther
)

const transportRC = 0

// req asks for a connection.
type req struct {
	localID            commID
	vendor             uint32
	service            ServiceID
	guid               verbs.GUID
	qkey               verbs.QKey
	qpn                verbs.QPN
	responderResources uint8
	localEECN          uint32
	initiatorDepth     uint8
	remoteEECN         uint32
	remoteTimeout      verbs.Timeout // how long the sender waits for an answer
	transport          uint8
	flowControl        bool
	psn                verbs.PSN     // the first that the sender expects to receive
	localTimeout       verbs.Timeout // how long the sender may take to answer
	retry              verbs.Retries
	pkey               verbs.PKey
	mtu                verbs.MTU
	rdcExists          bool
	rnrRetry           verbs.Retries // for the receiver's QP
	maxRetries         uint8
	srq                bool
	extendedTransport  uint8
	primary, alternate reqPath
	private            [92]byte
}

func (*req) attribute() mad.Attribute { return attrREQ }

func (m *req) layout(c *cursor) {
	field(c, &m.localID, 32)
	c.reserved(8)
	field(c, &m.vendor, 24)
	field(c, &m.service, 64)
	field(c, &m.guid, 64)
	c.reserved(32)
	field(c, &m.qkey, 32)
	field(c, &m.qpn, 24)
	field(c, &m.responderResources, 8)
	field(c, &m.localEECN, 24)
	field(c, &m.initiatorDepth, 8)
	field(c, &m.remoteEECN, 24)
	field(c, &m.remoteTimeout, 5)
	field(c, &m.transport, 2)
	c.flag(&m.flowControl)
	field(c, &m.psn, 24)
	field(c, &m.localTimeout, 5)
	field(c, &m.retry, 3)
	field(c, &m.pkey, 16)
	field(c, &m.mtu, 4)
	c.flag(&m.rdcExists)
	field(c, &m.rnrRetry, 3)
	field(c, &m.maxRetries, 4)
	c.flag(&m.srq)
	field(c, &m.extendedTransport, 3)
	m.primary.layout(c)
	m.alternate.layout(c)
	c.bytes(m.private[:])
}

type reqPath struct {
	localLID, remoteLID verbs.LID
	localGID, remoteGID verbs.GID
	flowLabel           uint32
	rate                uint8
	trafficClass        uint8
	hopLimit            uint8
	sl                  uint8
	subnetLocal         bool
	ackTimeout          verbs.Timeout
}

func (p *reqPath) layout(c *cursor) {
	field(c, &p.localLID, 16)
	field(c, &p.remoteLID, 16)
	c.bytes(p.localGID[:])
	c.bytes(p.remoteGID[:])
	field(c, &p.flowLabel, 20)
	c.reserved(6)
	field(c, &p.rate, 6)
	field(c, &p.trafficClass, 8)
	field(c, &p.hopLimit, 8)
	field(c, &p.sl, 4)
	c.flag(&p.subnetLocal)
	c.reserved(3)
	field(c, &p.ackTimeout, 5)
	c.reserved(3)
}

// rep accepts a REQ.
type rep struct {
	commIDs
	qkey               verbs.QKey
	qpn                verbs.QPN
	eecn               uint32
	psn                verbs.PSN // the first that the sender expects to receive
	vendor             [3]byte
	responderResources uint8
	initiatorDepth     uint8
	ackDelay           verbs.Timeout
	failover           uint8
	flowControl        bool
	rnrRetry           verbs.Retries // for the receiver's QP
	srq                bool
	guid               verbs.GUID
	private            [196]byte
}

// failoverUnsupported answers a REQ that has an alternate path.
const failoverUnsupported = 1

func (*rep) attribute() mad.Attribute { return attrREP }

func (m *rep) layout(c *cursor) {
	m.commIDs.layout(c)
	field(c, &m.qkey, 32)
	field(c, &m.qpn, 24)
	field(c, &m.vendor[0], 8)
	field(c, &m.eecn, 24)
	field(c, &m.vendor[1], 8)
	field(c, &m.psn, 24)
	field(c, &m.vendor[2], 8)
	field(c, &m.responderResources, 8)
	field(c, &m.initiatorDepth, 8)
	field(c, &m.ackDelay, 5)
	field(c, &m.failover, 2)
	c.flag(&m.flowControl)
	field(c, &m.rnrRetry, 3)
	c.flag(&m.srq)
	c.reserved(4)
	field(c, &m.guid, 64)
	c.bytes(m.private[:])
}

// rtu, "ready to use", accepts a REP.
type rtu struct {
	commIDs
	private [224]byte
}

func (*rtu) attribute() mad.Attribute { return attrRTU }

func (m *rtu) layout(c *cursor) {
	m.commIDs.layout(c)
	c.bytes(m.private[:])
}

// mra, "message receipt acknowledgement", asks for more time to answer.
type mra struct {
	commIDs
	about   subject
	timeout verbs.Timeout
	private [222]byte
}

func (*mra) attribute() mad.Attribute { return attrMRA }

func (m *mra) layout(c *cursor) {
	m.commIDs.layout(c)
	field(c, &m.about, 2)
	c.reserved(6)
	field(c, &m.timeout, 5)
	c.reserved(3)
	c.bytes(m.private[:])
}

// rej refuses or abandons a connection.
type rej struct {
	commIDs
	about subject
	rejectInfo
	private [148]byte
}

// rejectInfo is a reason with its additional reject information (ARI).
type rejectInfo struct {
	reason Reason
	ariLen uint8
	ari    [72]byte
}

func newRejectInfo(reason Reason, ari ...byte) rejectInfo {
	o := rejectInfo{reason: reason}
	o.ariLen = uint8(copy(o.ari[:], ari))
	return o
}

func (*rej) attribute() mad.Attribute { return attrREJ }

func (m *rej) layout(c *cursor) {
	m.commIDs.layout(c)
	field(c, &m.about, 2)
	c.reserved(6)
	field(c, &m.ariLen, 7)
	c.reserved(1)
	field(c, &m.reason, 16)
	c.bytes(m.ari[:])
	c.bytes(m.private[:])
}

// dreq asks to disconnect.
type dreq struct {
	commIDs
	remoteQPN verbs.QPN
	private   [220]byte
}

func (*dreq) attribute() mad.Attribute { return attrDREQ }

func (m *dreq) layout(c *cursor) {
	m.commIDs.layout(c)
	field(c, &m.remoteQPN, 24)
	c.reserved(8)
	c.bytes(m.private[:])
}

// drep answers a DREQ.
type drep struct {
	commIDs
	private [224]byte
}

func (*drep) attribute() mad.Attribute { return attrDREP }

func (m *drep) layout(c *cursor) {
	m.commIDs.layout(c)
	c.bytes(m.private[:])
}
