package kernelipoib

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/verbs"
)

// From <rdma/rdma_netlink.h>.
const (
	cmdResPDGet     = 14
	attrResPD       = 46
	attrResKernName = 29
)

// countInterfaces returns how many IPoIB interfaces a device has, in all network
// namespaces together. ib_ipoib allocates one protection domain for each, even where
// the card's driver supplies the queues, and `rdma resource show pd` lists those.
func countInterfaces(device string) (int, error) {
	owners, err := pdOwners(device)
	if err != nil {
		return 0, fmt.Errorf("list the protection domains of %s: %w", device, err)
	}
	if owners["ib_core"] == 0 { // it has one for each port's MADs
		return 0, fmt.Errorf("the kernel does not show its protection domains on %s to this process", device)
	}
	return owners["ib_ipoib"], nil
}

// pdOwners counts a device's protection domains by the kernel module that holds them.
func pdOwners(device string) (map[string]int, error) {
	rdma, err := netlink.RdmaLinkByName(device)
	if err != nil {
		return nil, err
	}
	request := nl.NewNetlinkRequest(nl.RDMA_NL_NLDEV<<nl.RDMA_NL_GET_CLIENT_SHIFT|cmdResPDGet, unix.NLM_F_DUMP)
	request.AddData(nl.NewRtAttr(nl.RDMA_NLDEV_ATTR_DEV_INDEX, nl.Uint32Attr(rdma.Attrs.Index)))
	messages, err := request.Execute(unix.NETLINK_RDMA, 0)
	if err != nil {
		return nil, err
	}
	owners := map[string]int{}
	for _, message := range messages {
		attrs, err := nl.ParseRouteAttrAsMap(message)
		if err != nil {
			return nil, err
		}
		entries, err := nl.ParseRouteAttr(attrs[attrResPD].Value)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			pd, err := nl.ParseRouteAttrAsMap(entry.Value)
			if err != nil {
				return nil, err
			}
			owners[unix.ByteSliceToString(pd[attrResKernName].Value)]++
		}
	}
	return owners, nil
}

// listLinks has the kernel pick the IPoIB interfaces, since a host may have thousands of others.
func listLinks() (links []link, err error) {
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP)
	request.AddData(nl.NewIfInfomsg(unix.AF_UNSPEC))
	kind := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	kind.AddRtAttr(nl.IFLA_INFO_KIND, nl.ZeroTerminated("ipoib"))
	request.AddData(kind)
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	for _, message := range messages {
		header := nl.DeserializeIfInfomsg(message)
		attrs, bad := nl.ParseRouteAttrAsMap(message[header.Len():])
		err = errors.Join(err, bad)
		address, broadcast := attrs[unix.IFLA_ADDRESS].Value, attrs[unix.IFLA_BROADCAST].Value
		if len(address) == addressLen && len(broadcast) == addressLen {
			links = append(links, link{
				index: int(header.Index), up: header.Flags&unix.IFF_UP != 0,
				port: guidOf(verbs.GID(address[gidOffset:])), broadcast: verbs.GID(broadcast[gidOffset:]),
			})
		}
	}
	if err != nil {
		return nil, fmt.Errorf("list the IPoIB interfaces: %w", err)
	}
	return links, nil
}
