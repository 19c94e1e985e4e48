// Package provider opens the device that an operator names, on a card or on the embedded engine.
package provider

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/ibv"
)

// Config says what to open.
type Config struct {
	// Device is a network interface or a local address, for the embedded engine, or an RDMA port.
	Device string

	// These are for RDMA ports: see [ibv.Config].
	GIDIndex *int
	Memory   int
	Budget   int64

	// NoOffload is for the embedded engine: see [soft.Config].
	NoOffload bool
}

// Open opens the provider that the device's name calls for, and never the other in its place.
func Open(c Config) (verbs.Device, error) {
	at, err := Locate(c, Location{}, false)
	if err != nil {
		return nil, err
	}
	return at.Open(c)
}

// CheckSRQ returns why a port cannot run connected mode, with the cure, or nil.
func CheckSRQ(p verbs.Port) error {
	if p.MaxSRQDepth == 0 {
		return fmt.Errorf("%s has no shared receive queues, which connected mode needs: use --mode datagram", p.Name)
	}
	return nil
}

// CheckMulticast returns why a port's hosts cannot find each other unless they are listed, with the cure, or nil.
func CheckMulticast(p verbs.Port) error {
	if p.NoMulticast && p.LinkLayer == verbs.Ethernet {
		return fmt.Errorf("%s has no multicast, so no other host could be found: list the hosts of the link with --peer, here and on each of them", p.Name)
	}
	return nil
}

// Emulated reports whether software does a card's work at p: the embedded engine,
// or a kernel driver on top of a network interface, as rxe and siw are.
func Emulated(p verbs.Port) bool {
	if p.Provider == verbs.Soft {
		return true
	}
	device, _, _ := strings.Cut(p.Name, ":")
	_, err := os.Stat(filepath.Join("/sys/class/infiniband", device, "parent"))
	return err == nil
}

// FindEndpoint is [underlay.Find], with the host's RDMA ports among the choices for a device that was not found.
func FindEndpoint(device string) (underlay.Endpoint, error) {
	endpoint, err := underlay.Find(device)
	if !errors.Is(err, underlay.ErrNoDevice) {
		return endpoint, err
	}
	if names := ibv.PortNames(); len(names) > 0 {
		err = fmt.Errorf("%w, or the RDMA port %s", err, strings.Join(names, " or "))
	}
	return endpoint, err
}
