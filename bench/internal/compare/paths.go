package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/app/host"
)

const (
	// device is the interface of every path but the underlay.
	device = "path0"
	// socketBuffer is what socat and the receiver of UDP ask for.
	socketBuffer = 4 << 20
)

var errNoVXLAN = errors.New("no VXLAN interface can be made")

// path is a way to join hosts.
type path struct {
	name  record.Path
	label string
	tools []*tool
	// noDaemon has no process of its own, pairOnly joins just two hosts, and noUnderlay does not cross the wire.
	noDaemon, pairOnly, noUnderlay bool
	// start sets one host up, after all those before it.
	start func(ctx context.Context, t *trial, i int) error
}

var paths = []*path{
	{name: record.Underlay, label: "bare underlay", noDaemon: true, start: func(_ context.Context, t *trial, _ int) error {
		t.settings = fmt.Sprintf("veth; MTU %d", t.measure.wire.mtu())
		return nil
	}},
	{name: record.VXLAN, label: "kernel VXLAN", noDaemon: true, start: startVXLAN},
	{name: record.TwoTAPs, label: "two TAPs", noDaemon: true, pairOnly: true, noUnderlay: true, start: startTAPs},
	{name: record.Socat, label: "socat relay", tools: []*tool{socat}, pairOnly: true, start: startSocat},
	{name: record.WireGuard, label: "wireguard-go", tools: []*tool{wireguard, mount}, start: startWireGuard},
	{name: record.Connected, label: "ipoibd", start: withFlags()},
	{name: record.MTU1500, label: "ipoibd, MTU 1500", start: withFlags("--mtu", "1500")},
	{name: record.Datagram, label: "ipoibd, datagram", start: withFlags("--mode", "datagram")},
	{name: record.VXLANInside, label: "ipoibd, VXLAN inside", start: startVXLANInside},
	{name: record.Workers1, label: "ipoibd, 1 worker", start: withFlags("--queues", "1")},
	{name: record.Workers2, label: "ipoibd, 2 workers", start: withFlags("--queues", "2")},
	{name: record.Workers4, label: "ipoibd, 4 workers", start: withFlags("--queues", "4")},
	{name: record.Other, label: "other ipoibd", start: func(ctx context.Context, t *trial, i int) error {
		return t.startIpoibd(ctx, i, cmp.Or(t.Other, t.Binary), t.OtherFlags)
	}},
}

func withFlags(flags ...string) func(context.Context, *trial, int) error {
	return func(ctx context.Context, t *trial, i int) error {
		return t.startIpoibd(ctx, i, t.Binary, slices.Concat(t.Flags, flags))
	}
}

func (t *trial) startIpoibd(ctx context.Context, i int, binary string, flags []string) error {
	line := slices.Concat([]string{binary}, words("run %s --device %s --addr %v", device, host.Device, testbed.Overlay(i)), flags)
	link, err := t.startDaemon(ctx, i, command(ctx, line...))
	if err == nil {
		err = t.daemons[i].awaitText(ctx, "msg=ready")
	}
	if err == nil {
		link, err = t.hosts[i].Netlink().LinkByIndex(link.Attrs().Index)
	}
	if err == nil && i == 0 {
		t.settings = fmt.Sprintf("ipoibd %s; MTU %d", strings.Join(line[1:], " "), link.Attrs().MTU)
	}
	return err
}

// startDaemon starts the path's program on a host, and returns the interface that it makes.
func (t *trial) startDaemon(ctx context.Context, i int, cmd *exec.Cmd) (netlink.Link, error) {
	p, err := t.start(t.hosts[i], cmd)
	if err != nil {
		return nil, err
	}
	p.name, t.daemons = t.path.label, append(t.daemons, p)
	var link netlink.Link
	err = p.await(ctx, func() bool {
		link, _ = t.hosts[i].Netlink().LinkByName(device)
		return link != nil
	})
	return link, err
}

// linkUp brings a host's end of the path up, and notes how it was made.
func (t *trial) linkUp(i int, link netlink.Link, mtu int, how string) error {
	if i == 0 {
		t.settings = fmt.Sprintf("%s; MTU %d", how, mtu)
	}
	n, addr := t.hosts[i].Netlink(), &net.IPNet{IP: t.addr(i).AsSlice(), Mask: net.CIDRMask(t.prefix(i).Bits(), 32)}
	return errors.Join(n.LinkSetMTU(link, mtu), n.AddrAdd(link, &netlink.Addr{IPNet: addr}), n.LinkSetUp(link))
}

func startVXLAN(_ context.Context, t *trial, i int) error {
	const overhead = 20 + 8 + 8 + 14
	link, err := addVXLAN(t.hosts[i], device, host.Device)
	if err != nil {
		return err
	}
	return t.linkUp(i, link, t.measure.wire.mtu()-overhead, "VXLAN with learning, UDP checksums and all offloads")
}

// startVXLANInside runs VXLAN over ipoibd, with the MTU that container networks usually have.
func startVXLANInside(ctx context.Context, t *trial, i int) error {
	const mtu = 1450
	if err := t.startIpoibd(ctx, i, t.Binary, t.Flags); err != nil {
		return err
	}
	link, err := addVXLAN(t.hosts[i], "inner0", device)
	if err != nil {
		return err
	}
	return t.linkUp(i, link, mtu, t.settings+"; inside it, VXLAN with learning and UDP checksums")
}

func addVXLAN(h *host.Host, name, over string) (netlink.Link, error) {
	beneath, err := h.Netlink().LinkByName(over)
	if err != nil {
		return nil, err
	}
	link := &netlink.Vxlan{
		LinkAttrs: netlink.NewLinkAttrs(), VxlanId: 1, Port: 4789, VtepDevIndex: beneath.Attrs().Index,
		Group: net.IPv4(233, 252, 0, 1), Learning: true, UDPCSum: true,
	}
	link.Name = name
	if err := h.Netlink().LinkAdd(link); err != nil {
		return nil, fmt.Errorf("%w (%w): the kernel needs its vxlan module", errNoVXLAN, err)
	}
	return link, nil
}

// startSocat leaves large frames to IP's fragmentation, which is fastest, unless the wire is to lose packets.
func startSocat(ctx context.Context, t *trial, i int) error {
	const overhead = 20 + 8 + 14
	mtu := 65000
	if w := t.measure.wire; w.single {
		mtu = w.mtu() - overhead
	}
	// It writes the interface's flags back after reading them, so without iff-up it could undo raise.
	line := words("socat -b 65536 TUN,tun-name=%s,tun-type=tap,iff-no-pi,iff-up UDP-DATAGRAM:%v:5000,bind=:5000,rcvbuf=%[3]d,sndbuf=%[3]d",
		device, testbed.Underlay(1-i).Addr(), socketBuffer)
	link, err := t.startDaemon(ctx, i, command(ctx, line...))
	if err != nil {
		return err
	}
	return t.linkUp(i, link, mtu, strings.Join(line, " "))
}
