package datapath

import (
	"cmp"
	"log/slog"
	"math/bits"
	"math/rand/v2"
	"net/netip"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/conn"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/credit"
	"github.com/ipoibd/ipoibd/verbs"
)

// MaxMTU is the largest IP packet of connected mode.
const MaxMTU = tx.MaxMTU

// Lifetime is how long a packet is worth sending.
const Lifetime = tx.Lifetime

// Mode says which transports an interface uses.
type Mode string

// The modes, named as the kernel's driver names them.
const (
	// Connected sends unicast over RC to the peers that take it.
	Connected Mode = "connected"
	// Datagram uses UD alone.
	Datagram Mode = "datagram"
)

// CMTransport is how the connection manager's MADs travel. Every port accepts them in-band.
type CMTransport string

// The ways.
const (
	// AutoCM is QP1 on the embedded engine, which has its own, and InBand on a card.
	// There the kernel's ib_cm needs QP 1, and may be loaded at any time.
	AutoCM CMTransport = ""
	// QP1 is the standard way, which reaches kernel peers too.
	QP1 CMTransport = "qp1"
	// InBand wraps MADs in IPoIB frames on the interface's UD QP. Only ipoibd understands that.
	InBand CMTransport = "in-band"
)

// PortConfig describes a [Port]. The zero value is a good one.
type PortConfig struct {
	CM CMTransport
	// Log gets news of connections. Peers can cause it at any rate, and its handler must not block.
	Log *slog.Logger
	// KernelGroups lists the groups that the kernel's interfaces need an InfiniBand port
	// to stay in. It may be slow, and is called once at a time. Nil means that there are none.
	KernelGroups func() sa.KernelGroups
	// GIDChanged, unless nil, hears that an InfiniBand port has another GID, and so has to be opened anew. It must not block.
	GIDChanged func()
	// Pathd, unless zero, is the GID of a path cache service to ask before the subnet administrator.
	Pathd    verbs.GID
	PathdKey pathd.Key
	// Budget is the memory of the process, from which the port's pools are sized. Nil limits nothing.
	Budget *budget.Budget

	// Tests replace the clock, the randomness and the other goroutines.
	loop   loop.Config
	random rand.Source
}

// Tuning is the terms that an interface proposes for its connections.
type Tuning = conn.Tuning

// Config describes an interface.
type Config struct {
	Mode Mode
	PKey verbs.PKey
	// Workers is how many it would like. [Config.UsableWorkers] says how many it can have.
	Workers int
	Tuning
	// FixedMTU says that the interface's MTU was asked for, so the broadcast group has no say in it.
	FixedMTU bool
	// Neighbors are the addresses of peers that broadcasts do not reach, such as those beyond a router.
	Neighbors map[netip.Addr]arp.Address
	// Record, unless empty, is a file in which the interface keeps its neighbours, so as to ask for them after a restart.
	Record string
	// Unanswered, unless nil, hears that a peer may have moved: ARP or NDP is being repeated, or a host was refused. It must not block.
	Unanswered func()

	// SRQ is the sizing of all the workers' receive queues together. Its ID, LoopbackKey and Setup are set here.
	SRQ srq.Config
	// NoOffload has every packet cross the fabric as IP requires it, whatever peers offer.
	NoOffload bool
}

// UsableWorkers returns a power of two: no more than was asked for, than a device has queues, or
// than there are receive buffers. Datagram mode has one worker, since there is one QP.
func (c *Config) UsableWorkers() int {
	if c.Mode == Datagram {
		return 1
	}
	return 1 << (bits.Len(uint(max(min(c.Workers, verbs.MaxQueues, c.SRQ.MaxParts()), 1))) - 1)
}

// MaxWorkers returns how many workers a port with these interfaces has.
func MaxWorkers(interfaces ...Config) int {
	workers := 1
	for _, c := range interfaces {
		workers = max(workers, c.UsableWorkers())
	}
	return workers
}

// MaxMemory returns the most that a port with these interfaces allocates from its device.
func MaxMemory(interfaces ...Config) int64 {
	const agents = 3 // of the connection manager, the administrator's client and pathd's
	total := int64(agents * worker.AgentMemory)
	for _, c := range interfaces {
		total += worker.UDMemory
		if c.Mode != Datagram {
			total += cmp.Or(c.SRQ.MemoryLimit, srq.DefaultMemoryLimit)
		}
	}
	for n := range MaxWorkers(interfaces...) {
		total += int64(worker.SendSlots(n))*srq.SlotSize + credit.MessagesMemory
	}
	return total
}

// Hosts says with whom an interface on Ethernet talks, besides its own address.
type Hosts struct {
	// Peers get in, and get a unicast copy of all multicast.
	Peers []netip.Addr
	// Networks get in. A card lets in all.
	Networks []netip.Prefix
}
