package tuntap

import (
	"errors"
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// ForgetPathMTUs has the host forget what ICMP has told it of the paths by this link, as `ip route flush cache` does.
// For IPv4, Linux can only forget those of all links. It waits for the kernel, so it does not belong on a packet loop.
func (d *Device) ForgetPathMTUs() error {
	return d.within(func(in space, link *netlink.LinkAttrs) error {
		err4 := os.WriteFile("/proc/sys/net/ipv4/route/flush", []byte("1"), 0)
		return errors.Join(err4, deleteCachedRoutes(in.stack(link)))
	})
}

// deleteCachedRoutes deletes IPv6's exceptions to the routes by some links of the calling thread's namespace.
func deleteCachedRoutes(indexes []int) error {
	here, err := openHome()
	if err != nil {
		return err
	}
	defer here.close()
	for _, index := range indexes {
		cached := &nl.RtMsg{RtMsg: unix.RtMsg{Family: unix.AF_INET6, Flags: unix.RTM_F_CLONED}}
		routes, err := here.ask(unix.RTM_GETROUTE, unix.NLM_F_DUMP, unix.RTM_NEWROUTE, cached, number(unix.RTA_OIF, index))
		if err != nil {
			return fmt.Errorf("list cached routes: %w", err)
		}
		for _, route := range routes {
			if r := nl.DeserializeRtMsg(route); r.Family != unix.AF_INET6 || r.Flags&unix.RTM_F_CLONED == 0 {
				continue // an old kernel does not filter
			}
			_, err := here.ask(unix.RTM_DELROUTE, unix.NLM_F_ACK, 0, verbatim(route))
			if err != nil && !errors.Is(err, unix.ESRCH) {
				return fmt.Errorf("delete a cached route: %w", err)
			}
		}
	}
	return nil
}

// verbatim is a netlink message's payload, as the kernel gave it.
type verbatim []byte

func (v verbatim) Len() int          { return len(v) }
func (v verbatim) Serialize() []byte { return v }
