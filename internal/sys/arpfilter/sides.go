package arpfilter

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
)

// sides are the two sets of links that must not speak for each other. Both are
// empty unless both have links.
type sides struct{ ours, kernel side }

func (s sides) empty() bool { return len(s.ours.links) == 0 }

type side struct {
	links []link
	// foreign are the addresses that the other side has, and this one does not.
	foreign []netip.Addr
}

type link struct {
	index  int
	format format
	addrs  []netip.Prefix
}

func linkOf(l netlink.Link) link {
	return link{index: l.Attrs().Index, format: format(len(l.Attrs().HardwareAddr))}
}

// listSides looks at the calling thread's network namespace, in which our interface has this index.
func listSides(index int) (sides, error) {
	// Whatever interrupts a dump has an event of its own.
	all, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return sides{}, fmt.Errorf("list the network interfaces: %w", err)
	}
	var s sides
	for _, l := range all {
		// That is also the type of a child interface, and of a bond of them. No bridge takes one.
		if l.Attrs().EncapType == "infiniband" {
			s.kernel.links = append(s.kernel.links, linkOf(l))
		}
	}
	s.ours.links = uppers(all, index)
	if len(s.ours.links) == 0 || len(s.kernel.links) == 0 {
		return sides{}, nil
	}

	addrs, err := netlink.AddrList(nil, netlink.FAMILY_V4)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return sides{}, fmt.Errorf("list the IPv4 addresses: %w", err)
	}
	byIndex := map[int][]netip.Prefix{}
	for _, a := range addrs {
		ip, _ := netip.AddrFromSlice(a.IP.To4())
		bits, _ := a.Mask.Size()
		byIndex[a.LinkIndex] = append(byIndex[a.LinkIndex], netip.PrefixFrom(ip, bits))
	}
	ours, kernel := s.ours.setAddrs(byIndex), s.kernel.setAddrs(byIndex)
	s.ours.foreign, s.kernel.foreign = without(kernel, ours), without(ours, kernel)
	return s, nil
}

// uppers returns a link, and those whose frames it carries: its bond or bridge, their macvlans, and so on.
func uppers(all []netlink.Link, index int) (found []link) {
	var visit func(netlink.Link)
	visit = func(lower netlink.Link) {
		if slices.ContainsFunc(found, func(l link) bool { return l.index == lower.Attrs().Index }) {
			return
		}
		found = append(found, linkOf(lower))
		for _, l := range all {
			if isUpper(l, lower.Attrs()) {
				visit(l)
			}
		}
	}
	for _, l := range all {
		if l.Attrs().Index == index {
			visit(l)
		}
	}
	return found
}

func isUpper(l netlink.Link, lower *netlink.LinkAttrs) bool {
	if l.Attrs().Index == lower.MasterIndex {
		return l.Type() != "vrf" // whose members do their own ARP
	}
	isLocal := l.Attrs().NetNsID < 0 // or else its parent's index is another namespace's
	return l.Attrs().ParentIndex == lower.Index && isLocal && slices.Contains([]string{"macvlan", "ipvlan", "vlan"}, l.Type())
}

// setAddrs gives the links their addresses, and returns all of those.
func (s *side) setAddrs(byIndex map[int][]netip.Prefix) map[netip.Addr]bool {
	all := map[netip.Addr]bool{}
	for n := range s.links {
		l := &s.links[n]
		l.addrs = byIndex[l.index]
		for _, prefix := range l.addrs {
			all[prefix.Addr()] = true
		}
	}
	return all
}

func without(all, some map[netip.Addr]bool) (rest []netip.Addr) {
	for addr := range all {
		if !some[addr] {
			rest = append(rest, addr)
		}
	}
	slices.SortFunc(rest, netip.Addr.Compare)
	return rest
}
