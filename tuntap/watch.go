package tuntap

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/packet"
)

// Link is the state of an interface.
type Link struct {
	Name string
	MAC  packet.MAC // zero if it has none of that size
	MTU  int
	// Up is the administrator's setting. Carrier is whether the link also works.
	Up, Carrier bool
	// Deleted, with all else zero, means that the interface left the namespace.
	// A TAP that only moved to another still carries frames.
	Deleted bool
}

// Watcher follows one interface. One goroutine calls Next, and any may call Close.
//
// An event only tells it to look again. So it needs no event's contents, and
// loses nothing when the kernel drops some.
type Watcher struct {
	index  int
	events *os.File
	last   Link // zero before the first look, as no interface is

	mu      sync.Mutex
	netlink *netlink.Handle // nil after Close
}

// Watch follows the interface with the given index in the calling thread's
// network namespace. The Watcher then works from any thread.
func Watch(index int) (*Watcher, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	w := &Watcher{index: index, events: os.NewFile(uintptr(fd), "netlink")}
	if err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK}); err == nil {
		w.netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
	}
	if err != nil {
		_ = w.events.Close()
		return nil, fmt.Errorf("follow link events: %w", err)
	}
	return w, nil
}

// Next returns the interface's state: at once the first time, and then when it
// differs from the last one returned. A change that is undone before Next looks
// is not seen. After Close, the error is os.ErrClosed.
func (w *Watcher) Next() (Link, error) {
	for {
		link, err := w.look()
		if err != nil {
			return Link{}, err
		}
		if link != w.last {
			w.last = link
			return link, nil
		}
		w.awaitEvents()
	}
}

// awaitEvents sleeps until there are events or the Watcher is closed. It empties
// the socket, since after an overrun the kernel silently drops events until then.
func (w *Watcher) awaitEvents() {
	conn, err := w.events.SyscallConn()
	if err != nil {
		return
	}
	_ = conn.Read(func(fd uintptr) (woken bool) {
		var discard [1]byte
		for {
			if _, err := unix.Read(int(fd), discard[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
				return woken
			}
			woken = true
		}
	})
}

func (w *Watcher) look() (Link, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.netlink == nil {
		return Link{}, os.ErrClosed
	}
	found, err := w.netlink.LinkByIndex(w.index)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return Link{Deleted: true}, nil
	}
	if err != nil {
		return Link{}, fmt.Errorf("look up interface %d: %w", w.index, err)
	}
	attrs := found.Attrs()
	const working = unix.IFF_LOWER_UP | unix.IFF_RUNNING
	link := Link{Name: attrs.Name, MTU: attrs.MTU, Up: attrs.RawFlags&unix.IFF_UP != 0, Carrier: attrs.RawFlags&working == working}
	if len(attrs.HardwareAddr) == len(link.MAC) {
		link.MAC = packet.MAC(attrs.HardwareAddr)
	}
	return link, nil
}

// Close ends the watch, and any call of Next.
func (w *Watcher) Close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.netlink != nil {
		w.netlink.Close()
		w.netlink = nil
		_ = w.events.Close()
	}
}
