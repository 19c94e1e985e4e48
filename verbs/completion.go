package verbs

import "fmt"

// Kind says what a [Completion] reports.
type Kind uint8

// Completions of work, then asynchronous events.
const (
	// Sent ends a PostSend, well or badly. It has QPN, ID and Status.
	Sent Kind = iota + 1
	// Received ends a PostRecv, well or badly. It has QPN, ID and Status, and on
	// success Len and, for a datagram, From.
	Received
	// SRQLimit answers [SRQ].Arm. It has the SRQ's ID.
	SRQLimit
	// Failed says that QPN has entered the error state. A QP whose failure shows
	// in the status of a completion need not report this as well.
	Failed
	// Closed says that the Close of an [RC] or a [UD] has finished with QPN.
	Closed
	// PortChanged says that the port's state, address or partitions may have changed.
	PortChanged
	// DeviceLost says that the device is gone for good.
	DeviceLost
	// Reregister is PortChanged, and says too that the subnet's administrator is
	// new or has forgotten the port.
	Reregister
)

// Completion is the end of one work request, or an event.
type Completion struct {
	Kind   Kind
	Status Status
	QPN    QPN
	ID     uint64
	Len    int // payload bytes; for a datagram, without the GRHLen before them
	From   Source
}

// Source is the sender of a datagram.
type Source struct {
	GID       GID // zero if the datagram had no GRH
	QPN       QPN
	LID       LID
	PKey      PKey // on QP 1, the partition that it came in, by the table that [SubnetDevice].State last saw
	SL        uint8
	Multicast bool
	Congested bool // it was unicast, and came with ECN's mark
}

// Status is the outcome of a work request, numbered as libibverbs does.
type Status uint8

// The outcomes that a SEND or a receive can have.
const (
	Success              Status = 0
	LocalLengthError     Status = 1
	LocalQPError         Status = 2
	LocalProtectionError Status = 4
	Flushed              Status = 5
	BadResponse          Status = 7
	RemoteInvalidRequest Status = 9
	RemoteAccessError    Status = 10
	RemoteOperationError Status = 11
	RetryExceeded        Status = 12
	RNRRetryExceeded     Status = 13
	FatalError           Status = 19
	GeneralError         Status = 21
)

var statusNames = map[Status]string{
	Success:              "IBV_WC_SUCCESS",
	LocalLengthError:     "IBV_WC_LOC_LEN_ERR",
	LocalQPError:         "IBV_WC_LOC_QP_OP_ERR",
	LocalProtectionError: "IBV_WC_LOC_PROT_ERR",
	Flushed:              "IBV_WC_WR_FLUSH_ERR",
	BadResponse:          "IBV_WC_BAD_RESP_ERR",
	RemoteInvalidRequest: "IBV_WC_REM_INV_REQ_ERR",
	RemoteAccessError:    "IBV_WC_REM_ACCESS_ERR",
	RemoteOperationError: "IBV_WC_REM_OP_ERR",
	RetryExceeded:        "IBV_WC_RETRY_EXC_ERR",
	RNRRetryExceeded:     "IBV_WC_RNR_RETRY_EXC_ERR",
	FatalError:           "IBV_WC_FATAL_ERR",
	GeneralError:         "IBV_WC_GENERAL_ERR",
}

// String returns the libibverbs name, which is what people search for.
func (s Status) String() string {
	if name, ok := statusNames[s]; ok {
		return name
	}
	return fmt.Sprintf("IBV_WC status %d", uint8(s))
}
