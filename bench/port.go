package bench

import (
	"errors"
	"fmt"
	"strings"

	"github.com/ipoibd/ipoibd/bench/internal/pair"
)

// portFlags says where one of two real hosts sends or receives, in perftest's letters.
type portFlags struct {
	Device   string `short:"d" aliases:"ib-dev" placeholder:"DEV" help:"An RDMA device, or an Ethernet interface for the embedded engine."`
	IBPort   *uint8 `short:"i" name:"ib-port" placeholder:"N" help:"Port of the RDMA device (its only active one)."`
	GIDIndex *uint8 `short:"x" placeholder:"N" help:"Entry of the port's GID table."`
	Port     uint16 `short:"p" placeholder:"N" help:"TCP port on which the receiver waits (18515)."`
}

func (f *portFlags) check() error {
	switch {
	case f.Device == "" && *f != portFlags{}:
		return errors.New("--ib-port, --gid-index and --port are for a sweep between two hosts: give --device too")
	case f.IBPort != nil && strings.ContainsAny(f.Device, ":/"):
		return fmt.Errorf("%s names its port already: leave out --ib-port", f.Device)
	}
	return nil
}

func (f *portFlags) config() pair.Config {
	c := pair.Config{Device: f.Device, Port: f.Port}
	if f.IBPort != nil {
		c.Device = fmt.Sprintf("%s:%d", f.Device, *f.IBPort)
	}
	if f.GIDIndex != nil {
		c.GIDIndex = new(int(*f.GIDIndex))
	}
	return c
}
