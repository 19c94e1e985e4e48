package datapath

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/recall"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
	"github.com/ipoibd/ipoibd/internal/relay"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// MaxMTU is the largest IP packet of connected mode.
	MaxMTU = 65520

	// headerLen is the size of the IPoIB header: an EtherType and two reserved bytes (RFC 4391 §6).
	headerLen = 4
)

// Mode says which transports an interface uses.
type Mode string

// The modes, named as the kernel's driver names them.
const (
	// Connected sends unicast over RC to the peers that take it.
	Connected Mode = "connected"
	// Datagram uses UD alone.
	Datagram Mode = "datagram"
)

// Config describes an interface.
type Config struct {
	Mode Mode
	PKey verbs.PKey
	// PathMTU is the largest path MTU for connections, or 0 for the port's.
	PathMTU verbs.MTU
	// FixedMTU says that the interface's MTU was asked for, so the broadcast group has no say in it.
	FixedMTU bool
	// Neighbors are the addresses of peers that broadcasts do not reach, such as those beyond a router.
	Neighbors map[netip.Addr]arp.Address

	// Record, unless empty, is a file in which the interface keeps its neighbours, so as to ask for them after a restart.
	Record string

	// RNRTimer is how long peers wait when this host has no buffer.
	RNRTimer verbs.RNRTimer
	// RNRRetry is how often a sender tries again after such a wait. Between two
	// ipoibd hosts the lower of their counts holds.
	RNRRetry verbs.Retries
	// AckTimeout is the least wait for an ACK, or 0 for what suits the port and the path.
	AckTimeout verbs.Timeout
	Retry      verbs.Retries

	// SRQ is the sizing of the receive queue. Its ID, LoopbackKey and Setup are set here.
	SRQ srq.Config
	// Flight is the most bytes that one of the host's TCP flows is expected to have
	// unacknowledged, or 0 if unknown. Peers are told, and told again if it is passed.
	Flight int
	// NoOffload has every TCP packet cross the fabric as IP requires it, whatever peers offer.
	NoOffload bool
}

// MostMemory returns the most that a port with these interfaces allocates from its device.
func MostMemory(interfaces ...Config) int64 {
	most := int64(sendSlots*srq.SlotSize + gsiDepth*udBuffer + 2*agentDepth*agentBuffer)
	for _, c := range interfaces {
		if most += udRecvDepth * udBuffer; c.Mode != Datagram {
			most += cmp.Or(c.SRQ.MemoryLimit, srq.DefaultMemoryLimit)
		}
	}
	return most
}

// TAP is the host's side of an interface: a [tuntap.Device], except in tests.
type TAP interface {
	FD() int
	Read(h *tuntap.Header, payload []byte) (int, error)
	Write(h *tuntap.Header, payload []byte) error
	Neighbors(packet.MAC) ([]tuntap.Neighbor, error)
	Groups() ([]netip.Addr, error)
	SetCarrier(on bool) error
	SetMTU(mtu int) error
}

// Interface is one IPoIB link of a port. Once the port runs, its methods belong on the loop.
type Interface struct {
	port    *Port
	config  Config
	address arp.Address
	ud      *datagrams
	srq     *srq.Queue // nil in datagram mode

	share *share
	gate  *gate // nil if all hosts get in
	life
	repair repair
	slots  int // of the send pool, that its frames hold

	// What the subnet gives the link.
	pkey    verbs.PKey
	qkey    verbs.QKey
	mtu     verbs.MTU        // of a datagram
	group   verbs.Path       // on RoCE, for all multicast
	relay   *relay.Relay     // on RoCE, if it has a list of peers
	member  *member          // on InfiniBand
	senders map[sender]*peer // likewise

	tap       TAP
	link      tuntap.Link
	delivered bool // a frame was written in this turn
	in, out   tuntap.Header
	lanes     *lanes // nil if the loop reads the TAP itself
	loan      loan   // of the message that is being delivered

	guests     guests
	dhcp       dhcp
	record     record
	peers      peers
	gated      []*peer // those whose next packet waits for receive buffers
	unanswered []*conn // those whose REP does
	srqUsers   srqUsers

	rc Traffic // that of UD is in ud

	rnrRetryExceeded, retryExceeded, reconnects uint64
	reconnecting                                time.Duration
	drops                                       drop.Counts
}

// AddInterface makes an interface's queues, and so its address. It carries
// nothing until it is given a TAP. It is for any goroutine but the loop's, before
// Run or during it, and does not hold the loop up for a card's set-up calls.
func (p *Port) AddInterface(c Config) (*Interface, error) {
	if err := p.Check(c); err != nil {
		return nil, err
	}
	i := &Interface{port: p, config: c, pkey: c.PKey, life: life{ended: make(chan struct{})}}
	i.tune(c)
	if c.Record != "" {
		i.record = record{caller: recall.NewCaller(recall.Load(c.Record)), saveAt: p.config.clock()}
	}
	i.peers.byMAC = map[packet.MAC]*peer{}
	i.share = newShare(p)
	defer i.share.made()

	qp, err := p.subnet.open(i)
	if err != nil {
		return nil, err
	}
	i.address = arp.Address{QPN: qp.QPN(), GID: p.info.GID}
	i.ud = &datagrams{port: p, qp: &stoppedQP{UD: qp, buffers: udRecvDepth}, depth: udRecvDepth, size: udBuffer, receive: i.receiveDatagram, drops: &i.drops}
	i.ud.fail, i.ud.broke = i.end, i.datagramsBroke
	p.interfaces, p.fds = append(p.interfaces, i), append(p.fds, unix.PollFd{Fd: -1})
	if err := i.makeQueues(); err != nil {
		i.end(err)
		return nil, err
	}
	return i, nil
}

