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
// If SetQueues fails, the device has the queues that it had.
func (d *Device) SetQueues(n int, carrier bool) ([]*Queue, error) {
	// Those that are there stay, since a device that is out of reach can get no new ones.
	had, more := len(d.more), min(max(n, 1), MaxQueues)-1
	if more <= had {
		d.closeQueues(more)
	} else if err := d.addQueues(more, carrier); err != nil {
		d.closeQueues(had)
		return nil, err
	}
	return append([]*Queue{&d.Queue}, d.more...), nil
}

func (d *Device) addQueues(more int, carrier bool) error {
	return d.within(func(_ space, link *netlink.LinkAttrs) error {
		for len(d.more) < more {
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
}

// closeQueues leaves that many beside the first.
func (d *Device) closeQueues(more int) {
	for _, q := range d.more[more:] {
		_ = unix.Close(q.fd)
	}
	d.more = d.more[:more]
}
