package datapath

import "net/netip"

// peerIPs is the IP addresses that a peer has claimed in ARP and NDP.
type peerIPs struct{}

// list returns a sorted copy, which is never nil.
func (*peerIPs) list() []netip.Addr { return []netip.Addr{} }