// Check returns why the port cannot serve such an interface, as far as that is known without trying.
func (p *Port) Check(c Config) error {
	if c.PathMTU > p.info.MTU {
		return fmt.Errorf("path MTU %v is above the %v that %s carries: lower it, or raise the MTU of the network", c.PathMTU, p.info.MTU, p.info.Name)
	}
	return nil
}

func (i *Interface) makeQueues() error {
	if err := i.ud.alloc(i.share); err != nil || i.config.Mode == Datagram {
		return err
	}
	// Linux never falls back to UD, so promise RC only where its requests can be heard.
	if i.port.gsi != nil {
		i.address.Flags = arp.FlagRC
	}
	c := i.config.SRQ
	c.ID, c.Setup = uint64(i.address.QPN), i.setup
	c.LoopbackKey = func() (verbs.PKey, bool) { return i.port.subnet.fullKey(i.config.PKey) }
	queue, err := srq.New(i.port.config.clock(), i.share, c)
	if err == nil {
		i.srq, i.config.SRQ.Policy = queue, queue.Stats().Policy // as the queue has read it
	}
	return err
}

// Reconfigure takes the neighbours, the path MTU, the timers and the counts of c,
// which [Port.Check] must have passed. The rest needs a new interface. Connections
// keep the terms that they were made on, so a change of those replaces them.
func (i *Interface) Reconfigure(c Config) {
	was := i.config
	i.tune(c)
	if c = i.config; c.PathMTU == was.PathMTU && c.RNRTimer == was.RNRTimer && c.RNRRetry == was.RNRRetry && c.AckTimeout == was.AckTimeout && c.Retry == was.Retry {
		return
	}
	i.listen()
	now := i.port.config.clock()
	for _, p := range i.peers.byID {
		if p != nil {
			p.hangUp(now)
		}
	}
}

func (i *Interface) tune(c Config) {
	own := &i.config
	own.Neighbors, own.PathMTU, own.RNRTimer, own.RNRRetry, own.Retry = c.Neighbors, c.PathMTU, c.RNRTimer, c.RNRRetry, c.Retry
	own.AckTimeout, own.FixedMTU = c.AckTimeout, c.FixedMTU
}

// Address returns the interface's link address.
func (i *Interface) Address() arp.Address { return i.address }

// DefaultMTU returns the MTU that suits the interface's mode. It is never too small for IPv6.
func (i *Interface) DefaultMTU() int {
	if i.config.Mode == Datagram {
		return max(i.datagramMTU(), packet.MinIPv6MTU)
	}
	return MaxMTU
}

func (i *Interface) datagramMTU() int { return i.mtu.Bytes() - headerLen }

// Serve connects the interface to the host.
func (i *Interface) Serve(tap TAP, link tuntap.Link) {
	if i.stage != waiting {
		return // it has failed already, as Wait tells
	}
	i.tap, i.stage = tap, serving
	i.pollFD().Fd = int32(tap.FD())
	i.port.subnet.serve(i)
	i.SetLink(link)
}

func (i *Interface) pollFD() *unix.PollFd { return &i.port.fds[1+slices.Index(i.port.interfaces, i)] }

// SetLink tells the interface what has become of its TAP. A peer learns the MTU
// only as it connects, so a new one ends the connections that peers have made.
func (i *Interface) SetLink(link tuntap.Link) {
	if link.MTU != i.link.MTU {
		for _, p := range i.peers.byID {
			for p != nil && len(p.in) > 0 {
				p.in[0].close(i.port.config.clock())
			}
		}
	}
	i.link = link
	i.listen()
	i.port.subnet.linkChanged(i)
}

func (i *Interface) listen() {
	if i.srq != nil && i.stage == serving {
		i.port.cm.Listen(i.terms())
	}
}

func (i *Interface) terms() cm.Interface {
	return cm.Interface{
		QPN: i.address.QPN, PKey: i.pkey, ReceiveMTU: min(i.link.MTU, MaxMTU) + headerLen, PathMTU: i.config.PathMTU,
		ReliesOnFlight: i.config.SRQ.Policy == srq.Flight, Offload: !i.config.NoOffload,
	}
}

// ApplyCensus passes on a census of the host's sockets, of which ours says whether they use this interface.
func (i *Interface) ApplyCensus(began time.Time, sockets []srq.Socket, ours func(srq.Socket) bool) {
	if i.srq == nil || i.stage != serving {
		return
	}
	i.srq.ApplyCensus(i.port.config.clock(), began, sockets, func(s srq.Socket) (srq.Peer, bool) { return srq.UnknownPeer, ours(s) })
}

func (i *Interface) tick(now time.Time) {
	if i.stage != serving {
		return
	}
	i.tickRecord(now)
	if i.srq == nil {
		return
	}
	if due(i.srq.Deadline(), now) {
		i.srq.Tick(now)
	}
	i.replaceSRQ(now)
	if len(i.unanswered) > 0 && !i.srq.Growing() {
		for _, c := range i.unanswered {
			c.answer(now)
		}
		i.unanswered = nil
	}
	if len(i.gated) > 0 && !i.srq.Growing() {
		gated := i.gated
		i.gated = nil
		for _, p := range gated {
			p.gated = false
			p.pump(now)
		}
	}
}
