// Package nlevent wakes a goroutine at netlink's events. An event is only a reason
// to look again, so nothing is lost when the kernel drops some.
package nlevent

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Listen opens a socket in the calling thread's network namespace. Until that is closed, the
// events of some groups send on woken, unless a look is due already and it is full.
func Listen(woken chan<- struct{}, protocol int, groups ...int) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	for _, group := range groups {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, group))
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("follow link events: %w", err)
	}
	socket := os.NewFile(uintptr(fd), "netlink")
	go relay(socket, woken)
	return socket, nil
}

// relay runs until the socket is closed. It empties the socket each time, since
// after an overrun the kernel silently drops events until then.
func relay(socket *os.File, woken chan<- struct{}) {
	conn, err := socket.SyscallConn()
	if err != nil {
		return
	}
	_ = conn.Read(func(fd uintptr) (done bool) {
		var discard [1]byte
		for heard := false; ; heard = true {
			if _, err := unix.Read(int(fd), discard[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
				if heard {
					select {
					case woken <- struct{}{}:
					default:
					}
				}
				return false
			}
		}
	})
}
