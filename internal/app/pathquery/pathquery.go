// Package pathquery asks a subnet for one path, or serves its hosts with many,
// through libibumad alone.
package pathquery

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/fabric/umad"
	"github.com/ipoibd/ipoibd/verbs"
)

// FindPort returns the InfiniBand port of a name like mlx5_0 or mlx5_0:1, or for "" the first that is active.
func FindPort(name string) (umad.Port, error) {
	device, number := name, 0
	if i := strings.LastIndexAny(name, ":/"); i >= 0 {
		n, err := strconv.ParseUint(name[i+1:], 10, 8)
		if err != nil || n == 0 || i == 0 {
			return umad.Port{}, fmt.Errorf("%q is not an RDMA port: write it like mlx5_0 or mlx5_0:1", name)
		}
		device, number = name[:i], int(n)
	}
	port, err := umad.ReadPort(device, number)
	switch {
	case errors.Is(err, umad.ErrNoPort) && name == "":
		return port, errors.New("this host has no InfiniBand port: load the card's driver, such as mlx5_ib")
	case errors.Is(err, umad.ErrNoPort):
		return port, fmt.Errorf("no RDMA port %q: ipoibd doctor lists those that there are", name)
	case err == nil && port.LinkLayer != verbs.InfiniBand:
		return port, fmt.Errorf("%s is a RoCE port, which has no subnet manager and needs no paths", portName(port))
	}
	return port, err
}

func portName(p umad.Port) string { return fmt.Sprintf("%s:%d", p.Device, p.Number) }

// Answer is a path, and the port that it starts from.
type Answer struct {
	sa.Path
	Device string // mlx5_0:1
	Port   verbs.PortState
	// Bypassed says why a path service that was named could not be used.
	Bypassed error
}

// Ask returns the path from a port, which is named as for [FindPort]. Unless
// service is zero, the path service on that port is asked first.
func Ask(ctx context.Context, device string, key sa.PathKey, service verbs.GID) (Answer, error) {
	port, err := FindPort(device)
	if err != nil {
		return Answer{}, err
	}
	a := Answer{Device: portName(port), Port: port.State}
	switch {
	case !a.Port.Active:
		return a, fmt.Errorf("%s is not active: check the cable, and that a subnet manager runs", a.Device)
	case a.Port.PKeyIndex(key.PKey) < 0:
		return a, fmt.Errorf("P_Key %v is not in the table of %s: add the port to that partition at the subnet manager", key.PKey, a.Device)
	}
	q, err := openGSI(port, nil, nil)
	if err != nil {
		return a, err
	}
	defer q.close()

	client := sa.New(sa.Config{Rand: seed()})
	machines := []machine{client}
	var first *pathd.Client
	if service != (verbs.GID{}) {
		first = pathd.NewClient(client, pathd.ClientConfig{Server: service, Rand: seed()})
		machines = append(machines, first)
	}
	client.SetPort(time.Now(), a.Port)
	for {
		a.Path, err = client.Path(time.Now(), key)
		switch {
		case errors.Is(err, sa.ErrSilent):
			return a, fmt.Errorf("the subnet manager at LID %d does not answer: check that it runs", a.Port.SMLID)
		case errors.Is(err, sa.ErrNoPath):
			return a, fmt.Errorf("%v: %w: check that the port is active and in partition %v, or that a router leads to its subnet", key.DGID, err, key.PKey)
		case !errors.Is(err, sa.ErrPending):
			if first != nil {
				a.Bypassed = first.Err()
			}
			return a, err
		}
		if err := errors.Join(ctx.Err(), q.turn(machines...)); err != nil {
			return a, err
		}
	}
}
