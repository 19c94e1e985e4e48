package doctor

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/reach"
	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/ibv"
)

// healthy returns a host with one card and one Ethernet interface, and no fault.
func healthy() facts {
	return facts{
		host: hostFacts{netAdmin: true, budget: budget.Status{BudgetBytes: 1 << 30, Source: "the host"}},
		cards: []cardFacts{{
			name: "mlx5_0:1",
			port: ibv.PortInfo{
				Device: "mlx5_0", Number: 1, State: "ACTIVE", LinkLayer: verbs.Ethernet, NetDevice: "eth1",
				Verbs: ibv.Node{Path: "/dev/infiniband/uverbs0"},
			},
			gid:     ibv.GIDEntry{Index: 3, GID: verbs.GIDFromAddr(netip.MustParseAddr("203.0.113.1"))},
			memlock: unix.RLIM_INFINITY, maxMemory: 386 << 20, pathMTU: verbs.MTU4096,
		}},
		engines: []engineFacts{{
			name: "eth0", endpoint: underlay.Endpoint{Name: "eth0", Addr: netip.MustParseAddr("192.0.2.1")},
			carrier: true, pathMTU: verbs.MTU4096, burst: underlay.FullBurst,
		}},
	}
}

func TestHealthyHost(t *testing.T) {
	const want = `This host
    ok    TAP driver:     /dev/net/tun opens
    ok    Rights:         CAP_NET_ADMIN
    ok    eBPF:           the socket census loads
    ok    Memory:         the host leaves 1GiB for buffers
    ok    Storage:        the daemon can lock its memory and be an I/O flusher
mlx5_0:1 (RDMA port)
    ok    Port:           mlx5_0:1 is ACTIVE, with GID 3 (203.0.113.1)
    ok    Link layer:     Ethernet, RoCE on eth1
    ok    Library:        libibverbs loads
    ok    Device file:    /dev/infiniband/uverbs0
    ok    Locked memory:  no limit; the settings lock up to 402MiB, and more with many peers
    ok    MTU:            path MTU 4096
    ok    CM:             in-band, which leaves QP 1 to the kernel
eth0 (embedded engine)
    ok    Address:        192.0.2.1 on eth0
    ok    UDP port:       4791 is free; firewalls must let it in
    ok    MTU:            path MTU 4096
    ok    Socket buffers: allow 4MiB in flight
` + "Ready for `ipoibd run --device` with mlx5_0:1 or eth0.\n"
	if r := healthy().judge(); r.String() != want || r.Err() != nil {
		t.Errorf("got %v and\n%vwant\n%s", r.Err(), r, want)
	}
}

