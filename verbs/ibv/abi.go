package ibv

import (
	"github.com/ipoibd/ipoibd/internal/sys/dl"
	"github.com/ipoibd/ipoibd/verbs"
)

// This file is the part of <infiniband/verbs.h> that the package uses, for
// 64-bit machines. A test checks every tagged field against the header.

// The starts of objects that the library allocates.
type (
	cContext struct {
		_              [12]uintptr
		pollCQ         dl.Func `c:"ops.poll_cq"`
		reqNotifyCQ    dl.Func `c:"ops.req_notify_cq"`
		_              [7]uintptr
		postSRQRecv    dl.Func `c:"ops.post_srq_recv"`
		_              [4]uintptr
		postSend       dl.Func `c:"ops.post_send"`
		postRecv       dl.Func `c:"ops.post_recv"`
		_              [5]uintptr
		_              int32
		asyncFD        int32 `c:"async_fd"`
		numCompVectors int32 `c:"num_comp_vectors"`
	}
	cChannel struct {
		_  uintptr
		fd int32 `c:"fd"`
	}
	cMR struct {
		_    [4]uintptr
		_    uint32
		lkey uint32 `c:"lkey"`
	}
	cQP struct {
		_   [6]uintptr
		_   uint32
		qpn verbs.QPN `c:"qp_num"`
	}
)

type cDeviceAttr struct {
	_         [12]uint64
	_         [3]uint32
	maxQP     int32 `c:"max_qp"`
	maxQPWR   int32 `c:"max_qp_wr"`
	_         [4]int32
	maxCQE    int32 `c:"max_cqe"`
	_         [13]int32
	maxGroups int32 `c:"max_mcast_grp"`
	_         [5]int32
	maxSRQ    int32 `c:"max_srq"`
	maxSRQWR  int32 `c:"max_srq_wr"`
	_         int32
	_         uint16
	ackDelay  verbs.Timeout `c:"local_ca_ack_delay"`
}

type cPortAttr struct {
	_         int32
	maxMTU    int32 `c:"max_mtu"`
	activeMTU int32 `c:"active_mtu"`
	_         [35]uint8
	flags     uint8 `c:"flags"`
	_         [80]uint8
}

type cSRQAttr struct {
	maxWR  uint32 `c:"max_wr"`
	maxSGE uint32 `c:"max_sge"`
	limit  uint32 `c:"srq_limit"`
}

type cSRQInitAttr struct {
	_    uintptr
	attr cSRQAttr `c:"attr"`
}

type cQPInitAttr struct {
	_          uintptr
	sendCQ     uintptr `c:"send_cq"`
	recvCQ     uintptr `c:"recv_cq"`
	srq        uintptr `c:"srq"`
	maxSendWR  uint32  `c:"cap.max_send_wr"`
	maxRecvWR  uint32  `c:"cap.max_recv_wr"`
	maxSendSGE uint32  `c:"cap.max_send_sge"`
	maxRecvSGE uint32  `c:"cap.max_recv_sge"`
	maxInline  uint32  `c:"cap.max_inline_data"`
	qpType     uint32  `c:"qp_type"`
	_          int32
}

type cAHAttr struct {
	_            [0]uint64
	dgid         verbs.GID `c:"grh.dgid"`
	flowLabel    uint32    `c:"grh.flow_label"`
	sgidIndex    uint8     `c:"grh.sgid_index"`
	hopLimit     uint8     `c:"grh.hop_limit"`
	trafficClass uint8     `c:"grh.traffic_class"`
	_            uint8
	dlid         verbs.LID `c:"dlid"`
	sl           uint8     `c:"sl"`
	pathBits     uint8     `c:"src_path_bits"`
	rate         uint8     `c:"static_rate"`
	global       bool      `c:"is_global"`
	port         uint8     `c:"port_num"`
}

