package ibswitch

import (
	"encoding/binary"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/ring"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/verbs"
)

// remote is the far end of a packet, as its LRH and GRH give it.
type remote struct {
	lid      verbs.LID
	gid      verbs.GID // zero without a GRH
	routable bool
}

func remoteOf(p verbs.Path) remote {
	if !p.Global && !p.DGID.IsMulticast() {
		return remote{lid: p.DLID}
	}
	return remote{p.DLID, p.DGID, p.HopLimit > 1}
}

// names gives each remote an IP address, which is how the engine knows it. The
// engine takes an RC packet only from the address that its QP was connected to,
// and so makes InfiniBand's check of the source LID.
type names struct {
	addrs   map[remote]netip.Addr
	remotes map[netip.Addr]remote
}

// self is every engine's own address, and no remote's.
var self = netip.MustParseAddr("fd00::")

func (n *names) of(r remote) netip.Addr {
	if addr, ok := n.addrs[r]; ok {
		return addr
	}
	if n.addrs == nil {
		n.addrs, n.remotes = map[remote]netip.Addr{}, map[netip.Addr]remote{}
	}
	b := self.As16()
	if r.gid.IsMulticast() {
		b[0] = 0xff
	}
	binary.BigEndian.PutUint64(b[8:], uint64(len(n.addrs)+1))
	addr := netip.AddrFrom16(b)
	n.addrs[r], n.remotes[addr] = addr, r
	return addr
}

func (f *Fabric) name(r remote) verbs.GID {
	f.mu.Lock()
	defer f.mu.Unlock()
	return verbs.GIDFromAddr(f.names.of(r))
}

// portQueue bounds the packets that wait for a card's owner.
const portQueue = 1 << 14

// link is a card's queue as its engine sees it.
type link struct {
	card     *Card
	outgoing []underlay.Packet
	fds      []unix.PollFd

	// Under the fabric's lock.
	incoming ring.Ring[packet]
	bell     int // an eventfd
}

func (c *Card) addLink() (*link, error) {
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	l := &link{card: c, bell: bell}
	c.fabric.mu.Lock()
	defer c.fabric.mu.Unlock()
	c.links = append(c.links, l)
	return l, nil
}

func (l *link) OpenQueue(int) (underlay.Link, error) { return l.card.addLink() }

func (*link) Endpoint() underlay.Endpoint {
	return underlay.Endpoint{Addr: self, Name: "sim", MTU: 9000}
}

func (*link) Burst() int            { return 1 << 20 }
func (*link) Join(netip.Addr) error { return nil }
func (*link) Leave(netip.Addr)      {}
func (*link) Drops() drop.Counts    { return drop.Counts{} }

func (l *link) Send(dst netip.Addr, h *roce.Header, payload []byte) {
	data := append(h.Append(nil, len(payload)), payload...)
	l.outgoing = append(l.outgoing, underlay.Packet{Dst: dst, Data: append(data, make([]byte, roce.Pad(len(payload)))...)})
}

func (l *link) Flush(now time.Time) {
	c, f := l.card, l.card.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, out := range l.outgoing {
		to := f.names.remotes[out.Dst]
		p := packet{slid: c.state.LID, dlid: to.lid, dgid: to.gid, routable: to.routable, transport: out.Data, arrives: now.Add(f.Delay)}
		if to.gid != (verbs.GID{}) {
			p.sgid = c.state.GID
		}
		if c.state.Active {
			c.subnet.forward(c, p)
		}
	}
	l.outgoing = nil
}

func (c *Card) arrive(p packet) {
	switch l := c.links[netsim.Steer(p.transport, len(c.links))]; {
	case p.dgid != verbs.GID{} && p.dgid != c.state.GID && !p.dgid.IsMulticast():
		c.fabric.lost.NoPort++
	case l.incoming.Len() == portQueue:
		c.fabric.lost.Overflow++
	default:
		if l.incoming.Push(p); l.incoming.Len() == 1 {
			l.wake()
		}
	}
}

func (l *link) Receive(now time.Time, out *underlay.Packet) bool {
	f := l.card.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if l.incoming.Len() == 0 || l.incoming.At(0).arrives.After(now) {
		return false
	}
	p := l.incoming.Pop()
	*out = underlay.Packet{Src: f.names.of(remote{p.slid, p.sgid, p.routable}), Dst: self, Data: p.transport}
	if p.dgid.IsMulticast() {
		out.Dst = f.names.of(remote{lid: p.dlid, gid: p.dgid})
	}
	return true
}

func (l *link) Wait(fds []unix.PollFd, deadline time.Time) error {
	l.fds = append(append(l.fds[:0], fds...), unix.PollFd{Fd: int32(l.bell), Events: unix.POLLIN})
	err := poll.Wait(l.fds, deadline)
	copy(fds, l.fds)
	var count [8]byte
	_, _ = unix.Read(l.bell, count[:]) // it may be empty
	return err
}

func (l *link) wake() {
	if l.bell >= 0 {
		_, _ = unix.Write(l.bell, binary.NativeEndian.AppendUint64(nil, 1)) // fails only at a count of 2^64
	}
}

func (l *link) Close() error {
	c := l.card
	c.fabric.mu.Lock()
	defer c.fabric.mu.Unlock()
	c.subnet.cards = slices.DeleteFunc(c.subnet.cards, func(other *Card) bool { return other == c })
	bell := l.bell
	l.bell = -1
	return unix.Close(bell)
}

// A cable takes packets one by one, and refuses none.

func (l *link) SendAlone(dst netip.Addr, h *roce.Header, payload []byte) { l.Send(dst, h, payload) }

func (*link) Connect(verbs.QPN) error { return nil }
func (*link) Bundled() bool           { return false }
func (*link) Congested() bool         { return false }
func (*link) TooLarge(netip.Addr) int { return 0 }
func (*link) OffloadError() error     { return nil }
