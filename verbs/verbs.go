// Package verbs is the boundary between ipoibd and whatever moves its packets:
// an RDMA card or the embedded RoCEv2 engine. It offers only what cards can do.
//
// # Ownership
//
// One goroutine owns a [Queue] and all that was made from it, and drives it in
// turns: Wait, Poll, post work, Flush. The exception is the calls marked "set-up
// call". Where [Port].SlowSetup is true those can block for a second, and may be
// made from another goroutine while the owner goes on, provided that the owner
// leaves the object concerned alone until the call has returned.
//
// A posted buffer belongs to the device until its completion is polled. Every
// post that returns nil gets exactly one completion; one that returns an error
// gets none. The sends of one QP complete in order. Receive buffers are consumed
// in no particular order and cannot be taken back.
//
// The interfaces here are for calling. Only this module implements them, and
// they gain methods as providers gain features.
package verbs

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
)

// Errors that every provider reports in the same way, possibly wrapped.
var (
	// ErrQueueFull means that a work queue already holds as much as it was made for.
	ErrQueueFull = errors.New("work queue is full")
	// ErrNotReady means a post to an RC QP that is not connected yet, or to a closed QP.
	ErrNotReady = errors.New("queue pair is not ready")
	// ErrTooLong means a datagram larger than the port's MTU.
	ErrTooLong = errors.New("datagram exceeds the port's MTU")
	// ErrGSIBusy means that another connection manager owns QP 1.
	ErrGSIBusy = errors.New("QP 1 belongs to another connection manager")
	// ErrNoQueue means that a device has MaxQueues already.
	ErrNoQueue = errors.New("the device has no queue left")
)

// MaxQueues is how many queues a [Device] can have, itself included.
const MaxQueues = 16

// Device is one port of a provider, and its queue 0, which has every datagram QP and the port's events.
type Device interface {
	Queue
	// CreateUD makes a datagram QP that is ready to send and receive. Set-up call.
	CreateUD(UDConfig) (UD, error)
	// OpenGSI claims QP 1 for connection management, or fails with ErrGSIBusy.
	// It sends with the P_Key of each address handle's path, and receives from
	// all of the port's partitions. Set-up call.
	OpenGSI(sendDepth, recvDepth int) (UD, error)
	// CreateAH makes an address handle for datagrams. Set-up call.
	CreateAH(Path) (AH, error)

	// OpenQueue adds a queue, for RC only. It is for any goroutine in any network
	// namespace, one call at a time. The queues are closed together, before the device.
	OpenQueue() (Queue, error)
	// PortCounters reports a card's counts since the device was opened, and nothing
	// on the embedded engine. It is for any goroutine, and may read files.
	PortCounters() Counters
}

// Queue is a completion queue with all that was made on it, which works with no
// other. Queues share nothing, so each can have its own goroutine.
type Queue interface {
	// Port describes the port as it was when the device was opened, but for its
	// LID, which is the last that [SubnetDevice].State saw. The limits are this queue's.
	Port() Port

	// Alloc returns page-aligned memory that work requests may use. Set-up call.
	Alloc(size int) (Region, error)
	// CreateSRQ makes a shared receive queue that holds up to depth buffers, for
	// good: it cannot be resized. Its limit events carry id. Set-up call.
	CreateSRQ(depth int, id uint64) (SRQ, error)
	// CreateRC makes a reliable-connected QP. Set-up call.
	CreateRC(RCConfig) (RC, error)

	// Wait sleeps until the queue has work for Poll or Flush, one of fds is
	// ready, or the deadline passes, and fills in the Revents of fds. The zero
	// deadline is never. It may return early. A queue learns here that packets
	// have come, so a busy owner still calls it every turn, with a past deadline.
	Wait(fds []unix.PollFd, deadline time.Time) error
	// Poll fills out with completions and events, and returns how many.
	Poll(now time.Time, out []Completion) int
	// Flush hands everything posted so far to the port, in batches, and receive
	// buffers before sends. Posted work need not start until then.
	Flush(now time.Time)

	// Counters reports the queue's own counts since it was opened. It reads no file.
	Counters() Counters
	// Close releases the queue and all that was made from it.
	Close() error
}

// Provider names an implementation of [Device].
type Provider string

// The providers.
const (
	Soft Provider = "soft"
	IBV  Provider = "ibv"
)

// LinkLayer is what a port is plugged into.
type LinkLayer uint8

// The link layers.
const (
	Ethernet LinkLayer = iota + 1
	InfiniBand
)

// Port holds a port's identity and limits.
type Port struct {
	Provider  Provider
	Name      string // as an operator would write it: eth0, mlx5_0:1
	LinkLayer LinkLayer
	GID       GID
	LID       LID
	GUID      GUID // the node's
	MTU       MTU  // the largest path MTU, and the largest datagram
	NetDevice int  // index of the network interface under a RoCE port, else 0

	MaxQPs       int //nolint:revive // queue pairs, not queries a second
	MaxSendDepth int
	MaxSRQDepth  int // 0 if the device has no SRQs, and so no RC QPs of ours
	// NoMulticast says that a UD QP cannot be attached to a group.
	NoMulticast bool

	// AckTimeout is the lowest ACK timeout that suits this provider.
	AckTimeout Timeout
	// Burst is how many bytes one sender may have in flight toward this port
	// without overrunning it, or 0 if the link has flow control of its own.
	Burst int
	// ECN says that it answers congestion marks as the embedded engine does, and reports those on datagrams.
	ECN bool
	// SlowSetup says that set-up calls can block, and belong on another goroutine.
	SlowSetup bool
}

