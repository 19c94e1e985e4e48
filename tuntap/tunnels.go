package tuntap

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Tunnels is where the host's kernel ends UDP tunnels: at some ports of all its addresses. It never changes.
//
// Linux does not segment tunnelled TCP for a program's socket, so only a packet for one of these may be written to the TAP with that left to do.
type Tunnels struct {
	Ports4, Ports6 map[uint16]bool
	Addrs          map[netip.Addr]bool
}

// End reports whether the kernel takes the packets for dst.
func (t *Tunnels) End(dst netip.AddrPort) bool {
	ports := t.Ports6
	if dst.Addr().Is4() {
		ports = t.Ports4
	}
	return ports[dst.Port()] && t.Addrs[dst.Addr()]
}

// FollowTunnels passes those of the device's namespace to set, at once and after each change, until ctx ends. While they cannot be found out, there are none.
func (d *Device) FollowTunnels(ctx context.Context, set func(Tunnels)) error {
	var w *Watcher
	err := d.origin.Do(func() (err error) {
		w, err = newWatcher(unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR)
		return err
	})
	if err != nil {
		return err
	}
	defer func() { _ = w.sockets[0].Close() }()
	for ctx.Err() == nil {
		in, _, err := d.locate()
		hears := w.listenAbroad(!in.isHome()) || in.isHome()
		var found Tunnels
		if err == nil {
			found, err = in.tunnels()
		}
		set(found)
		var again <-chan time.Time
		if !hears || err != nil {
			again = time.After(time.Second)
		}
		select {
		case <-ctx.Done():
		case <-again:
		case <-w.woken:
			time.Sleep(settleFor)
		}
	}
	return nil
}

// settleFor gathers the events of one change, and bounds the dumps on a host whose links keep changing.
const settleFor = 20 * time.Millisecond

func (s space) tunnels() (Tunnels, error) {
	parts := []nl.NetlinkRequestData{nl.NewIfInfomsg(unix.AF_UNSPEC)}
	if !s.isHome() {
		parts = append(parts, number(unix.IFLA_TARGET_NETNSID, s.id))
	}
	answers, err := s.ask(unix.RTM_GETLINK, unix.NLM_F_DUMP, unix.RTM_NEWLINK, parts...)
	if err != nil {
		return Tunnels{}, err
	}
	t := Tunnels{map[uint16]bool{}, map[uint16]bool{}, map[netip.Addr]bool{}}
	for _, answer := range answers {
		// A tunnel has its socket while it is up, in the namespace that it was made in.
		if link, err := netlink.LinkDeserialize(nil, answer); err == nil && link.Attrs().RawFlags&unix.IFF_UP != 0 && link.Attrs().NetNsID < 0 {
			t.add(link)
		}
	}
	if len(t.Ports4)+len(t.Ports6) == 0 {
		return Tunnels{}, nil
	}
	v4, err4 := s.addresses(unix.RTM_GETADDR, unix.AF_INET, anyLink)
	v6, err6 := s.addresses(unix.RTM_GETADDR, unix.AF_INET6, anyLink)
	for _, addr := range append(v4, v6...) {
		t.Addrs[addr] = true
	}
	return t, errors.Join(err4, err6)
}

// add takes a link's port, if it is a tunnel. One whose ends are set for each packet listens in both families.
func (t *Tunnels) add(link netlink.Link) {
	var port uint16
	var v6, both bool
	switch l := link.(type) {
	case *netlink.Vxlan:
		port, v6, both = uint16(l.Port), len(l.Group) == 16 || len(l.SrcAddr) == 16, l.FlowBased
	case *netlink.Geneve:
		port, v6, both = l.Dport, len(l.Remote) == 16, l.FlowBased
	default:
		return
	}
	if both || !v6 {
		t.Ports4[port] = true
	}
	if both || v6 {
		t.Ports6[port] = true
	}
}