func TestJudgement(t *testing.T) {
	type (
		h = hostFacts
		c = cardFacts
		e = engineFacts
	)
	const both, card, engine, neither = "mlx5_0:1 eth0", "mlx5_0:1", "eth0", ""
	fault := errors.New("cause 100%: cure")
	for _, tc := range []struct {
		name   string
		change func(*h, *c, *e)
		faults string // every finding that is not ok
		says   string
		usable string
	}{
		{"no TAP driver", func(h *h, _ *c, _ *e) { h.tapDriver = fault }, "FAIL TAP driver", "cause 100%: cure", neither},
		{"no rights", func(h *h, _ *c, _ *e) { h.netAdmin = false }, "FAIL Rights", "CAP_NET_ADMIN", neither},
		{"a prepared TAP", func(h *h, _ *c, _ *e) {
			h.netAdmin, h.ownTAPs = false, []tuntap.Link{{Name: "vnet0"}, {Name: "mine", MTU: 65520}}
		}, "warn Rights", "mine is prepared", both},
		{"a TAP with the wrong MTU", func(h *h, _ *c, _ *e) {
			h.netAdmin, h.ownTAPs = false, []tuntap.Link{{Name: "mine", MTU: 1500}}
		}, "warn Rights, warn Own TAP, warn Own TAP", "ip link set mine mtu 65520", both},
		{"a TAP that is not needed", func(h *h, _ *c, _ *e) { h.ownTAPs = []tuntap.Link{{Name: "vnet0"}} }, "", "CAP_NET_ADMIN", both},
		{"no eBPF", func(h *h, _ *c, _ *e) { h.census = fault }, "warn eBPF", "cure", both},
		{"no ARP filter", func(h *h, _ *c, _ *e) { h.ipoib, h.arpFilter = []string{"ib0"}, fault }, "warn Kernel IPoIB", "cure", both},
		{"an ARP filter", func(h *h, _ *c, _ *e) { h.ipoib = []string{"ib0", "ib1"} }, "", "keeps ib0, ib1 from", both},

		{"no address", func(_ *h, _ *c, e *e) { *e = engineFacts{name: "eth0", notFound: fault} }, "FAIL Address", "cure", card},
		{"no such device", func(_ *h, _ *c, e *e) { *e = engineFacts{name: "mlx5", notFound: underlay.ErrNoDevice} }, "FAIL Device", "mlx5 (unknown)", card},
		{"no carrier", func(_ *h, _ *c, e *e) { e.carrier = false }, "warn Carrier", "cable of eth0", both},
		{"UDP port taken", func(_ *h, _ *c, e *e) { e.udp = fault }, "FAIL UDP port", "cure", card},
		{"UDP port a card's", func(_ *h, _ *c, e *e) { e.claimed = fault }, "FAIL UDP port", "cure", card},
		{"UDP port ours", func(_ *h, _ *c, e *e) { e.running = "ibcm7" }, "", "ipoibd runs on eth0.", "eth0 mlx5_0:1"},
		{"UDP port ours, and no rights", func(h *h, _ *c, e *e) { h.netAdmin, e.running = false, "ibcm7" }, "warn Rights", "ipoibd runs on eth0.", engine},
		{"UDP port another ipoibd's", func(_ *h, _ *c, e *e) { e.running, e.rival = "ibcm7", true }, "FAIL UDP port", "the ipoibd that runs ibcm7", card},
		{"tiny MTU", func(_ *h, _ *c, e *e) { e.tooThin = fault }, "FAIL MTU", "cure", card},
		{"small MTU", func(_ *h, _ *c, e *e) { e.pathMTU = verbs.MTU1024 }, "warn MTU", "ip link set eth0 mtu 9000", both},
		{"small buffers", func(_ *h, _ *c, e *e) { e.burst = 104 << 10 }, "warn Socket buffers", "net.core.rmem_max=8388608 net.core.wmem_max=8388608`", both},

		{"no such port", func(_ *h, c *c, _ *e) { *c = cardFacts{name: "mlx5_9", notFound: fault, open: fault} }, "FAIL Port", "cure", engine},
		{"port down", func(_ *h, c *c, _ *e) { c.port.State, c.notFound, c.open, c.umad = "DOWN", fault, fault, fault }, "FAIL Port", "cure", engine},
		{"InfiniBand", func(_ *h, c *c, _ *e) {
			c.port.LinkLayer, c.port.NetDevice, c.pathMTU = verbs.InfiniBand, "", verbs.MTU2048
		}, "", "has given the port LID", both},
		{"no subnet manager", func(_ *h, c *c, _ *e) {
			c.port.LinkLayer, c.port.State, c.port.PhysicalState = verbs.InfiniBand, "INIT", "LinkUp"
		}, "warn Subnet", "opensm", both},
		{"no cable", func(_ *h, c *c, _ *e) {
			c.port.LinkLayer, c.port.State, c.port.PhysicalState = verbs.InfiniBand, "DOWN", "Polling"
		}, "warn Subnet", "check the cable", both},
		{"all of a card's faults at once", func(_ *h, c *c, _ *e) { c.library, c.port.Verbs.Err, c.memory, c.open = fault, fault, fault, fault },
			"FAIL Library, FAIL Device file, FAIL Locked memory", "cure", engine},
		{"a limit that is enough", func(_ *h, c *c, _ *e) { c.memlock = 512 << 20 }, "", "the limit is 512MiB", both},
		{"no SRQ", func(_ *h, c *c, _ *e) { c.noSRQ = fault }, "FAIL SRQ", "cure", engine},
		{"no such partition", func(_ *h, c *c, _ *e) { c.partitions = fault }, "FAIL Partition", "cure", engine},
		{"no multicast", func(_ *h, c *c, _ *e) { c.noMulticast = fault }, "FAIL Multicast", "cure", engine},
		{"exempt from the limit", func(_ *h, c *c, _ *e) { c.memlock = 8 << 20 }, "", "CAP_IPC_LOCK lifts the limit of 8MiB", both},
		{"only opening tells", func(_ *h, c *c, _ *e) { c.open = fault }, "FAIL Driver", "cure", engine},
		{"a card's small MTU", func(_ *h, c *c, _ *e) { c.pathMTU = verbs.MTU1024 }, "warn MTU", "ip link set eth1 mtu 9000", both},
		{"ib_cm", func(_ *h, c *c, _ *e) { c.port.KernelCM = true }, "", "leaves QP 1 to the kernel", both},
		{"ib_cm where there are kernel peers", func(_ *h, c *c, _ *e) { c.port.KernelCM, c.port.LinkLayer = true, verbs.InfiniBand }, "", "would need ib_cm unloaded", both},
		{"no umad", func(_ *h, c *c, _ *e) { c.umad, c.port.LinkLayer = fault, verbs.InfiniBand }, "FAIL SA", "cause", engine},
		{"QP 1 ours", func(h *h, _ *c, _ *e) {
			h.daemons = []datapath.Status{{Name: "ibcm7", Device: "mlx5_0:1", CM: datapath.QP1}}
		}, "", "ibcm7 owns QP 1", both},

		{"every device has a fault", func(_ *h, c *c, e *e) { c.open, e.udp = fault, fault }, "FAIL Driver, FAIL UDP port", "cure", neither},
	} {
		t.Run(tc.name, func(t *testing.T) {
			f := healthy()
			tc.change(&f.host, &f.cards[0], &f.engines[0])
			r := f.judge()
			var faults []string
			for _, s := range slices.Concat([]section{r.host}, r.devices) {
				for _, f := range s.findings {
					if f.grade != ok {
						faults = append(faults, string(f.grade)+" "+f.topic)
					}
				}
			}
			text := r.String()
			if strings.Join(faults, ", ") != tc.faults || !strings.Contains(text, tc.says) || strings.Contains(text, "%!") {
				t.Errorf("want the faults %q and the words %q in:\n%s", tc.faults, tc.says, text)
			}
			ready := tc.usable != neither
			if got := strings.Join(r.usable(), " "); got != tc.usable || (r.Err() == nil) != ready || strings.HasSuffix(text, ".\n") != ready {
				t.Errorf("usable are %q with error %v, want %q:\n%s", got, r.Err(), tc.usable, text)
			}
		})
	}
}

// No emulated card takes the UDP port in hardware, so no lab shows this.
func TestSilenceBetweenCardsIsNoFault(t *testing.T) {
	router := netip.MustParseAddr("192.0.2.254")
	for _, tc := range []struct {
		path  reach.Path
		fails bool
	}{
		{reach.Path{}, false},
		{reach.Path{Route: reach.Route{Gateway: router}, Ping: reach.Result{Answered: true}}, false},
		{reach.Path{Route: reach.Route{Gateway: router}}, true},
		{reach.Path{Route: reach.Route{NoNeighbor: true}}, true},
	} {
		p := peerFacts{local: end{provider: verbs.IBV, gid: verbs.GIDFromAddr(netip.MustParseAddr("192.0.2.1"))}, addr: netip.MustParseAddr("203.0.113.2"), path: tc.path}
		p.path.Deaf = reach.ErrCard
		if s := p.judge(); s.failed() != tc.fails || s.findings[len(s.findings)-1].grade == ok {
			t.Errorf("%+v gives %+v", tc.path, s.findings)
		}
	}
}
