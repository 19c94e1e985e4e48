// Package doctor tells what would stop `ipoibd run` on this host, or keep it from another, and the cure.
//
// It gathers facts by making the calls that `run` makes, as far as they leave
// nothing behind, and then judges them without further I/O. Only the test of a
// peer sends anything.
package doctor

import (
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/ibv"
)

// facts is what was seen. Each error has the words that `run` would use.
type facts struct {
	host    hostFacts
	cards   []cardFacts
	engines []engineFacts

	file       string // if one is examined, with its interfaces
	interfaces []interfaceFacts
	peer       *peerFacts
}

// hostFacts bear on every device.
type hostFacts struct {
	tapDriver     error
	netAdmin      bool
	ownTAPs       []tuntap.Link // idle, and made for this user
	census        error
	flusher, lock error
	budget        budget.Status
	daemons       []datapath.Status
	ipoib         []string // the interfaces of the kernel's own driver
	arpFilter     error    // known only if there are some
}

// engineFacts are about an interface or address under the embedded engine.
type engineFacts struct {
	name     string
	notFound error // if set, the rest is unknown
	endpoint underlay.Endpoint
	carrier  bool

	running string // an interface of the daemon that has the UDP port, if one has
	rival   bool   // that daemon is not the one that is examined
	claimed error  // by a card; if set, the rest is unknown
	udp     error  // if set, the rest is unknown
	tooThin error  // likewise
	pathMTU verbs.MTU
	burst   int
}

// cardFacts are about an RDMA port.
type cardFacts struct {
	name     string
	port     ibv.PortInfo // zero if the name stands for no active port
	gid      ibv.GIDEntry
	notFound error  // of the port, or of its GID
	running  string // an interface that a daemon has on it

	// open decides. The others tell of faults that it would meet only after its first.
	open               error
	library            error
	memory             error
	memlock            uint64 // the limit, in bytes
	maxMemory          int64
	pathMTU            verbs.MTU // 0 unless it opened
	noSRQ, noMulticast error     // unless the settings do without
	partitions         error

	umad error
}