// Region is registered memory.
type Region interface {
	// Buffer returns the whole region.
	Buffer() Buffer
	// Free releases the region, none of which may be posted. Set-up call.
	Free() error
}

// Buffer is a part of a [Region].
type Buffer struct {
	Data []byte
	Key  uint32
}

// Slice returns bytes from up to to of b.
func (b Buffer) Slice(from, to int) Buffer { return Buffer{b.Data[from:to], b.Key} }

// SRQ is a shared receive queue.
type SRQ interface {
	// PostRecv offers a buffer, whose contents are undefined from then on.
	PostRecv(id uint64, b Buffer) error
	// Arm asks for one SRQLimit event, when a receive leaves fewer than limit
	// buffers posted. The limit must be below the depth.
	Arm(limit int) error
	// Destroy ends the queue without blocking. Its QPs must all have Closed. The
	// buffers that it holds are the caller's again, and get no completion.
	Destroy()
}

// RCConfig describes a new RC QP.
type RCConfig struct {
	SRQ       SRQ
	PKey      PKey
	SendDepth int
}

// RC is a reliable-connected queue pair.
type RC interface {
	QPN() QPN
	// Connect makes the QP ready to receive and to send. Set-up call.
	Connect(RCParams) error
	// PostSend queues one message, which may be empty. On a QP that has failed
	// it completes as Flushed.
	PostSend(id uint64, b Buffer) error
	// Close ends the QP without blocking. What it still holds completes, and a
	// Closed event follows as the last word on its QPN. Further calls do nothing.
	Close()
}

// RCParams is what two RC QPs agree on before they talk.
type RCParams struct {
	Path      Path
	RemoteQPN QPN
	SendPSN   PSN
	RecvPSN   PSN

	// RNRTimer is how long this QP asks its peer to wait when it has no buffer.
	RNRTimer RNRTimer
	// RNRRetry and Retry are how often this QP resends after an RNR NAK, and
	// after a timeout or sequence NAK, before it fails.
	RNRRetry Retries
	Retry    Retries
	// AckTimeout is the least time to wait for an ACK. A provider may wait longer.
	AckTimeout Timeout
	// Handshake is how long the peer took to answer the request for this connection, or 0
	// if unknown. A provider whose timeout follows the round trip starts from it.
	Handshake time.Duration
	// Burst is the peer's [Port].Burst, or 0 if unknown.
	Burst int
	// ECN says that both ports have [Port].ECN.
	ECN bool
}

// Validate refuses values that a forgotten field would leave behind.
func (p RCParams) Validate() error {
	switch {
	case !p.Path.MTU.Valid():
		return errors.New("path MTU is not set")
	case !p.RNRTimer.Valid():
		return errors.New("RNR timer is not set")
	case p.AckTimeout == 0 || p.AckTimeout > MaxTimeout:
		return errors.New("ACK timeout is not a code from 1 to 31")
	case p.RNRRetry > RetryForever || p.Retry > RetryForever:
		return errors.New("retry count is above 7")
	}
	return nil
}

// UDConfig describes a new UD QP.
type UDConfig struct {
	PKey      PKey
	QKey      QKey
	SendDepth int
	RecvDepth int
}

// GRHLen is the room that a UD receive buffer keeps before the payload.
const GRHLen = 40

// UD is an unreliable-datagram queue pair.
type UD interface {
	QPN() QPN
	// PostRecv offers a buffer. The payload will start at GRHLen. A datagram
	// that does not fit may fail the QP, so offer GRHLen plus 4096 bytes.
	PostRecv(id uint64, b Buffer) error
	// PostSend queues one datagram. The handle must outlive its completion.
	PostSend(id uint64, b Buffer, to Destination) error
	// Attach makes the QP receive a multicast group, its own datagrams included.
	// On RoCE the GID is the IP group, which the provider joins. Set-up call.
	Attach(group GID, lid LID) error
	// Detach undoes Attach. Set-up call.
	Detach(group GID, lid LID) error
	// Close leaves the QP's groups, and is then as for [RC]. It does nothing to
	// QP 1, which lasts as long as its device.
	Close()
}

// Destination is where a datagram goes.
type Destination struct {
	AH   AH
	QPN  QPN
	QKey QKey
	// Alone keeps it out of any segmented send, which can pass a virtual link that its packets would not.
	Alone bool
	// ECN is for its IP header, where both ports have [Port].ECN.
	ECN ECN
}

// AH is an address handle.
type AH interface {
	// Close releases the handle. Set-up call.
	Close() error
}

// Path is the way to another port, or to a multicast group.
type Path struct {
	DGID GID
	DLID LID // unused on RoCE
	SLID LID // unused on RoCE
	PKey PKey
	SL   uint8
	MTU  MTU
	Rate uint8 // a rate code; 0 is the port's own

	// Global asks for a GRH on InfiniBand. RoCE and multicast always have one.
	Global       bool
	HopLimit     uint8
	TrafficClass uint8
	FlowLabel    uint32
}

// Counters are a transport's counts of trouble. One that the provider cannot
// know is nil.
type Counters struct {
	RNRNaksSent     *uint64
	RNRNaksReceived *uint64
	Retransmits     *uint64
	// CongestionMarks counts the packets that have arrived with ECN's mark.
	CongestionMarks *uint64
	// PortWide says that the counts above cover every user of the port.
	PortWide bool
	// Drops counts the packets that the provider discarded.
	Drops drop.Counts
}
