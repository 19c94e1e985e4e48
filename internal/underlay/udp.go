package underlay

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/drop"
	"github.com/ipoibd/ipoibd/internal/namespace"
	"github.com/ipoibd/ipoibd/internal/poll"
)

const (
	// The buffers asked for; the kernel grants twice as much, for its own overhead.
	unicastBuffer   = 8 << 20
	multicastBuffer = 1 << 20

	// bufferPerPayload is socket memory over the payload that it holds. A lone
	// packet is charged a little over twice its size, and the kernel credits what
	// has been read a quarter of the buffer at a time.
	bufferPerPayload = 4
)

// UDP is a [Link] on UDP sockets.
type UDP struct {
	endpoint Endpoint
	home     *namespace.Namespace
	sockets  []*socket // the unicast one, which also sends, then one for each group
	fds      []unix.PollFd
	eager    poll.Eager
	drops    drop.Counts
	out      outbox
	in       inbox
	refusals
}

var _ IP = (*UDP)(nil)

// Listen opens the RoCEv2 port on e, in the calling thread's namespace. With
// offload, runs of packets cross the kernel as one (UDP GSO and GRO) where it can do that.
func Listen(e Endpoint, offload bool) (*UDP, error) {
	s, err := openRoCE(e, e.Addr, unicastBuffer)
	if err != nil {
		return nil, err
	}
	home, err := namespace.Current()
	if err != nil {
		return nil, errors.Join(err, s.close())
	}
	u := &UDP{endpoint: e, home: home, sockets: []*socket{s}}
	u.out.segment = offload && s.set(option{unix.IPPROTO_UDP, unix.UDP_SEGMENT, 0}) == nil
	if offload {
		_ = s.set(option{unix.IPPROTO_UDP, unix.UDP_GRO, 1}) // without it packets come one by one
	}
	u.in.init()
	return u, nil
}

// Endpoint implements [Link].
func (u *UDP) Endpoint() Endpoint { return u.endpoint }

// Burst implements [Link], by the buffers that the kernel granted.
func (u *UDP) Burst() int {
	m := u.sockets[0].memory()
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
	err := u.eager.Wait(u.fds, deadline)
	copy(fds, u.fds)
	for i, s := range u.sockets {
		s.ready = u.fds[len(fds)+i].Revents != 0
	}
	return err
}

// Join implements [Link].
func (u *UDP) Join(group netip.Addr) error {
	if !group.IsMulticast() || group.Is4() != u.endpoint.Addr.Is4() {
		return fmt.Errorf("%v is not a group that %v can join", group, u.endpoint.Addr)
	}
	return u.home.Do(func() error {
		s, err := openRoCE(u.endpoint, group, multicastBuffer)
		if err == nil {
			u.sockets = append(u.sockets, s)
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
	for _, s := range u.sockets {
		err = errors.Join(err, s.close())
	}
	u.sockets = nil
	u.home.Close()
	return err
}
