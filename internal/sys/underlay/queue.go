package underlay

import (
	"errors"
	"math/rand/v2"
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
	if u.sources[to] != u.sockets[0] || u.index == 0 && to == 0 {
		return nil
	}
	return u.home.Do(func() error {
		s, err := openSocket(u.endpoint, u.endpoint.Addr, unicastBuffer, (*socket).bindSource)
		if err == nil {
			u.sources[to] = s
		}
		return err
	})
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

// bindQueue makes s the next socket of the group on the RoCEv2 port. The first gets its program before
// it is bound, which gives it a group of its own. Linux then lets it join no other, such as a second daemon's.
func (s *socket) bindQueue(index int) error {
	err := s.set(option{unix.SOL_SOCKET, unix.SO_REUSEPORT, 1})
	if err == nil && index == 0 {
		err = s.steer(1)
	}
	if err == nil {
		err = s.bindRoCE()
	}
	if err == nil && index > 0 {
		err = s.steer(index + 1)
	}
	return err
}

// bindShared makes s the second socket of the group, which only sends.
func (s *socket) bindShared() error {
	if err := s.set(option{unix.SOL_SOCKET, unix.SO_REUSEPORT, 1}); err != nil {
		return err
	}
	return s.bindRoCE()
}

// steer has the group choose a packet's socket by [roce.QueueOf], passing over the second.
// The first gets what is too short, or is for a queue beyond the count.
func (s *socket) steer(queues int) error {
	return s.attach(unix.SO_ATTACH_REUSEPORT_CBPF, []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: 4}, // the BTH's word that ends in the destination QPN
		{Code: unix.BPF_ALU | unix.BPF_AND, K: 1<<24 - 1},
		{Code: unix.BPF_JMP | unix.BPF_JGE, K: roce.FirstRCQPN, Jf: 6},
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: uint32(verbs.MulticastQPN), Jt: 5},
		{Code: unix.BPF_ALU | unix.BPF_AND, K: verbs.MaxQueues - 1},
		{Code: unix.BPF_JMP | unix.BPF_JGE, K: uint32(queues), Jt: 3},
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: 0, Jt: 2},
		{Code: unix.BPF_ALU | unix.BPF_ADD, K: 1},
		{Code: unix.BPF_RET | unix.BPF_A},
		{Code: unix.BPF_RET, K: 0},
	})
}

func (s *socket) attach(name int, program []unix.SockFilter) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptSockFprog(s.fd, unix.SOL_SOCKET, name, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}))
}
