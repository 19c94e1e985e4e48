package ibv

import (
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/abi"
	"github.com/ipoibd/ipoibd/verbs"
)

func TestABI(t *testing.T) {
	h := &abi.Header{Name: "infiniband/verbs.h"}
	abi.Fields[cContext](h, "struct ibv_context")
	abi.Fields[cChannel](h, "struct ibv_comp_channel")
	abi.Fields[cMR](h, "struct ibv_mr")
	abi.Fields[cQP](h, "struct ibv_qp")
	abi.Room[cPortAttr](h, "struct ibv_port_attr")
	abi.Struct[cDeviceAttr](h, "struct ibv_device_attr")
	abi.Struct[cSRQAttr](h, "struct ibv_srq_attr")
	abi.Struct[cSRQInitAttr](h, "struct ibv_srq_init_attr")
	abi.Struct[cQPInitAttr](h, "struct ibv_qp_init_attr")
	abi.Struct[cAHAttr](h, "struct ibv_ah_attr")
	abi.Struct[cQPAttr](h, "struct ibv_qp_attr")
	abi.Struct[cSGE](h, "struct ibv_sge")
	abi.Struct[cRecvWR](h, "struct ibv_recv_wr")
	abi.Struct[cSendWR](h, "struct ibv_send_wr")
	abi.Struct[cWC](h, "struct ibv_wc")
	abi.Struct[cAsyncEvent](h, "struct ibv_async_event")

	for name, value := range map[string]uint64{
		"IBV_ACCESS_LOCAL_WRITE": accessLocalWrite,
		"IBV_SRQ_LIMIT":          srqAttrLimit,
		"IBV_WR_RDMA_WRITE":      opcodeWrite,
		"IBV_WR_SEND":            opcodeSend,
		"IBV_SEND_SIGNALED":      sendSignaled,
		"IBV_SEND_INLINE":        sendInline,
		"IBV_WC_GRH":             wcHasGRH,
		"IBV_QPF_GRH_REQUIRED":   portNeedsGRH,
		"IBV_QPT_RC":             qpTypeRC,
		"IBV_QPT_UD":             qpTypeUD,
		"IBV_QPS_RESET":          stateReset,
		"IBV_QPS_INIT":           stateInit,
		"IBV_QPS_RTR":            stateRTR,
		"IBV_QPS_RTS":            stateRTS,
		"IBV_QPS_ERR":            stateError,

		"IBV_QP_STATE":              attrState,
		"IBV_QP_ACCESS_FLAGS":       attrAccessFlags,
		"IBV_QP_PKEY_INDEX":         attrPKeyIndex,
		"IBV_QP_PORT":               attrPort,
		"IBV_QP_QKEY":               attrQKey,
		"IBV_QP_AV":                 attrAV,
		"IBV_QP_PATH_MTU":           attrPathMTU,
		"IBV_QP_TIMEOUT":            attrTimeout,
		"IBV_QP_RETRY_CNT":          attrRetry,
		"IBV_QP_RNR_RETRY":          attrRNRRetry,
		"IBV_QP_RQ_PSN":             attrRecvPSN,
		"IBV_QP_MAX_QP_RD_ATOMIC":   attrMaxRdAtomic,
		"IBV_QP_MIN_RNR_TIMER":      attrRNRTimer,
		"IBV_QP_SQ_PSN":             attrSendPSN,
		"IBV_QP_MAX_DEST_RD_ATOMIC": attrMaxDestRdAtomic,
		"IBV_QP_DEST_QPN":           attrRemoteQPN,

		"IBV_EVENT_CQ_ERR":              eventCQError,
		"IBV_EVENT_QP_FATAL":            eventQPFatal,
		"IBV_EVENT_QP_REQ_ERR":          eventQPRequestError,
		"IBV_EVENT_QP_ACCESS_ERR":       eventQPAccessError,
		"IBV_EVENT_DEVICE_FATAL":        eventDeviceFatal,
		"IBV_EVENT_PORT_ACTIVE":         eventPortActive,
		"IBV_EVENT_PORT_ERR":            eventPortError,
		"IBV_EVENT_LID_CHANGE":          eventLIDChange,
		"IBV_EVENT_PKEY_CHANGE":         eventPKeyChange,
		"IBV_EVENT_SM_CHANGE":           eventSMChange,
		"IBV_EVENT_SRQ_ERR":             eventSRQError,
		"IBV_EVENT_SRQ_LIMIT_REACHED":   eventSRQLimit,
		"IBV_EVENT_QP_LAST_WQE_REACHED": eventLastWQE,
		"IBV_EVENT_CLIENT_REREGISTER":   eventReregister,
		"IBV_EVENT_GID_CHANGE":          eventGIDChange,
	} {
		h.Equal(name, value)
	}

	// Package verbs numbers these as the library does, so they pass unconverted.
	for mtu := verbs.MTU256; mtu <= verbs.MTU4096; mtu++ {
		h.Equal("IBV_MTU_"+mtu.String(), uint64(mtu))
	}
	for status := range verbs.GeneralError + 1 {
		if name := status.String(); !strings.Contains(name, " ") {
			h.Equal(name, uint64(status))
		}
	}
	h.Equal("sizeof(struct ibv_grh)", verbs.GRHLen)
	h.Check(t)
}
