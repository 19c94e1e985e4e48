package tuntap

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/safchain/ethtool"
	"golang.org/x/sys/unix"
)

// heldBack is how long after one link event Linux may hold back the next. It
// announces lost carriers in rounds a second apart, and an event can lead to two
// rounds. The carrier itself can be read at once.
const heldBack = 2 * time.Second

// WatchUnderlay follows the interface with the given index in the calling thread's network namespace,
// and unless addr is zero, whether it has that address. The Watcher then works from any thread.
func WatchUnderlay(index int, addr netip.Addr) (*Watcher, error) {
	home, err := openHome()
	if err != nil {
		return nil, err
	}
	tool, err := ethtool.NewEthtool()
	if err != nil {
		home.close()
		return nil, fmt.Errorf("open a socket for ethtool: %w", err)
	}
	w, err := newWatcher(unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR)
	w.heardAt = time.Now() // it may just have missed one
	w.release = func() { home.close(); tool.Close() }
	w.look = func() (Link, bool, error) {
		link, err := lookAtUnderlay(home, index, addr)
		if errors.Is(err, unix.ENODEV) {
			return Link{Deleted: true}, false, nil
		}
		if err != nil {
			return Link{}, false, fmt.Errorf("look up interface %d: %w", index, err)
		}
		link.Speed = readSpeed(tool, link.Name)
		return link, time.Since(w.heardAt) < heldBack, nil
	}
	if err == nil {
		err = w.listenToEthtool()
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func lookAtUnderlay(home space, index int, addr netip.Addr) (Link, error) {
	attrs, err := home.link(index, "")
	if err != nil {
		return Link{}, err
	}
	link := home.describe(attrs)
	if !addr.IsValid() {
		return link, nil
	}
	family := unix.AF_INET6
	if addr.Is4() {
		family = unix.AF_INET
	}
	addrs, err := home.addresses(unix.RTM_GETADDR, family, index)
	link.Unaddressed = !slices.Contains(addrs, addr)
	return link, err
}
