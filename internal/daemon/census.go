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
func (d *Daemon) wantCensus() {
	select {
	case d.census <- struct{}{}:
	default: // one is due already
	}
}

// takeCensuses lists the host's TCP sockets whenever the SRQ asks, until ctx ends.
func (d *Daemon) takeCensuses(ctx context.Context) {
	var c *census.Census
	warned := false
	for {
		select {
		case <-ctx.Done():
			return
		case <-d.census:
		}
		if c == nil {
			var err error
			if c, err = census.Open(); err != nil {
				d.log.Warn("no socket census, so TCP connections older than the daemon get a fixed allowance of buffers", "reason", err)
				return
			}
			defer func() { _ = c.Close() }()
		}
		if err := d.home.Do(func() error { return d.takeCensus(c) }); err != nil && !warned && ctx.Err() == nil {
			warned = true
			d.log.Warn("a socket census failed", "reason", err)
		}
	}
}

func (d *Daemon) takeCensus(c *census.Census) error {
	began := time.Now()
	sockets, err := c.Take()
	if err != nil {
		return err
	}
	addrs, err := netlink.AddrList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: d.tap.Index()}}, netlink.FAMILY_ALL)
	if err != nil {
		return err
	}
	own := map[netip.Addr]bool{}
	for _, a := range addrs {
		addr, _ := netip.AddrFromSlice(a.IP)
		own[addr.Unmap()] = true
	}
	return d.port.Do(func() {
		d.ifc.ApplyCensus(began, sockets, func(s srq.Socket) bool { return own[s.Local.Addr()] && !own[s.Remote.Addr()] })
	})
}
