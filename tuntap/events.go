package tuntap

import (
	"fmt"

	"github.com/mdlayher/genetlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/nlevent"
)

// listen opens a netlink socket that wakes w with every event of some groups.
func (w *Watcher) listen(protocol int, groups ...int) error {
	socket, err := nlevent.Listen(w.woken, protocol, groups...)
	if err == nil {
		w.sockets = append(w.sockets, socket)
	}
	return err
}

// listenToEthtool wakes w when a link's speed is set, which is no link event. Linux before 5.6 tells nobody.
func (w *Watcher) listenToEthtool() error {
	// netlink.GenlFamilyGet would send the kernel two bytes from beyond the end of its header.
	conn, err := genetlink.Dial(nil)
	if err != nil {
		return fmt.Errorf("open generic netlink: %w", err)
	}
	defer func() { _ = conn.Close() }()
	family, _ := conn.GetFamily(unix.ETHTOOL_GENL_NAME)
	for _, group := range family.Groups {
		if group.Name == unix.ETHTOOL_MCGRP_MONITOR_NAME {
			return w.listen(unix.NETLINK_GENERIC, int(group.ID))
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
