package tuntap

import (
	"errors"
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// listen opens a netlink socket that wakes w with every event of some groups.
func (w *Watcher) listen(protocol int, groups ...int) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return fmt.Errorf("open netlink: %w", err)
	}
	err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	for _, group := range groups {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, group))
	}
	if err != nil {
		_ = unix.Close(fd)
		return fmt.Errorf("follow link events: %w", err)
	}
	socket := os.NewFile(uintptr(fd), "netlink")
	w.sockets = append(w.sockets, socket)
	go w.relay(socket)
	return nil
}

// relay runs until the socket is closed. It empties the socket each time, since
// after an overrun the kernel silently drops events until then.
func (w *Watcher) relay(socket *os.File) {
	conn, err := socket.SyscallConn()
	if err != nil {
		return
	}
	_ = conn.Read(func(fd uintptr) (done bool) {
		var discard [1]byte
		for heard := false; ; heard = true {
			if _, err := unix.Read(int(fd), discard[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
				if heard {
					w.wake()
				}
				return false
			}
		}
	})
}

// listenToEthtool wakes w when a link's speed is set, which is no link event. Linux before 5.6 tells nobody.
func (w *Watcher) listenToEthtool() error {
	if family, _ := netlink.GenlFamilyGet(unix.ETHTOOL_GENL_NAME); family != nil {
		for _, group := range family.Groups {
			if group.Name == unix.ETHTOOL_MCGRP_MONITOR_NAME {
				return w.listen(unix.NETLINK_GENERIC, int(group.ID))
			}
		}
	}
	return nil
}

// listenAbroad turns the link events of other namespaces on or off, and reports
// whether it could. That takes CAP_NET_BROADCAST.
func (w *Watcher) listenAbroad(on bool) bool {
	conn, err := w.sockets[0].SyscallConn()
	if err == nil {
		_ = conn.Control(func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), unix.SOL_NETLINK, unix.NETLINK_LISTEN_ALL_NSID, bit(on))
		})
	}
	return err == nil
}

func bit(on bool) int {
	if on {
		return 1
	}
	return 0
}
