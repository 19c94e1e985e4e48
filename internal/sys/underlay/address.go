package underlay

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// ifaProto is the attribute by which a program says that an address is its own (Linux 5.18).
const ifaProto = 11

// address is one of the host's. The netlink library leaves out its age and who added it.
type address struct {
	addr   netip.Addr
	subnet netip.Prefix // for a point-to-point address, the far end's
	link   int
	flags  uint32
	scope  uint8

	created    uint32 // in hundredths of a second since boot
	alias      bool   // its label is like eth0:1
	keepalived bool
}

// listAddresses returns the host's addresses, with the best for a GID first.
func listAddresses() (all []address, err error) {
	request := nl.NewNetlinkRequest(unix.RTM_GETADDR, unix.NLM_F_DUMP)
	request.AddData(nl.NewIfAddrmsg(unix.AF_UNSPEC))
	answers, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWADDR)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, err
	}
	var v6 []address
	for _, answer := range answers {
		switch a := parseAddress(answer); {
		case a.addr.Is4():
			all = append(all, a)
		case a.addr.Is6():
			v6 = append(v6, a)
		}
	}
	// Of equals the oldest wins. Linux lists IPv4's in that order, but IPv6's with the newest first.
	slices.Reverse(v6)
	slices.SortStableFunc(v6, func(a, b address) int { return cmp.Compare(a.created, b.created) })
	all = append(all, v6...)
	slices.SortStableFunc(all, func(a, b address) int { return cmp.Or(a.reach()-b.reach(), a.transience()-b.transience()) })
	return all, nil
}

func parseAddress(message []byte) address {
	header := nl.DeserializeIfAddrmsg(message)
	attrs, _ := nl.ParseRouteAttrAsMap(message[header.Len():])
	a := address{link: int(header.Index), flags: uint32(header.Flags), scope: header.Scope}
	a.addr, _ = netip.AddrFromSlice(attrs[unix.IFA_ADDRESS].Value)
	a.subnet, _ = a.addr.Prefix(int(header.Prefixlen))
	if local, ok := netip.AddrFromSlice(attrs[unix.IFA_LOCAL].Value); ok {
		a.addr = local
	}
	if info := attrs[unix.IFA_CACHEINFO].Value; len(info) >= unix.SizeofIfaCacheinfo {
		a.created = nl.DeserializeIfaCacheInfo(info).Cstamp
	}
	a.alias = strings.Contains(string(attrs[unix.IFA_LABEL].Value), ":")
	a.keepalived = slices.Equal(attrs[ifaProto].Value, []byte{unix.RTPROT_KEEPALIVED})
	return a
}

// single reports whether the address has no subnet, as in 192.0.2.1/32.
func (a address) single() bool { return a.subnet.IsSingleIP() && a.subnet.Addr() == a.addr }

// reach orders addresses by how many hosts are likely to reach them, the best first.
func (a address) reach() int {
	switch {
	case a.flags&unix.IFA_F_DADFAILED != 0: // another host has it
		return 5
	case a.addr.Is6() && a.addr.IsLinkLocalUnicast():
		return 4
	case a.addr.IsLoopback():
		return 3
	case a.addr.Is6():
		return 2
	case a.scope != unix.RT_SCOPE_UNIVERSE: // such as zeroconf's, which the kernel lists first
		return 1
	}
	return 0
}

// transience orders addresses by how likely they are to leave the host, as floating ones do. The least is first.
func (a address) transience() int {
	secondary := a.flags&unix.IFA_F_SECONDARY != 0 // for IPv6, that means a temporary address
	switch {
	case a.keepalived:
		return 5
	case a.single():
		return 4
	case a.alias, a.flags&unix.IFA_F_DEPRECATED != 0:
		return 3
	case secondary && a.addr.Is4() && a.flags&unix.IFA_F_PERMANENT == 0: // DHCP's lease has come after another address
		return 0
	case secondary:
		return 2
	}
	return 1
}

// floats reports whether the address is surely one that moves between hosts.
func (a address) floats(all []address) bool {
	return a.keepalived || a.single() && slices.ContainsFunc(all, func(own address) bool {
		return own.link == a.link && !own.single() && own.subnet.Contains(a.addr)
	})
}
