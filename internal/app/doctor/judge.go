package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/ibv"
)

func (f facts) judge() Report {
	r := Report{host: f.host.judge(), file: f.file}
	for _, c := range f.cards {
		r.devices = append(r.devices, c.judge(f.host))
	}
	for _, e := range f.engines {
		r.devices = append(r.devices, e.judge(f.host))
	}
	for _, i := range f.interfaces {
		r.interfaces = append(r.interfaces, i.judge())
	}
	if f.peer != nil {
		r.peer = f.peer.judge()
	}
	r.excuseRunning()
	if len(r.devices)+len(r.interfaces) == 0 {
		r.host.add(fail, "Devices", "no RDMA port, and no interface but loopback: load the network card's driver, or try `ipoibd demo`, which needs none")
	}
	return r
}

func (h hostFacts) judge() section {
	s := section{name: "This host"}
	s.require("TAP driver", h.tapDriver, "/dev/net/tun opens")
	switch {
	case h.netAdmin:
		s.add(ok, "Rights", "CAP_NET_ADMIN")
	case h.needsOwnTAP():
		s.add(warn, "Rights", "no CAP_NET_ADMIN, so only this user's TAP can be run, with its addresses set already: for any other, run as root")
	default:
		s.add(fail, "Rights", "no right to make an interface in this network namespace: run as root, or with CAP_NET_ADMIN")
	}
	if h.census == nil {
		s.add(ok, "eBPF", "the socket census loads")
	} else {
		s.add(warn, "eBPF", "TCP connections older than the daemon get a fixed allowance of buffers: %v", h.census)
	}
	h.judgeMemory(&s)
	if names := strings.Join(h.ipoib, ", "); h.arpFilter != nil {
		s.add(warn, "Kernel IPoIB", "%s may answer ARP for ipoibd's addresses, and take their traffic: %v", names, h.arpFilter)
	} else if names != "" {
		s.add(ok, "Kernel IPoIB", "the ARP filter loads, which keeps %s from answering for ipoibd's addresses", names)
	}
	for _, d := range h.daemons {
		if d.Waiting {
			s.add(warn, "Running", "%s waits: %s", d.Name, d.CarrierReason)
		} else {
			s.add(ok, "Running", "%s on %s; another needs a name of its own", d.Name, d.Device)
		}
	}
	return s
}

func (h hostFacts) judgeMemory(s *section) {
	const scant = 64 << 20
	switch b := h.budget; {
	case b.Source == "":
	case b.BudgetBytes < scant:
		s.add(warn, "Memory", "%s leaves only %s for buffers, which may cost speed: free some memory, or raise the limit", b.Source, size(b.BudgetBytes))
	default:
		s.add(ok, "Memory", "%s leaves %s for buffers", b.Source, size(b.BudgetBytes))
	}
	for _, err := range []error{h.flusher, h.lock} {
		if err != nil {
			s.add(warn, "Storage", "can hang over the daemon when memory is short, as %v", err)
		}
	}
	if h.flusher == nil && h.lock == nil {
		s.add(ok, "Storage", "the daemon can lock its memory and be an I/O flusher")
	}
}

// needsOwnTAP reports whether the one way to run is on a TAP that was prepared for this user.
func (h hostFacts) needsOwnTAP() bool { return !h.netAdmin && len(h.ownTAPs) > 0 }

func (e engineFacts) judge(h hostFacts) section {
	s := section{name: e.name, kind: "embedded engine"}
	if errors.Is(e.notFound, underlay.ErrNoDevice) {
		s.kind = "unknown" // it may have been meant as an RDMA port
		s.add(fail, "Device", "%v", e.notFound)
		return s
	}
	link := e.endpoint
	if !s.require("Address", e.notFound, "%v on %s", link.Addr, link.Name) {
		return s
	}
	if !e.carrier {
		s.add(warn, "Carrier", "none, so the interface would have none either: check the cable of %s", link.Name)
	}
	if e.claimed != nil {
		s.add(fail, "UDP port", "%v", e.claimed)
		return s
	}
	use := "is free"
	switch {
	case e.rival:
		s.add(fail, "UDP port", "4791 is held by the ipoibd that runs %s, which is not in the file: reload that one with the file, stop it, or give another address", e.running)
		return s
	case e.running != "":
		s.running, use = true, "is held by the ipoibd that runs "+e.running
	}
	if !s.require("UDP port", e.udp, "4791 %s; firewalls must let it in", use) {
		return s
	}
	if e.tooThin != nil {
		s.add(fail, "MTU", "%v", e.tooThin)
		return s
	}
	s.judgeMTU(e.pathMTU, link.Name)
	if e.burst >= underlay.FullBurst {
		s.add(ok, "Socket buffers", "allow %s in flight", size(int64(e.burst)))
	} else {
		s.add(warn, "Socket buffers", "allow %s in flight, not %s: run `sysctl -w net.core.rmem_max=%d net.core.wmem_max=%[3]d`, outside any container",
			size(int64(e.burst)), size(underlay.FullBurst), underlay.WantedBuffer)
	}
	if h.needsOwnTAP() {
		s.judgeOwnTAPs(h.ownTAPs)
	}
	return s
}

