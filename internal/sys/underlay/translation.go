package underlay

import (
	"net/netip"

	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

const (
	// maxSources bounds the table of source ports, which is emptied when it is full.
	maxSources = 1 << 14
	// A source's entry is given up after so many packets in a row have failed with it.
	maxMismatches = 4
)

// checker checks ICRCs. Those cover the source port, which a masquerade rule on either host may have
// changed. So a source's first packet is solved for the port that an engine sent it from. That check is
// weaker than the others, at 18 bits, and is not made again while the source's packets pass.
type checker struct {
	icrc     roce.ICRC
	original map[netip.AddrPort]source

	src, dst netip.AddrPort // as the packets arrive
	known    bool           // original has src
	source                  // its entry
}

type source struct {
	port       uint16 // that it has at its sender
	mismatches uint8
}

// setFlow says which endpoints the next run of packets is between.
func (c *checker) setFlow(src, dst netip.AddrPort) {
	if src == c.src && dst == c.dst {
		c.icrc.StartRun()
		return
	}
	c.src, c.dst = src, dst
	c.source, c.known = c.original[src]
	if c.known {
		src = netip.AddrPortFrom(src.Addr(), c.port)
	}
	c.icrc.SetFlow(src, dst)
}

// check is as [roce.ICRC.Check].
func (c *checker) check(packet []byte) (id uint16, ok bool) {
	id, ok = c.icrc.Check(packet)
	switch {
	case ok && c.known:
		if c.mismatches > 0 {
			c.learn(c.port)
		}
	case ok:
		c.learn(c.src.Port())
	case c.known:
		c.mismatches++
		c.original[c.src] = c.source
		if c.mismatches == maxMismatches {
			delete(c.original, c.src)
			c.known = false
			c.icrc.SetFlow(c.src, c.dst)
		}
	default:
		if port, solved := c.icrc.SourcePort(packet); solved && isSourcePort(port) {
			c.learn(port)
			c.icrc.SetFlow(netip.AddrPortFrom(c.src.Addr(), port), c.dst)
			return 0, true
		}
	}
	return id, ok
}

func (c *checker) learn(port uint16) {
	if c.original == nil || len(c.original) == maxSources {
		c.original = map[netip.AddrPort]source{}
	}
	c.source, c.known = source{port: port}, true
	c.original[c.src] = c.source
}

// isSourcePort reports whether an engine may send from a port.
func isSourcePort(port uint16) bool {
	return port == roce.UDPPort || port >= firstSourcePort && port < firstSourcePort+sourcePorts
}
