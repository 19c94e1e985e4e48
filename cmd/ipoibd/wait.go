package main

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
)

// awaitInterfaces returns when all interfaces can send, or ctx has ended.
func awaitInterfaces(ctx context.Context, s *settings, group *daemon.Group) {
	const pause = 100 * time.Millisecond
	for ctx.Err() == nil {
		report, _ := group.Report()
		if !slices.ContainsFunc(s.interfaces, func(i interfaceFlags) bool {
			return slices.ContainsFunc(report.Interfaces, func(s datapath.Status) bool { return s.Name == i.Name && !i.settled(&s) })
		}) {
			return
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

// settled reports whether an interface is on the address that it will keep and, if it is to be up, has carrier.
// A link-local address on Ethernet counts only if it was asked for: at boot it comes first, and the real one follows.
func (r *interfaceFlags) settled(s *datapath.Status) bool {
	_, notAddr := netip.ParseAddr(strings.TrimSpace(r.Device))
	interim := s.Subnet == nil && s.GID.Addr().IsLinkLocalUnicast() && notAddr != nil && r.GIDIndex == nil
	return s.OnPort() && !interim && (s.Carrier || len(r.Addr) == 0 && !r.LinkUp)
}
