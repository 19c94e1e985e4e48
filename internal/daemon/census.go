package daemon

import (
	"context"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/census"
)

// wantCensus is called on the loop.
func (a *attachment) wantCensus() {
	select {
	case a.census <- struct{}{}:
	default: // one is due already
	}
}

// takeCensuses lists the host's TCP sockets whenever the SRQ asks, until ctx ends.
func (a *attachment) takeCensuses(ctx context.Context) {
	var c *census.Census
	warned := false
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.census:
		}
		if c == nil {
			var err error
			if c, err = census.Open(); err != nil {
				a.log.Warn("no socket census, so TCP connections older than the daemon get a fixed allowance of buffers", "reason", err)
				return
			}
			defer func() { _ = c.Close() }()
		}
		if err := a.home.Do(func() error { return a.takeCensus(c) }); err != nil && !warned && ctx.Err() == nil {
			warned = true
			a.log.Warn("a socket census failed", "reason", err)
		}
	}
}

func (a *attachment) takeCensus(c *census.Census) error {
	began := time.Now()
	sockets, err := c.Take()
	if err != nil {
		return err
	}
	addrs, err := netlink.AddrList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: a.tap.Index()}}, netlink.FAMILY_ALL)
	if err != nil {
		return err
	}
	own := map[netip.Addr]bool{}
	for _, have := range addrs {
		addr, _ := netip.AddrFromSlice(have.IP)
		own[addr.Unmap()] = true
	}
	return a.port.Do(func() {
		a.ifc.ApplyCensus(began, sockets, func(s srq.Socket) bool { return own[s.Local.Addr()] && !own[s.Remote.Addr()] })
	})
}
