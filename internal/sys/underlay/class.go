package underlay

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

// setClass gives a class to the packets that s sends from now on, and costs nothing while that stays the same.
// A control message would not do: IP_TOS there also sets a priority of Linux's choosing, and 6.12 has none for that.
func (s *socket) setClass(c roce.Class) {
	if c == s.class {
		return
	}
	s.class = c
	class := option{unix.IPPROTO_IP, unix.IP_TOS, int(c.TrafficClass)}
	if !s.addr.Is4() {
		class.level, class.name = unix.IPPROTO_IPV6, unix.IPV6_TCLASS
	}
	// Only a priority can be refused. CheckPriority has passed our own, and a peer's is a wish.
	_ = s.set(class)
	_ = s.set(option{unix.SOL_SOCKET, unix.SO_PRIORITY, int(c.Priority)}) // second, since IP_TOS changes it
}

// reportClasses has the traffic class of each arrival come with it.
func (s *socket) reportClasses() error {
	if s.addr.Is4() {
		return s.set(option{unix.IPPROTO_IP, unix.IP_RECVTOS, 1})
	}
	return s.set(option{unix.IPPROTO_IPV6, unix.IPV6_RECVTCLASS, 1})
}

// CheckPriority returns why this process cannot send with a priority, or nil.
func CheckPriority(priority uint8) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	s := socket{fd: fd}
	err = s.set(option{unix.SOL_SOCKET, unix.SO_PRIORITY, int(priority)})
	if errors.Is(err, unix.EPERM) {
		err = fmt.Errorf("priority %d takes CAP_NET_ADMIN: grant that, or use a lower one", priority)
	}
	return errors.Join(err, s.close())
}
