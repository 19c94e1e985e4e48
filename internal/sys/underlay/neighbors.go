package underlay

import (
	"bytes"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// What a timestamp has shown is believed for an epoch, which ends after so long or so many bytes.
	epochTime  = time.Second
	epochBytes = 1 << 20

	// Hosts that are being resolved may fill one part in waitingShare of a socket's buffer. Those that
	// have taken more than absentAfter may fill one in absentShare.
	waitingShare = 4
	absentShare  = 64
	absentAfter  = 100 * time.Millisecond

	// Beyond that, a host gets a packet every probeEvery, which keeps the kernel asking
	// for it. One that has been heard from since the last gets it sooner.
	probeEvery      = time.Second
	probeHeardAfter = 250 * time.Millisecond

	// measureEvery spaces the looks at a socket that was over a limit at the last.
	measureEvery = time.Millisecond

	// maxNeighbors bounds the table. To make room, evictionTries are looked at for one that was never resolved.
	maxNeighbors  = 1 << 14
	evictionTries = 8
)

// neighbors keeps hosts that are absent from filling a socket. Linux holds 208 KiB for each next hop
// that does not answer ARP or NDP, for 3 s, and charges them to the socket that sent them.
//
// A packet that asks for a SCM_TSTAMP_SCHED timestamp gets it on reaching the device, and so after its next hop has
// been resolved. That takes no privilege and no knowledge of routes. Mostly it is there when the send returns.
type neighbors struct {
	self  []byte // our address
	hosts map[netip.Addr]neighbor

	epoch     int
	epochEnds time.Time
	spent     int // bytes, in this epoch

	messages [16]message
	vectors  [16]unix.Iovec
	heads    [16][96]byte // of the packets that timestamps come with
}

type neighbor struct {
	resolvedIn int // an epoch, or 0

	// While a timestamp is awaited: on which socket, since when, and what has happened since.
	on            *socket
	since, sentAt time.Time
	heard         bool
}

// verdict says how a packet is to be sent.
type verdict uint8

const (
	plainly verdict = iota
	stamped
	asProbe // stamped, and before any other for its host is judged
	notAtAll
)

func (n *neighbors) init(self netip.Addr) {
	n.self, n.hosts = self.AsSlice(), map[netip.Addr]neighbor{}
	for i := range n.messages {
		n.vectors[i].Base = &n.heads[i][0]
		n.vectors[i].SetLen(len(n.heads[i]))
		n.messages[i].Iov = &n.vectors[i]
		n.messages[i].SetIovlen(1)
	}
}

// resolved reports whether a packet for dst has reached the device in this epoch.
func (n *neighbors) resolved(now time.Time, dst netip.Addr) bool {
	if n.spent >= epochBytes || !now.Before(n.epochEnds) {
		n.epoch, n.epochEnds, n.spent = n.epoch+1, now.Add(epochTime), 0
	}
	return n.hosts[dst].resolvedIn == n.epoch
}

// known reports whether one ever has, and waiting whether the last has yet to.
func (n *neighbors) known(dst netip.Addr) bool   { return n.hosts[dst].resolvedIn != 0 }
func (n *neighbors) waiting(dst netip.Addr) bool { return n.hosts[dst].on != nil }

// judge takes a packet that s is to send to a host that is not resolved.
func (n *neighbors) judge(now time.Time, dst netip.Addr, s *socket) verdict {
	if on := n.hosts[dst].on; on != nil && now.Sub(on.stampsReadAt) >= measureEvery {
		on.stampsReadAt = now
		n.readStamps(on)
	}
	h, share := n.hosts[dst], waitingShare
	if h.on != nil && now.Sub(h.since) >= absentAfter {
		share = absentShare
	}
	v := stamped
	if s.holds(now, share) {
		v = asProbe
		if quiet := now.Sub(h.sentAt); h.on != nil && quiet < probeEvery && (!h.heard || quiet < probeHeardAfter) {
			return notAtAll
		}
	}
	n.ask(now, dst, s)
	return v
}

// ask says that s is to send dst a packet that is stamped.
func (n *neighbors) ask(now time.Time, dst netip.Addr, s *socket) {
	h, listed := n.hosts[dst]
	if !listed && len(n.hosts) == maxNeighbors {
		n.evict()
	}
	if h.on == nil {
		h.since = now
	}
	h.on, h.sentAt, h.heard = s, now, false
	n.hosts[dst] = h
}

func (n *neighbors) evict() {
	tries := evictionTries
	for addr, h := range n.hosts {
		tries--
		if h.resolvedIn == 0 || tries == 0 {
			delete(n.hosts, addr)
			return
		}
	}
}

// charge accounts for bytes that s is about to send.
func (n *neighbors) charge(s *socket, bytes int) {
	n.spent += bytes
	s.charged += bytes
}

// expect says on which socket the timestamp for dst will come after all, or with nil that none will.
func (n *neighbors) expect(dst netip.Addr, s *socket) {
	if h := n.hosts[dst]; h.on != nil {
		h.on = s
		n.hosts[dst] = h
	}
}

// hear takes the source of a packet, which may be forged.
func (n *neighbors) hear(src netip.Addr) {
	if h := n.hosts[src]; h.on != nil && !h.heard {
		h.heard = true
		n.hosts[src] = h
	}
}

// readStamps empties a socket's error queue.
func (n *neighbors) readStamps(s *socket) {
	for count, errno := len(n.messages), unix.Errno(0); count == len(n.messages) && errno == 0; {
		count, errno = s.move(unix.SYS_RECVMMSG, n.messages[:], unix.MSG_ERRQUEUE)
		for i := 0; i < count && errno == 0; i++ {
			n.takeStamp(n.heads[i][:n.messages[i].n])
		}
	}
}

// takeStamp finds a packet's destination behind a link's header of any kind. In both families, it follows the source.
func (n *neighbors) takeStamp(head []byte) {
	for {
		_, rest, found := bytes.Cut(head, n.self)
		if !found || len(rest) < len(n.self) {
			return
		}
		if dst, _ := netip.AddrFromSlice(rest[:len(n.self)]); n.waiting(dst) {
			n.hosts[dst] = neighbor{resolvedIn: n.epoch}
			return
		}
		head = head[len(head)-len(rest)-len(n.self)+1:]
	}
}

// sendMemory is what a socket's packets take of its buffer.
type sendMemory struct {
	buffer       int
	charged      int // as last measured, and all that has been sent or queued since
	unsent       int // the part that is queued
	measured     int
	measuredAt   time.Time
	stampsReadAt time.Time
}

// mayHold reports, at no cost, whether holds could be true.
func (m *sendMemory) mayHold(share int) bool { return m.charged >= m.buffer/share }

// holds reports whether one part in share of the socket's buffer is taken.
func (s *socket) holds(now time.Time, share int) bool {
	if s.mayHold(share) && (s.measured < s.buffer/share || now.Sub(s.measuredAt) >= measureEvery) {
		s.measured, s.measuredAt = int(s.memory()[unix.SK_MEMINFO_WMEM_ALLOC])+s.unsent, now
		s.charged = s.measured
	}
	return s.mayHold(share)
}
