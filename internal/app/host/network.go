package host

import (
	"fmt"
	"net/netip"
	"strconv"

	"github.com/vishvananda/netlink"
)

// Bridge is the name of a Network's bridge, inside its Switch.
const Bridge = "br0"

// Network is an Ethernet segment that floods multicast to all its hosts.
// One goroutine at a time may add hosts or close it.
type Network struct {
	// Switch holds the bridge and its ports, where traffic can be captured or filtered.
	Switch *Host

	mtu   int
	hosts []*Host
}

// NewNetwork returns a network without hosts.
func NewNetwork(mtu int) (*Network, error) {
	sw, err := New()
	if err != nil {
		return nil, err
	}
	// Without IPv6 the switch sends nothing of its own.
	err = sw.setIPv6("default/disable_ipv6", "1")
	if err == nil {
		err = sw.netlink.LinkAdd(&netlink.Bridge{LinkAttrs: upLink(Bridge, mtu), MulticastSnooping: new(false)})
	}
	if err != nil {
		sw.Close()
		return nil, fmt.Errorf("make a bridge of MTU %d: %w", mtu, err)
	}
	return &Network{Switch: sw, mtu: mtu}, nil
}

// AddHost returns a new host whose [Device] has addrs and can carry traffic.
func (n *Network) AddHost(addrs ...netip.Prefix) (*Host, error) {
	h, err := New()
	if err != nil {
		return nil, err
	}
	n.hosts = append(n.hosts, h)
	if err := n.plug(h, addrs); err != nil {
		h.Close()
		return nil, err
	}
	return h, nil
}

func (n *Network) plug(h *Host, addrs []netip.Prefix) error {
	port := n.Port(h)
	if err := addVeth(n.Switch, port, h, n.mtu); err != nil {
		return err
	}
	if err := n.Switch.netlink.LinkSetMaster(named(port), named(Bridge)); err != nil {
		return fmt.Errorf("add %s to the bridge: %w", port, err)
	}
	if err := n.Switch.netlink.LinkSetUp(named(port)); err != nil {
		return fmt.Errorf("bring %s up: %w", port, err)
	}
	if err := h.configure(addrs); err != nil {
		return err
	}
	if err := n.Switch.awaitCarrier(port); err != nil {
		return err
	}
	return h.awaitReady()
}

// Port returns the name, inside the Switch, of the far end of a host's cable.
// It is empty for a host of another network.
func (n *Network) Port(h *Host) string {
	for i, member := range n.hosts {
		if member == h {
			return "port" + strconv.Itoa(i)
		}
	}
	return ""
}

// Close closes the switch and every host.
func (n *Network) Close() {
	for _, h := range n.hosts {
		h.Close()
	}
	n.Switch.Close()
}

// Pair is two hosts on one cable, with no bridge to cost time.
type Pair struct{ A, B *Host }

// NewPair returns two hosts whose [Device]s have the addresses a and b and can
// carry traffic.
func NewPair(mtu int, a, b []netip.Prefix) (*Pair, error) {
	var p Pair
	var err error
	p.A, err = New()
	if err != nil {
		return nil, err
	}
	p.B, err = New()
	if err != nil {
		p.A.Close()
		return nil, err
	}
	if err := p.join(mtu, a, b); err != nil {
		p.Close()
		return nil, err
	}
	return &p, nil
}

func (p *Pair) join(mtu int, a, b []netip.Prefix) error {
	if err := addVeth(p.A, Device, p.B, mtu); err != nil {
		return err
	}
	if err := p.A.configure(a); err != nil {
		return err
	}
	if err := p.B.configure(b); err != nil {
		return err
	}
	if err := p.A.awaitReady(); err != nil {
		return err
	}
	return p.B.awaitReady()
}

// Close closes both hosts.
func (p *Pair) Close() {
	p.A.Close()
	p.B.Close()
}
