package ibv

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ipoibd/ipoibd/fabric/umad"
	"github.com/ipoibd/ipoibd/verbs"
)

// shares lists the open shares of QP 1. Set-up calls add to it while the owner reads it.
type shares struct {
	adding sync.Mutex
	list   atomic.Pointer[[]*gsi]
}

func (s *shares) all() []*gsi {
	if list := s.list.Load(); list != nil {
		return *list
	}
	return nil
}

func (s *shares) add(g *gsi) {
	s.adding.Lock()
	defer s.adding.Unlock()
	s.list.Store(new(append(slices.Clip(s.all()), g)))
}

// OpenAgent fails with [umad.ErrUnavailable] if libibumad or its device is missing.
func (d *device) OpenAgent(c verbs.AgentConfig) (verbs.UD, error) {
	if c.Depth < 1 {
		return nil, fmt.Errorf("QP 1 cannot have queues of depth %d", c.Depth)
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	agent, err := d.openUMAD(umad.Config{Class: c.Class, Version: c.Version, OUI: c.OUI, Methods: c.Methods, Timeout: c.Window})
	if err != nil {
		return nil, err
	}
	return d.addGSI(verbs.QPN(c.Class)<<24|verbs.GSIQPN, agent, agent, c.Depth, c.Depth), nil
}

// openUMAD registers an agent on the device's port.
func (d *device) openUMAD(c umad.Config) (*umad.Agent, error) {
	if err := thisHost.umad(d.info).Err; err != nil {
		return nil, fmt.Errorf("%w: %w", umad.ErrUnavailable, err)
	}
	c.Device, c.Port = d.info.Device, d.info.Number
	agent, err := umad.Open(c)
	if errors.Is(err, umad.ErrInUse) {
		err = fmt.Errorf("%s: %w", d.port.Name, verbs.ErrGSIBusy)
	}
	return agent, err
}