type cQPAttr struct {
	state     uint32 `c:"qp_state"`
	_         uint32
	pathMTU   uint32 `c:"path_mtu"`
	_         uint32
	qkey      verbs.QKey `c:"qkey"`
	recvPSN   verbs.PSN  `c:"rq_psn"`
	sendPSN   verbs.PSN  `c:"sq_psn"`
	remoteQPN verbs.QPN  `c:"dest_qp_num"`
	_         [6]uint32
	ah        cAHAttr `c:"ah_attr"`
	_         cAHAttr
	pkeyIndex uint16 `c:"pkey_index"`
	_         [6]uint8
	rnrTimer  uint8         `c:"min_rnr_timer"`
	port      uint8         `c:"port_num"`
	timeout   verbs.Timeout `c:"timeout"`
	retry     verbs.Retries `c:"retry_cnt"`
	rnrRetry  verbs.Retries `c:"rnr_retry"`
	_         [2]uint32
}

type cSGE struct {
	addr   uintptr `c:"addr"`
	length uint32  `c:"length"`
	lkey   uint32  `c:"lkey"`
}

type cRecvWR struct {
	id     workID  `c:"wr_id"`
	next   uintptr `c:"next"`
	sge    uintptr `c:"sg_list"`
	numSGE int32   `c:"num_sge"`
}

type cSendWR struct {
	id         workID  `c:"wr_id"`
	next       uintptr `c:"next"`
	sge        uintptr `c:"sg_list"`
	numSGE     int32   `c:"num_sge"`
	opcode     uint32  `c:"opcode"`
	flags      uint32  `c:"send_flags"`
	_          uint32
	ah         uintptr    `c:"wr.ud.ah"`
	remoteQPN  verbs.QPN  `c:"wr.ud.remote_qpn"`
	remoteQKey verbs.QKey `c:"wr.ud.remote_qkey"`
	_          [9]uint64
}

// cWC is a completion. Unless it succeeded, only id, status and qpn are valid.
type cWC struct {
	id     workID `c:"wr_id"`
	status uint32 `c:"status"`
	_      [2]uint32
	length uint32 `c:"byte_len"`
	_      uint32
	qpn    verbs.QPN `c:"qp_num"`
	srcQPN verbs.QPN `c:"src_qp"`
	flags  uint32    `c:"wc_flags"`
	_      uint16
	slid   verbs.LID `c:"slid"`
	sl     uint8     `c:"sl"`
}

type cAsyncEvent struct {
	element uintptr `c:"element"` // an object, or a port number in the first four bytes
	kind    uint32  `c:"event_type"`
}

const (
	accessLocalWrite = 1
	srqAttrLimit     = 2
	opcodeWrite      = 0
	opcodeSend       = 2
	sendSignaled     = 2
	sendInline       = 8
	wcHasGRH         = 1
	portNeedsGRH     = 1

	qpTypeRC = 2
	qpTypeUD = 4

	stateReset = 0
	stateInit  = 1
	stateRTR   = 2
	stateRTS   = 3
	stateError = 6
)

// The fields of cQPAttr that a transition sets.
const (
	attrState           = 1 << 0
	attrAccessFlags     = 1 << 3
	attrPKeyIndex       = 1 << 4
	attrPort            = 1 << 5
	attrQKey            = 1 << 6
	attrAV              = 1 << 7
	attrPathMTU         = 1 << 8
	attrTimeout         = 1 << 9
	attrRetry           = 1 << 10
	attrRNRRetry        = 1 << 11
	attrRecvPSN         = 1 << 12
	attrMaxRdAtomic     = 1 << 13
	attrRNRTimer        = 1 << 15
	attrSendPSN         = 1 << 16
	attrMaxDestRdAtomic = 1 << 17
	attrRemoteQPN       = 1 << 20
)

const (
	eventCQError        = 0
	eventQPFatal        = 1
	eventQPRequestError = 2
	eventQPAccessError  = 3
	eventDeviceFatal    = 8
	eventPortActive     = 9
	eventPortError      = 10
	eventLIDChange      = 11
	eventPKeyChange     = 12
	eventSMChange       = 13
	eventSRQError       = 14
	eventSRQLimit       = 15
	eventLastWQE        = 16
	eventReregister     = 17
	eventGIDChange      = 18
)
