package main

import (
	"context"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/ibv"
)

// await returns when done is true or ctx has ended. It calls waiting once, if it has to wait.
func await(ctx context.Context, done func() bool, waiting func()) {
	const pause = 100 * time.Millisecond
	for waiting = sync.OnceFunc(waiting); ctx.Err() == nil && !done(); {
		waiting()
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

// awaitDevices gives drivers, udev and DHCP their time. Starting says what still lacks after that.
func awaitDevices(ctx context.Context, s *settings, log *slog.Logger) {
	for _, i := range s.interfaces {
		await(ctx, func() bool { return settled(i.Device) }, func() { log.Info("waiting for the device and its address", "device", i.Device) })
	}
}

// awaitCarrier waits for the interfaces that have addresses, and so are up, to be able to send.
func awaitCarrier(ctx context.Context, s *settings, group *daemon.Group, log *slog.Logger) {
	for _, i := range s.interfaces {
		await(ctx, func() bool {
			report, _ := group.Report()
			return len(i.Addr) == 0 || !slices.ContainsFunc(report.Interfaces, func(s datapath.Status) bool { return s.Name == i.Name && !s.Carrier })
		}, func() { log.Info("waiting for carrier", "interface", i.Name) })
	}
}

// settled reports whether a device is there with an address to keep. A link-local one
// counts only if it was asked for: at boot it comes first, and the real one follows.
func settled(device string) bool {
	if ibv.IsDevice(device) {
		_, err := net.InterfaceByName(device) // the kernel's ib0
		return err == nil || slices.ContainsFunc(ibv.Ports(), func(p ibv.PortInfo) bool {
			return (device == p.Device || strings.Replace(device, "/", ":", 1) == p.Name()) && settledPort(p)
		})
	}
	endpoint, err := underlay.Find(device)
	if _, notAddr := netip.ParseAddr(device); err != nil || notAddr != nil && endpoint.Addr.IsLinkLocalUnicast() {
		return false
	}
	// An IPv6 address cannot be bound until it is known to be unique.
	probe, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(endpoint.Addr.WithZone(endpoint.Name), 0)))
	return err == nil && probe.Close() == nil
}

func settledPort(p ibv.PortInfo) bool {
	if p.LinkLayer == verbs.InfiniBand {
		return p.Verbs.Err == nil && p.UMAD.Err == nil
	}
	return p.Verbs.Err == nil && p.Active() && slices.ContainsFunc(p.GIDs, func(e ibv.GIDEntry) bool { return !e.GID.Addr().IsLinkLocalUnicast() })
}
