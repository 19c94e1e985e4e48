package underlay

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/sys/namespace"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// unicastBuffer is what a socket asks for; the kernel grants twice as much, for its own overhead.
	unicastBuffer = 8 << 20

	// bufferPerPayload is socket memory over the payload that it holds. A lone
	// packet is charged a little over twice its size, and the kernel credits what
	// has been read a quarter of the buffer at a time.
	bufferPerPayload = 4

	// WantedBuffer is what net.core.rmem_max and wmem_max must allow, for a
	// process without privilege to get all the socket memory that it asks for.
	WantedBuffer = unicastBuffer
	// FullBurst is the Burst of a UDP link that got it.
	FullBurst = 2 * unicastBuffer / bufferPerPayload
)

// UDP is a [Link] on UDP sockets.
type UDP struct {
	endpoint     Endpoint
	index        int // of its queue
	wantsOffload bool
	home         *namespace.Namespace
	sockets      []*socket                // the unicast one, then one for each group
	sources      [verbs.MaxQueues]*socket // what sends to each remote queue: the unicast socket, until Connect
	bound        [verbs.MaxQueues]*socket // what does so on the subnet, if the endpoint has BindToDevice
	fds          []unix.PollFd
	poller       poll.BusyPoller
	drops        drop.Counts
	bufferLimit  int // as LimitBuffers last set it, or 0
	out          outbox
	in           inbox
	probes       probes
	neighbors    neighbors
	refusals
	congestion
}

// Listen opens the RoCEv2 port on e, in the calling thread's namespace. With
// offload, runs of packets cross the kernel as one (UDP GSO and GRO) where it can do that.
func Listen(e Endpoint, offload bool) (*UDP, error) { return listen(e, offload, 0) }

func listen(e Endpoint, offload bool, index int) (*UDP, error) {
	s, err := openSocket(e, e.Addr, unicastBuffer, func(s *socket) error { return s.bindQueue(e, index) })
	if err != nil {
		return nil, err
	}
	home, err := namespace.Current()
	if err != nil {
		return nil, errors.Join(err, s.close())
	}
	u := &UDP{endpoint: e, index: index, wantsOffload: offload, home: home, sockets: []*socket{s}}
	for i := range u.sources {
		u.sources[i] = s
	}
	u.out.segment = offload && s.set(option{unix.IPPROTO_UDP, unix.UDP_SEGMENT, 0}) == nil
	u.mergeArrivals(s)
	u.neighbors.init(e.Addr)
	err = errors.Join(u.in.init(), s.reportClasses())
	if err == nil && index == 0 {
		u.datagrams, err = u.openSender(datagramQueue)
	}
	if err == nil && index == 0 {
		u.unresolved, err = u.openSender(unicastBuffer)
	}
	if err != nil {
		return nil, errors.Join(err, u.Close())
	}
	return u, nil
}

// openSender adds a socket that only sends to the group on the RoCEv2 port.
func (u *UDP) openSender(buffer int) (*socket, error) {
	s, err := openSocket(u.endpoint, u.endpoint.Addr, buffer, func(s *socket) error { return s.bindSender(u.endpoint, roce.UDPPort) })
	if err != nil {
		return nil, err
	}
	u.mergeArrivals(s) // it gets none, but GRO asks whichever socket of the group a hash picks
	return s, nil
}

func (u *UDP) mergeArrivals(s *socket) {
	if u.wantsOffload {
		_ = s.set(option{unix.IPPROTO_UDP, unix.UDP_GRO, 1}) // without it packets come one by one
	}
}

// Endpoint implements [Link].
func (u *UDP) Endpoint() Endpoint { return u.endpoint }

// Burst implements [Link], by the buffers that the kernel granted.
func (u *UDP) Burst() int { return u.sockets[0].burst() }

func (s *socket) burst() int {
	m := s.memory()
	return int(min(m[unix.SK_MEMINFO_RCVBUF], m[unix.SK_MEMINFO_SNDBUF])) / bufferPerPayload
}

// Wait implements [Link].
func (u *UDP) Wait(fds []unix.PollFd, deadline time.Time) error {
	if u.in.pending() {
		deadline = poll.Now
	}
	u.fds = append(u.fds[:0], fds...)
	for _, s := range u.sockets {
		u.fds = append(u.fds, unix.PollFd{Fd: int32(s.fd), Events: unix.POLLIN})
	}
	u.fds, deadline = u.watch(u.fds, deadline)
	err := u.poller.Wait(u.fds, deadline)
	u.woken(u.fds, &u.neighbors)
	copy(fds, u.fds)
	for i, s := range u.sockets {
		events := u.fds[len(fds)+i].Revents
		s.ready = events != 0
		if events&unix.POLLERR != 0 {
			u.neighbors.readStamps(s)
		}
	}
	return err
}

// Join implements [Link].
func (u *UDP) Join(group netip.Addr) error {
	if !group.IsMulticast() || group.Is4() != u.endpoint.Addr.Is4() {
		return fmt.Errorf("%v is not a group that %v can join", group, u.endpoint.Addr)
	}
	return u.home.Do(func() error {
		s, err := openSocket(u.endpoint, group, unicastBuffer, func(s *socket) error { return s.explainRoCE(s.bind(roce.UDPPort)) })
		if err == nil {
			u.mergeArrivals(s)
			u.sockets = append(u.sockets, s)
			u.LimitBuffers(cmp.Or(u.bufferLimit, 2*unicastBuffer))
		}
		return err
	})
}

// Leave implements [Link].
func (u *UDP) Leave(group netip.Addr) {
	u.sockets = slices.DeleteFunc(u.sockets, func(s *socket) bool {
		if s.addr != group {
			return false
		}
		u.drops[drop.SocketOverflow] += uint64(s.memory()[unix.SK_MEMINFO_DROPS])
		_ = s.close()
		return true
	})
}

// Drops implements [Link]. The kernel counts a merged run that it drops as one.
func (u *UDP) Drops() drop.Counts {
	counts := u.drops
	for _, s := range u.sockets {
		counts[drop.SocketOverflow] += uint64(s.memory()[unix.SK_MEMINFO_DROPS])
	}
	return counts
}

// Close implements [Link].
func (u *UDP) Close() (err error) {
	for _, s := range u.sources {
		if s != nil && s != u.sockets[0] {
			err = errors.Join(err, s.close())
		}
	}
	for _, s := range u.sockets {
		err = errors.Join(err, s.close())
	}
	for _, s := range append(u.bound[:], u.datagrams, u.unresolved) {
		if s != nil {
			err = errors.Join(err, s.close())
		}
	}
	_ = unix.Munmap(u.in.buffers) // it fails only if there are none
	u.sockets, u.in, u.congestion = nil, inbox{}, congestion{}
	clear(u.sources[:])
	u.probes.close()
	clear(u.bound[:])
	u.home.Close()
	return err
}
