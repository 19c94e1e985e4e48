package datapath

import (
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/packet"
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
	// Neighbors are the addresses of peers that broadcasts do not reach, such as those beyond a router.
	Neighbors map[netip.Addr]arp.Address

	// RNRTimer is how long peers wait when this host has no buffer.
	RNRTimer verbs.RNRTimer
	// RNRRetry is how often a sender tries again after such a wait. Between two
	// ipoibd hosts the lower of their counts holds.
	RNRRetry verbs.Retries
	// AckTimeout is the least wait for an ACK, or 0 for what suits the port and the path.
	AckTimeout verbs.Timeout
	Retry      verbs.Retries

	// SRQ is the sizing of the receive queue. Its ID, PKey and Setup are set here.
	SRQ srq.Config
	// Flight is the most bytes that one of the host's TCP flows is expected to have
	// unacknowledged, or 0 if unknown. Peers are told, and told again if it is passed.
	Flight int
}

// MostMemory returns the most that a port with this one interface allocates from its device.
func MostMemory(c Config) int64 {
	most := int64(sendSlots*srq.SlotSize + (udRecvDepth+gsiDepth)*udBuffer + 2*agentDepth*agentBuffer)
	if c.Mode != Datagram {
		most += cmp.Or(c.SRQ.MemoryLimit, srq.DefaultMemoryLimit)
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
}

// Interface is one IPoIB link of a port. Once the port runs, its methods belong on the loop.
type Interface struct {
	port    *Port
	config  Config
	address arp.Address
	ud      *datagrams
	srq     *srq.Queue // nil in datagram mode

	ackTimeoutGiven bool // so paths have no say in it

	// What the subnet gives the link.
	pkey    verbs.PKey
	qkey    verbs.QKey
	mtu     verbs.MTU        // of a datagram
	group   verbs.Path       // on RoCE, for all multicast
	member  *member          // on InfiniBand
	senders map[sender]*peer // likewise

	tap       TAP
	link      tuntap.Link
	delivered bool // a frame was written in this turn
	in, out   tuntap.Header

	guests     guests
	dhcp       dhcp
	peers      peers
	gated      []*peer // those whose next packet waits for receive buffers
	unanswered []*conn // those whose REP does

	rnrRetryExceeded, retryExceeded, reconnects uint64
	reconnecting                                time.Duration
	drops                                       drop.Counts
}

// AddInterface makes an interface's queues, and so its address. It carries
// nothing until it is given a TAP. Call both before Run.
func (p *Port) AddInterface(c Config) (*Interface, error) {
	if c.PathMTU > p.info.MTU {
		return nil, fmt.Errorf("path MTU %v is above the %v that %s carries: lower it, or raise the MTU of the network", c.PathMTU, p.info.MTU, p.info.Name)
	}
	i := &Interface{port: p, config: c, pkey: c.PKey, ackTimeoutGiven: c.AckTimeout != 0}
	i.config.AckTimeout = cmp.Or(c.AckTimeout, p.info.AckTimeout)
	i.peers.byMAC = map[packet.MAC]*peer{}

	err := p.subnet.open(i)
	if err != nil {
		return nil, err
	}
	i.address = arp.Address{QPN: i.ud.qp.QPN(), GID: p.info.GID}
	if c.Mode == Datagram {
		return i, nil
	}
	// Linux never falls back to UD, so promise RC only where its requests can be heard.
	if p.gsi != nil {
		i.address.Flags = arp.FlagRC
	}
	c.SRQ.ID, c.SRQ.PKey, c.SRQ.Setup = uint64(i.address.QPN), c.PKey, p.setup
	if i.srq, err = srq.New(p.config.clock(), p.device, c.SRQ); err != nil {
		return nil, err
	}
	i.config.SRQ.Policy = i.srq.Stats().Policy // as the queue has read it
	return i, nil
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
	i.tap = tap
	i.port.interfaces = append(i.port.interfaces, i)
	i.port.fds = append(i.port.fds, unix.PollFd{Fd: int32(tap.FD())})
	i.SetLink(link)
}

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
	if i.srq != nil {
		i.port.cm.Listen(i.terms())
	}
}

func (i *Interface) terms() cm.Interface {
	return cm.Interface{
		QPN: i.address.QPN, PKey: i.pkey, ReceiveMTU: min(i.link.MTU, MaxMTU) + headerLen, PathMTU: i.config.PathMTU,
		ReliesOnFlight: i.config.SRQ.Policy == srq.Flight,
	}
}

// ApplyCensus passes on a census of the host's sockets, of which ours says whether they use this interface.
func (i *Interface) ApplyCensus(began time.Time, sockets []srq.Socket, ours func(srq.Socket) bool) {
	i.srq.ApplyCensus(i.port.config.clock(), began, sockets, func(s srq.Socket) (srq.Peer, bool) { return srq.UnknownPeer, ours(s) })
}

func (i *Interface) tick(now time.Time) {
	if i.srq == nil {
		return
	}
	if due(i.srq.Deadline(), now) {
		i.srq.Tick(now)
	}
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
