package daemon

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/srq/census"
	"github.com/ipoibd/ipoibd/tuntap"
)

// takeCensuses lists the TCP sockets of the TAP's network namespace whenever the SRQ asks, until ctx ends.
func (a *attachment) takeCensuses(ctx context.Context, budget *budget.Budget) {
	var c *census.Census
	warned := false
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.census:
		}
		if c == nil && budget.Total() < censusBudget {
			continue // it is asked for again while there are flows
		}
		if c == nil {
			var err error
			if c, err = census.Open(); err != nil {
				a.log.Warn("no socket census, so TCP connections older than the daemon get a fixed allowance of buffers", "reason", err)
				return
			}
			defer func() { _ = c.Close() }()
		}
		// A TAP that is out of reach has been warned of, and one that is gone needs nothing.
		err := a.takeCensus(c)
		if err != nil && !warned && ctx.Err() == nil && !errors.Is(err, tuntap.ErrOutOfReach) && !a.tap.Gone() {
			warned = true
			a.log.Warn("a socket census failed", "reason", err)
		}
	}
}

func (a *attachment) takeCensus(c *census.Census) error {
	began := time.Now()
	var sockets []srq.Socket
	if err := a.tap.Do(func() (err error) { sockets, err = c.Take(); return err }); err != nil {
		return err
	}
	addrs, err := a.tap.Addrs()
	if err != nil {
		return err
	}
	own := map[netip.Addr]bool{}
	for _, addr := range addrs {
		own[addr] = true
	}
	return a.ifc.ApplyCensus(began, sockets, func(s srq.Socket) bool { return own[s.Local.Addr()] && !own[s.Remote.Addr()] })
}
