package tuntap

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// MaxQueues is the most queues that SetQueues gives a device.
const MaxQueues = 64

// Queue is one of a device's queues. It lasts until the device's Close or SetQueues.
type Queue struct{ fd int }

// SetQueues gives the device n queues, and returns them. The first is the one that
// the Device itself reads. Linux spreads the host's flows over them, so each must
// be read. No queue may be in use meanwhile. A new queue sets the carrier anew.
func (d *Device) SetQueues(n int, carrier bool) ([]*Queue, error) {
	d.closeQueues()
	if n <= 1 {
		return []*Queue{&d.Queue}, nil
	}
	err := d.within(func(_ space, link *netlink.LinkAttrs) error {
		for len(d.more) < min(n, MaxQueues)-1 {
			fd, err := claim(link.Name, unix.IFF_TAP|unix.IFF_NO_PI|unix.IFF_VNET_HDR|unix.IFF_MULTI_QUEUE|unix.IFF_NO_CARRIER*uint16(bit(!carrier)))
			if errors.Is(err, unix.EINVAL) {
				return fmt.Errorf("%s was made with one queue: make it with `ip tuntap add mode tap multi_queue`, or leave --queues out", link.Name)
			}
			if err != nil {
				return withCure(err)
			}
			d.more = append(d.more, &Queue{fd})
		}
		return nil
	})
	if err != nil {
		d.closeQueues()
		return nil, err
	}
	return append([]*Queue{&d.Queue}, d.more...), nil
}

func (d *Device) closeQueues() {
	for _, q := range d.more {
		_ = unix.Close(q.fd)
	}
	d.more = nil
}
