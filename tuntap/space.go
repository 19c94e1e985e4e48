package tuntap

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// space is a network namespace as netlink can ask about it from home, the one in
// which its socket was opened. Unlike a socket or a file of that namespace, this
// does not keep it alive, and takes no CAP_SYS_ADMIN.
type space struct {
	sockets map[int]*nl.SocketHandle
	id      int    // home's number for it, unless it is home
	name    string // empty for home
}

// openHome returns the calling thread's namespace. It and the spaces that it leads to share one close.
func openHome() (space, error) {
	socket, err := nl.GetNetlinkSocketAt(netns.None(), netns.None(), unix.NETLINK_ROUTE)
	if err != nil {
		return space{}, fmt.Errorf("open netlink: %w", err)
	}
	// Dumps then heed the link and the namespace that they are given (Linux 4.20).
	_ = unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1)
	return space{sockets: map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}}, nil
}

func (s space) close() { s.sockets[unix.NETLINK_ROUTE].Close() }

func (s space) isHome() bool { return s.name == "" }

func (s space) ask(kind, flags int, answer uint16, parts ...nl.NetlinkRequestData) ([][]byte, error) {
	request := nl.NewNetlinkRequest(kind, flags)
	request.Sockets, request.Data = s.sockets, parts
	answers, err := request.Execute(unix.NETLINK_ROUTE, answer)
	if errors.Is(err, netlink.ErrDumpInterrupted) {
		err = nil // the change that interrupted it has an event of its own
	}
	return answers, err
}

func number(kind, n int) *nl.RtAttr { return nl.NewRtAttr(kind, nl.Uint32Attr(uint32(n))) }

// other returns the namespace that fd refers to. s must be home.
func (s space) other(fd int) (space, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return space{}, os.NewSyscallError("fstat", err)
	}
	const anyID = -1
	_, err := s.ask(unix.RTM_NEWNSID, unix.NLM_F_ACK, 0, nl.NewRtGenMsg(), number(unix.NETNSA_FD, fd), number(unix.NETNSA_NSID, anyID))
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return space{}, err
	}
	answers, err := s.ask(unix.RTM_GETNSID, 0, unix.RTM_NEWNSID, nl.NewRtGenMsg(), number(unix.NETNSA_FD, fd))
	if err != nil {
		return space{}, err
	}
	for _, answer := range answers {
		attrs, _ := nl.ParseRouteAttrAsMap(answer[nl.NewRtGenMsg().Len():])
		if id := attrs[unix.NETNSA_NSID].Value; len(id) == 4 {
			return space{s.sockets, int(nl.NativeEndian().Uint32(id)), fmt.Sprintf("net:[%d]", stat.Ino)}, nil
		}
	}
	return space{}, unix.EBADMSG
}

// link looks up an interface by its index, or if that is 0 by its name. The error
// is ENODEV if there is none, and EINVAL if the namespace has ended.
func (s space) link(index int, name string) (*netlink.LinkAttrs, error) {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(index)
	parts := []nl.NetlinkRequestData{header}
	if index == 0 {
		parts = append(parts, nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(name)))
	}
	if !s.isHome() {
		parts = append(parts, number(unix.IFLA_TARGET_NETNSID, s.id))
	}
	answers, err := s.ask(unix.RTM_GETLINK, 0, unix.RTM_NEWLINK, parts...)
	if err != nil {
		return nil, err
	}
	if len(answers) != 1 {
		return nil, unix.EBADMSG
	}
	link, err := netlink.LinkDeserialize(nil, answers[0])
	if err != nil {
		return nil, err
	}
	return link.Attrs(), nil
}

// stack returns the index of a link and those of its masters, such as a bond and
// the bridge above that. The host has the link's addresses and neighbours on any of them.
func (s space) stack(link *netlink.LinkAttrs) []int {
	const deepest = 8 // as Linux nests them
	indexes := []int{link.Index}
	for link != nil && link.MasterIndex != 0 && len(indexes) <= deepest {
		indexes = append(indexes, link.MasterIndex)
		link, _ = s.link(link.MasterIndex, "")
	}
	return indexes
}

// anyLink is an index that stands for all.
const anyLink = 0

// addresses lists what some links have of one family: with RTM_GETADDR the
// addresses that work, and with RTM_GETMULTICAST the groups.
func (s space) addresses(kind, family int, indexes ...int) (found []netip.Addr, err error) {
	for _, index := range indexes {
		header := nl.NewIfAddrmsg(family)
		header.Index = uint32(index)
		parts := []nl.NetlinkRequestData{header}
		if !s.isHome() {
			parts = append(parts, number(unix.IFA_TARGET_NETNSID, s.id))
		}
		answers, err := s.ask(kind, unix.NLM_F_DUMP, 0, parts...)
		if err != nil {
			return nil, err
		}
		for _, answer := range answers {
			got := nl.DeserializeIfAddrmsg(answer)
			if got.Index != header.Index && index != anyLink || got.Family != header.Family || got.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_OPTIMISTIC) == unix.IFA_F_TENTATIVE {
				continue
			}
			attrs, _ := nl.ParseRouteAttrAsMap(answer[got.Len():])
			// Beside a local address, IFA_ADDRESS may be the far end's.
			for _, kind := range []uint16{unix.IFA_MULTICAST, unix.IFA_LOCAL, unix.IFA_ADDRESS} {
				if ip, ok := netip.AddrFromSlice(attrs[kind].Value); ok {
					found = append(found, ip)
					break
				}
			}
		}
	}
	return found, nil
}
