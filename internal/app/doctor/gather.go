package doctor

import (
	"cmp"
	"context"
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
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/internal/sys/arpfilter"
	"github.com/ipoibd/ipoibd/internal/sys/memory"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/srq/census"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/ibv"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

// Request says what to examine. All of it may be left out.
type Request struct {
	// Device is named as for `run`, or is an interface that runs. Without it and without
	// a peer, all are examined that could reach another host.
	Device string
	// File is the config file that has Configs. It takes the place of Device.
	File    string
	Configs []daemon.Config
	// Peer is the host to which the path is tested, and PKey the partition in which.
	Peer string
	PKey verbs.PKey
}

// Examine reports on the process's network namespace.
func Examine(ctx context.Context, r Request) (Report, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeLimit, errors.New("this host is too slow for the test to end in time: try again"))
	defer cancel()
	lookup := lookUp(ctx, r.Peer)
	links, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return Report{}, fmt.Errorf("list network interfaces: %w", err)
	}
	running, _ := control.Query() // a daemon that does not answer is for `status` to report
	f := facts{host: hostFacts{daemons: running.Interfaces}, file: r.File}
	// On a busy host this takes seconds, which the test of a peer spends waiting.
	host := make(chan hostFacts, 1)
	go func() { host <- gatherHost(links, running.Interfaces) }()
	if r.File != "" {
		err = f.gatherFile(r.Configs)
	}
	if err == nil && r.Peer != "" {
		r.Device, err = f.gatherPeer(ctx, r, lookup())
	}
	f.host = <-host
	switch {
	case err != nil || r.File != "":
	case r.Device == "":
		f.gatherAll(links)
	default:
		f.gatherDevice(r.Device)
	}
	return f.judge(), err
}

func (f *facts) gatherDevice(name string) {
	device := name
	if at := slices.IndexFunc(f.host.daemons, func(s datapath.Status) bool { return s.Name == name }); at >= 0 {
		device = deviceOf(f.host.daemons[at])
	}
	if ibv.IsDevice(device) {
		f.cards = append(f.cards, f.host.gatherCard(device, cardNeeds{}))
	} else {
		f.engines = append(f.engines, f.host.gatherEngine(device))
	}
}

// deviceOf returns a name for just the port that an interface has, or for the one that it waits for.
func deviceOf(s datapath.Status) string {
	if s.Provider == verbs.Soft {
		return nameAddress(s.GID.Addr(), s.Device)
	}
	return s.Device
}

// nameAddress returns a local address as --device takes it.
func nameAddress(addr netip.Addr, link string) string {
	if addr.IsLinkLocalUnicast() {
		addr = addr.WithZone(link)
	}
	return addr.String()
}

func (f *facts) gatherAll(links []netlink.Link) {
	for _, p := range ibv.Ports() {
		c := f.host.gatherCard(p.Name(), cardNeeds{})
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
		if e := f.host.gatherEngine(l.Name); e.endpoint.Name == l.Name || l.MasterIndex == 0 {
			f.engines = append(f.engines, e)
		}
	}
}

func isIPoIB(l *netlink.LinkAttrs) bool { return l.EncapType == "infiniband" }

func gatherHost(links []netlink.Link, daemons []datapath.Status) hostFacts {
	h := hostFacts{tapDriver: tuntap.CheckDriver(), netAdmin: mayChangeLinks(), daemons: daemons}
	h.flusher, h.lock = memory.CheckFlusher(), memory.CheckLock()
	if b, err := memory.NewBudget(nil); err == nil {
		h.budget = b.Status()
	}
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

// findEndpoint returns where `run` would put the engine, which for a port of a bridge or a bond is above it.
func findEndpoint(device string) (underlay.Endpoint, error) {
	if at, _ := provider.Locate(provider.Config{Device: device}, provider.Location{}, false); at.Name != "" {
		device = nameAddress(at.GID.Addr(), at.Name)
	}
	return provider.FindEndpoint(device)
}

func (h hostFacts) gatherEngine(name string) engineFacts {
	e := engineFacts{name: name}
	e.endpoint, e.notFound = findEndpoint(name)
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
	if at := slices.IndexFunc(h.daemons, func(s datapath.Status) bool { return s.Provider == verbs.Soft && s.GID.Addr() == e.endpoint.Addr }); at >= 0 {
		e.gatherBeside(h.daemons[at])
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

// gatherBeside leaves the UDP port to the daemon that has it.
func (e *engineFacts) gatherBeside(s datapath.Status) {
	e.running, e.pathMTU = s.Name, soft.PathMTU(e.endpoint.MTU)
	socket, err := underlay.OpenAsker(e.endpoint)
	e.udp = err
	if err == nil {
		e.burst = socket.Burst()
		socket.Close()
	}
}

// cardNeeds is what interfaces ask of a card. The zero value stands for those that run on it, or else for the defaults.
type cardNeeds struct {
	gidIndex       *int
	memory         int64
	srq, multicast bool
	pkeys          []verbs.PKey
}

func (n *cardNeeds) add(mode datapath.Mode, listsPeers bool) {
	n.srq = n.srq || mode != datapath.Datagram
	n.multicast = n.multicast || !listsPeers
}

func (h hostFacts) gatherCard(name string, needs cardNeeds) cardFacts {
	c := cardFacts{name: name, library: ibv.CheckLibrary(), maxMemory: cmp.Or(needs.memory, datapath.MaxMemory(datapath.Config{}))}
	c.port, c.gid, c.notFound = ibv.Locate(ibv.Config{Device: name, GIDIndex: needs.gidIndex})
	for _, s := range h.daemons {
		if s.Provider == verbs.IBV && s.Device == c.port.Name() {
			c.running = s.Name
			if needs.memory == 0 {
				needs.add(s.Mode, s.Hosts == nil || len(s.Hosts.Peers) > 0) // an earlier release does not say
			}
		}
	}
	if needs.memory == 0 && c.running == "" {
		needs.add(datapath.Connected, false)
	}
	c.memory = ibv.CheckMemory(int(c.maxMemory))
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // it fails only on a bad argument
	c.memlock = limit.Cur

	device, err := ibv.Open(ibv.Config{Device: name, GIDIndex: needs.gidIndex, Memory: int(c.maxMemory)})
	c.open = err
	if err == nil {
		port := device.Port()
		c.pathMTU, c.partitions = port.MTU, checkPartitions(device, needs.pkeys)
		if needs.srq {
			c.noSRQ = provider.CheckSRQ(port)
		}
		if needs.multicast {
			c.noMulticast = provider.CheckMulticast(port)
		}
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

// checkPartitions makes a QP in each, which ends with the device.
func checkPartitions(device verbs.Device, keys []verbs.PKey) error {
	for _, key := range keys {
		_, err := device.CreateUD(verbs.UDConfig{PKey: key, SendDepth: 1, RecvDepth: 1})
		if err != nil {
			return err
		}
	}
	return nil
}
