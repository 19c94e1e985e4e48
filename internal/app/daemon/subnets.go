package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/sys/namespace"
)

// resubscribeAfter is the wait before news of addresses is asked for again, as after the kernel has dropped some.
const resubscribeAfter = 100 * time.Millisecond

// followSubnets keeps the port's subnets those of the device beneath it, until the port stops.
func (p *port) followSubnets(home *namespace.Namespace, log *slog.Logger) error {
	subnets, err := p.listSubnets()
	if err != nil {
		return err
	}
	p.setSubnets(subnets)
	p.following.Go(func() {
		for warned := false; p.ctx.Err() == nil; {
			if err := p.watchSubnets(home); err != nil && !warned {
				warned = true
				log.Warn("the device's addresses are not followed for now, so its subnets may be out of date", "device", p.info.Name, "reason", err)
			}
			select {
			case <-p.ctx.Done():
			case <-time.After(resubscribeAfter):
			}
		}
	})
	return nil
}

// watchSubnets lasts as long as one subscription.
func (p *port) watchSubnets(home *namespace.Namespace) error {
	ctx, cancel := context.WithCancel(p.ctx)
	defer cancel()
	updates := make(chan netlink.AddrUpdate)
	if err := home.Do(func() error { return netlink.AddrSubscribe(updates, ctx.Done()) }); err != nil {
		return err
	}
	look := func() error {
		subnets, err := p.listSubnets()
		if err == nil {
			p.setSubnets(subnets)
		} else {
			cancel()
		}
		return err
	}
	err := home.Do(look)
	for u := range updates {
		if u.LinkIndex == p.info.NetDevice && err == nil {
			err = home.Do(look)
		}
	}
	return err
}

func (p *port) setSubnets(subnets []netip.Prefix) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if slices.Equal(subnets, p.subnets) {
		return
	}
	p.subnets = subnets
	for ifc, hosts := range p.hosts {
		ifc.SetHosts(p.withSubnets(hosts), p.relay.Load())
	}
}

// listSubnets returns the networks that the device's addresses put on its link: for a
// point-to-point address, the far end. Every link has the link-local one, so that
// counts only for a GID that is in it.
func (p *port) listSubnets() (subnets []netip.Prefix, err error) {
	own := p.info.GID.Addr()
	var addrs []netlink.Addr
	for err = netlink.ErrDumpInterrupted; errors.Is(err, netlink.ErrDumpInterrupted); {
		addrs, err = netlink.AddrList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: p.info.NetDevice}}, netlink.FAMILY_ALL)
	}
	if err != nil {
		return nil, fmt.Errorf("list the addresses of %s: %w", p.info.Name, err)
	}
	for _, a := range addrs {
		network := cmp.Or(a.Peer, a.IPNet)
		ip, _ := netip.AddrFromSlice(network.IP)
		bits, _ := network.Mask.Size()
		if ip = ip.Unmap(); ip.Is4() == own.Is4() && (!ip.IsLinkLocalUnicast() || own.IsLinkLocalUnicast()) {
			subnets = append(subnets, netip.PrefixFrom(ip, bits).Masked())
		}
	}
	return subnets, nil
}
