package neigh

import (
	"log/slog"
	"net/netip"
	"slices"

	"github.com/ipoibd/ipoibd/verbs"
)

// maxRefused bounds the refused hosts that one gate logs.
const maxRefused = 256

// Gate says with whom an interface of the embedded engine talks. A nil one admits all.
type Gate struct {
	hosts    map[verbs.GID]bool
	networks []netip.Prefix
	log      *slog.Logger
	refused  map[verbs.GID]bool // that have been logged
}

// NewGate returns a gate for these hosts and networks.
func NewGate(hosts []verbs.GID, networks []netip.Prefix, log *slog.Logger) *Gate {
	g := &Gate{hosts: map[verbs.GID]bool{}, networks: networks, log: log, refused: map[verbs.GID]bool{}}
	for _, gid := range hosts {
		g.hosts[gid] = true
	}
	return g
}

// Admits is for any goroutine.
func (g *Gate) Admits(gid verbs.GID) bool {
	addr := gid.Addr()
	return g == nil || slices.ContainsFunc(g.networks, func(n netip.Prefix) bool { return n.Contains(addr) }) || g.hosts[gid]
}

// Refused logs a host that has been kept out, once.
func (g *Gate) Refused(from verbs.GID) {
	if !g.Admits(from) && len(g.refused) < maxRefused && !g.refused[from] {
		g.refused[from] = true
		g.log.Warn("a host outside the device's subnets is refused: to let it in, name it with --peer or its network with --allow", "host", from.Addr())
	}
}