func (s *section) judgeOwnTAPs(taps []tuntap.Link) {
	if i := slices.IndexFunc(taps, func(t tuntap.Link) bool { return t.MTU == datapath.MaxMTU }); i >= 0 {
		s.add(ok, "Own TAP", "%s is prepared: give that name to run", taps[i].Name)
		return
	}
	s.add(warn, "Own TAP", "%s has MTU %d, which this user cannot raise: as root, run `ip link set %[1]s mtu %[3]d`", taps[0].Name, taps[0].MTU, datapath.MaxMTU)
}

func (s *section) judgeMTU(path verbs.MTU, netDevice string) {
	if path == verbs.MTU4096 || netDevice == "" { // on InfiniBand it is the fabric's
		s.add(ok, "MTU", "path MTU %v", path)
		return
	}
	s.add(warn, "MTU", "path MTU %v, which is slower than 4096: if the whole network takes jumbo frames, run `ip link set %s mtu 9000`", path, netDevice)
}

func (c cardFacts) judge(h hostFacts) section {
	s := section{name: c.name, kind: "RDMA port", running: c.running != ""}
	p := c.port
	s.require("Port", c.notFound, "%s is %s, with GID %d (%v)", p.Name(), p.State, c.gid.Index, c.gid.GID.Addr())
	if p.Device == "" {
		return s
	}
	layer := "InfiniBand"
	if p.LinkLayer == verbs.Ethernet {
		layer = strings.TrimSuffix("Ethernet, RoCE on "+p.NetDevice, " on ")
	}
	s.add(ok, "Link layer", "%s", layer)
	if p.LinkLayer == verbs.InfiniBand {
		c.judgeSubnet(&s)
	}

	explained := c.notFound != nil
	explained = !s.require("Library", c.library, "libibverbs loads") || explained
	explained = !s.require("Device file", p.Verbs.Err, "%s", p.Verbs.Path) || explained
	if c.running != "" && c.memory != nil { // the daemon has its own limit, and its own settings
		s.add(warn, "Locked memory", "this user could not start it: %v", c.memory)
		return s
	}
	explained = !s.require("Locked memory", c.memory, "%s; the settings lock up to %s, and more with many peers", c.describeMemlock(), size(c.maxMemory+ibv.QueueMemory)) || explained
	switch {
	case c.open == nil:
		s.judgeMTU(c.pathMTU, p.NetDevice)
		if c.noSRQ != nil {
			s.add(fail, "SRQ", "%v", c.noSRQ)
		}
		if c.partitions != nil {
			s.add(fail, "Partition", "%v", c.partitions)
		}
		if c.noMulticast != nil {
			s.add(fail, "Multicast", "%v", c.noMulticast)
		}
	case !explained:
		s.add(fail, "Driver", "%v", c.open)
	}
	if p.Active() {
		c.judgeCM(&s, h.daemons)
	}
	if h.needsOwnTAP() {
		s.judgeOwnTAPs(h.ownTAPs)
	}
	return s
}

// judgeSubnet sends nothing, so the broadcast group is for `status` to tell of.
func (c cardFacts) judgeSubnet(s *section) {
	s.require("SA", c.umad, "umad can carry the questions for paths and groups")
	switch p := c.port; {
	case p.Active():
		s.add(ok, "Subnet", "a subnet manager has given the port LID %d", p.LID)
	case p.PhysicalState == "LinkUp":
		s.add(warn, "Subnet", "no subnet manager has set up the port, so the interface would have no carrier: start one, such as opensm")
	default:
		s.add(warn, "Subnet", "the link is %s, so the interface would have no carrier: check the cable and the switch port", p.PhysicalState)
	}
}

func (c cardFacts) describeMemlock() string {
	switch {
	case c.memlock == unix.RLIM_INFINITY:
		return "no limit"
	case c.memlock < uint64(c.maxMemory):
		return fmt.Sprintf("CAP_IPC_LOCK lifts the limit of %s", size(int64(c.memlock)))
	}
	return "the limit is " + size(int64(c.memlock))
}

func (c cardFacts) judgeCM(s *section, daemons []datapath.Status) {
	holder := slices.IndexFunc(daemons, func(d datapath.Status) bool { return d.Device == c.port.Name() && d.CM == datapath.QP1 })
	switch {
	case holder >= 0:
		s.add(ok, "CM", "the ipoibd that runs %s owns QP 1, so the kernel can make no RDMA connection on this port", daemons[holder].Name)
	case c.port.LinkLayer == verbs.Ethernet: // the kernel's IPoIB does not run on RoCE, so every peer is an ipoibd
		s.add(ok, "CM", "in-band, which leaves QP 1 to the kernel")
	case c.port.KernelCM:
		s.add(ok, "CM", "in-band, so kernel peers get datagrams; --cm qp1 would need ib_cm unloaded")
	default:
		s.add(ok, "CM", "in-band, so kernel peers get datagrams; --cm qp1 gives them RC, if nothing here will need ib_cm")
	}
}

func size(n int64) string { return units.BytesSize(float64(n)) }
