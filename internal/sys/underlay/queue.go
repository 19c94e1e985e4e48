package underlay

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// RoCEv2's source ports start at 0xc000. Those from 0xf000 on are left to servers.
const firstSourcePort, sourcePorts = 0xc000, 0x3000

// OpenQueue implements [Link].
func (u *UDP) OpenQueue(index int) (queue Link, err error) {
	err = u.home.Do(func() (err error) {
		queue, err = listen(u.endpoint, u.wantsOffload, index)
		return err
	})
	return queue, err
}

// Connect implements [Link]. Each pair of queues has a source port, because the receiver's
// kernel merges the packets of one port, and gives them all to the queue of the first.
func (u *UDP) Connect(remote verbs.QPN) error {
	to := roce.QueueOf(remote)
	needsSource := u.sources[to] == u.sockets[0] && (u.index != 0 || to != 0)
	needsBound := u.endpoint.BindToDevice && u.bound[to] == nil
	if !needsSource && !needsBound {
		return nil
	}
	return u.home.Do(func() (err error) {
		if needsSource {
			err = u.openSource(&u.sources[to], (*socket).bindSource)
		}
		if needsBound && err == nil {
			err = u.openSource(&u.bound[to], func(s *socket) error { return cmp.Or(s.bindToDevice(), s.bindSource()) })
		}
		return err
	})
}

func (u *UDP) openSource(into **socket, bind func(*socket) error) error {
	s, err := openSocket(u.endpoint, u.endpoint.Addr, unicastBuffer, bind)
	if err == nil {
		*into = s
	}
	return err
}

// socketFor returns the usual socket for a packet. Those that are bound to the device reach only its subnet.
func (u *UDP) socketFor(dst netip.Addr, h *roce.Header) *socket {
	to, e := roce.QueueOf(h.DestQPN), &u.endpoint
	switch datagram := h.Opcode.IsDatagram(); {
	case datagram && e.BindToDevice && e.egress(dst) == 0 && !dst.IsMulticast():
		return u.sockets[0]
	case datagram:
		return u.datagrams
	case u.bound[to] != nil && e.egress(dst) != 0:
		return u.bound[to]
	}
	return u.sources[to]
}

func (s *socket) bindToDevice() error {
	return s.set(option{unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, s.scope})
}

// bindSender gives s the port of a group, for sending only. If it is bound to the device, it is no
// member, and would get the group's packets. So it is connected to a port that sends none.
func (s *socket) bindSender(e Endpoint, port uint16) error {
	if !e.BindToDevice {
		return s.bindNext(port)
	}
	const discard = 9
	if err := cmp.Or(s.bindToDevice(), s.bindNext(port)); err != nil {
		return err
	}
	return os.NewSyscallError("connect", unix.Connect(s.fd, sockaddr(netip.AddrPortFrom(s.addr, discard), s.scope)))
}

// bindSource takes a free source port, and discards what comes to it.
func (s *socket) bindSource() error {
	if err := s.attach(unix.SO_ATTACH_FILTER, []unix.SockFilter{{Code: unix.BPF_RET, K: 0}}); err != nil {
		return err
	}
	for try, start := 1, rand.N(sourcePorts); ; try++ {
		err := s.tryBind(uint16(firstSourcePort + (start+try)%sourcePorts))
		if !errors.Is(err, unix.EADDRINUSE) || try == sourcePorts {
			return err
		}
	}
}

// bindFirst starts a group of sockets on a port, and gives s all that arrives. It gets its program before it is
// bound, which gives it a group of its own. Linux then lets it join no other, such as a second daemon's.
func (s *socket) bindFirst(port uint16) error {
	err := s.set(option{unix.SOL_SOCKET, unix.SO_REUSEPORT, 1})
	if err == nil {
		err = s.steer(1, 0)
	}
	if err == nil {
		err = s.bind(port)
	}
	return err
}

// bindNext adds s to the group on a port.
func (s *socket) bindNext(port uint16) error {
	if err := s.set(option{unix.SOL_SOCKET, unix.SO_REUSEPORT, 1}); err != nil {
		return err
	}
	return s.bind(port)
}

// bindQueue makes s a queue's socket in the group on the RoCEv2 port. The two senders come after the first queue's.
func (s *socket) bindQueue(e Endpoint, index int) error {
	if index == 0 {
		return s.explainRoCE(s.bindFirst(roce.UDPPort))
	}
	if err := s.bindNext(roce.UDPPort); err != nil {
		return err
	}
	if e.BindToDevice {
		return s.steer(index+1, 0)
	}
	return s.steer(index+1, 2)
}

// steer has the group choose a packet's socket by [roce.QueueOf], passing over the senders.
// The first gets what is too short, or is for a queue beyond the count.
func (s *socket) steer(queues int, senders uint32) error {
	return s.attach(unix.SO_ATTACH_REUSEPORT_CBPF, []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: 4}, // the BTH's word that ends in the destination QPN
		{Code: unix.BPF_ALU | unix.BPF_AND, K: 1<<24 - 1},
		{Code: unix.BPF_JMP | unix.BPF_JGE, K: roce.FirstRCQPN, Jf: 6},
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: uint32(verbs.MulticastQPN), Jt: 5},
		{Code: unix.BPF_ALU | unix.BPF_AND, K: verbs.MaxQueues - 1},
		{Code: unix.BPF_JMP | unix.BPF_JGE, K: uint32(queues), Jt: 3},
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: 0, Jt: 2},
		{Code: unix.BPF_ALU | unix.BPF_ADD, K: senders},
		{Code: unix.BPF_RET | unix.BPF_A},
		{Code: unix.BPF_RET, K: 0},
	})
}

func (s *socket) attach(name int, program []unix.SockFilter) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptSockFprog(s.fd, unix.SOL_SOCKET, name, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}))
}
