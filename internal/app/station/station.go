// Package station runs a daemon in a made-up host, inside this process, for the demo and benchmarks.
package station

import (
	"context"
	"log/slog"
	"net/netip"
	"sync"

	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/app/stall"
)

// Interface is the name of every station's TAP.
const Interface = "ibcm0"

// Station is a host with a running daemon.
type Station struct {
	*daemon.Daemon
	Host  *host.Host
	Addr  netip.Addr
	Stall stall.Device
	// Stop ends the daemon and waits for it. It may be called again.
	Stop func() error
}

// Start runs a daemon on the host's device, with one address. If settle is
// not nil, the goroutine of the daemon's loop calls it first.
func Start(h *host.Host, addr netip.Prefix, c daemon.Config, settle func()) (*Station, error) {
	s := &Station{Host: h, Addr: addr.Addr()}
	c.Name, c.Device, c.Addrs = Interface, host.Device, []netip.Prefix{addr}
	c.Log, c.Wrap = slog.New(slog.DiscardHandler), s.Stall.Wrap
	if err := h.Do(func() (err error) {
		s.Daemon, err = daemon.Start(c)
		return err
	}); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() {
		if settle != nil {
			settle()
		}
		ended <- s.Run(ctx)
	}()
	s.Stop = sync.OnceValue(func() error { cancel(); return <-ended })
	return s, nil
}
