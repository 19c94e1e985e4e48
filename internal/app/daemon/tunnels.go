package daemon

import (
	"context"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// followTunnels tells the interface which UDP tunnels the host's kernel ends, until ctx ends.
func (a *attachment) followTunnels(ctx context.Context) {
	if !a.offloads.Has(packet.OffloadTunnel) {
		return
	}
	err := a.tap.FollowTunnels(ctx, a.ifc.SetTunnels)
	if err != nil {
		a.log.Warn("the host's tunnels cannot be followed, so their packets are segmented, which is slower", "reason", err)
	}
}
