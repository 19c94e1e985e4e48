package doctor

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/fabric/umad"
	"github.com/ipoibd/ipoibd/internal/app/control"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/internal/sys/arpfilter"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/srq/census"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/ibv"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

// Examine reports on a device, named as for `run`, in the calling thread's
// network namespace. Without one it reports on all that could reach another host.
func Examine(device string) (Report, error) {
	links, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return Report{}, fmt.Errorf("list network interfaces: %w", err)
	}
	f := facts{host: gatherHost(links)}
	switch {
	case device == "":
		f.gatherAll(links)
	case ibv.IsDevice(device):
		f.cards = append(f.cards, gatherCard(device))
	default:
		f.engines = append(f.engines, gatherEngine(device))
	}
	return f.judge(), nil
}

func (f *facts) gatherAll(links []netlink.Link) {
	for _, p := range ibv.Ports() {
		c := gatherCard(p.Name())
		c.port = p // even if it is down
		f.cards = append(f.cards, c)
	}
	for _, link := range links {
		l := link.Attrs()
		ours := slices.ContainsFunc(f.host.daemons, func(s datapath.Status) bool { return s.Name == l.Name })
		if ours || l.Flags&net.FlagLoopback != 0 || isIPoIB(l) {
			continue
		}
		// A member of a bridge or a bond is meant to have no address.
		if e := gatherEngine(l.Name); e.notFound == nil || l.MasterIndex == 0 {
			f.engines = append(f.engines, e)
		}
	}
}

func isIPoIB(l *netlink.LinkAttrs) bool { return l.EncapType == "infiniband" }

func gatherHost(links []netlink.Link) hostFacts {
	running, _ := control.Query() // a daemon that does not answer is for `status` to report
	h := hostFacts{tapDriver: tuntap.CheckDriver(), netAdmin: mayChangeLinks(), daemons: running.Interfaces}
	var c *census.Census
	c, h.census = census.Open()
	if h.census == nil {
		_ = c.Close()
	}
	for _, link := range links {
		l := link.Attrs()
		if isIPoIB(l) {
			h.ipoib = append(h.ipoib, l.Name)
		}
		if tap, ok := link.(*netlink.Tuntap); ok && isOwnIdleTAP(tap) {
			h.ownTAPs = append(h.ownTAPs, tuntap.Link{Name: l.Name, MTU: l.MTU})
		}
	}
	if len(h.ipoib) > 0 {
		h.arpFilter = arpfilter.Check()
	}
	return h
}

func isOwnIdleTAP(t *netlink.Tuntap) bool {
	return t.Mode == netlink.TUNTAP_MODE_TAP && t.RawFlags&unix.IFF_LOWER_UP == 0 && t.Owner != 0 && int(t.Owner) == os.Geteuid()
}

// mayChangeLinks asks the kernel, since a capability held in a user namespace may
// not reach this network. It checks the right before it looks for the link.
func mayChangeLinks() bool {
	absent := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: math.MaxInt32}}
	return errors.Is(netlink.LinkSetUp(absent), unix.ENODEV)
}

func gatherEngine(name string) engineFacts {
	e := engineFacts{name: name}
	e.endpoint, e.notFound = provider.FindEndpoint(name)
	if e.notFound != nil {
		return e
	}
	if w, err := tuntap.WatchUnderlay(e.endpoint.Index, netip.Addr{}); err == nil {
		link, _ := w.Next()
		e.carrier = link.Carrier
		w.Close()
	}
	e.claimed = ibv.CheckUDPPort(e.endpoint)
	if e.claimed != nil {
		return e
	}
	link, err := underlay.Listen(e.endpoint, true)
	e.udp = err
	if err != nil {
		return e
	}
	defer func() { _ = link.Close() }()
	engine, err := soft.New(link, nil, 0)
	e.tooThin = err
	if err != nil {
		return e
	}
	port := engine.Port()
	e.pathMTU, e.burst = port.MTU, port.Burst
	return e
}

func gatherCard(name string) cardFacts {
	c := cardFacts{name: name, library: ibv.CheckLibrary(), maxMemory: datapath.MaxMemory(datapath.Config{})}
	c.port, c.gid, c.notFound = ibv.Locate(ibv.Config{Device: name})
	c.memory = ibv.CheckMemory(int(c.maxMemory))
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // it fails only on a bad argument
	c.memlock = limit.Cur

	device, err := ibv.Open(ibv.Config{Device: name, Memory: int(c.maxMemory)})
	c.open = err
	if err == nil {
		port := device.Port()
		c.pathMTU, c.noSRQ, c.noMulticast = port.MTU, provider.CheckSRQ(port), provider.CheckMulticast(port)
		_ = device.Close()
	}
	c.umad = c.port.UMAD.Err
	if c.umad == nil && (c.port.Active() || c.port.LinkLayer == verbs.InfiniBand) {
		// An agent with no class and no methods cannot keep QP 1 from a daemon that is starting.
		var agent *umad.Agent
		agent, c.umad = umad.Open(umad.Config{Device: c.port.Device, Port: c.port.Number})
		if c.umad == nil {
			_ = agent.Close()
		}
	}
	return c
}
