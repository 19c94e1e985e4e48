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

// Why SetQueues may give a device only one queue. It wraps them with the cure.
var (
	ErrNoSteering  = errors.New("cannot load the eBPF program that steers flows to queues")
	ErrSingleQueue = errors.New("was made with one queue")
)

// SetQueues gives the device n queues, of which the first is the Device's own, and clears
// all pins. Unicast IP goes to the queue at its flow hash mod n, and all else to the first.
// No queue may be in use meanwhile. If it fails, the device has the queues that it had.
func (d *Device) SetQueues(n int) ([]*Queue, error) {
	// Those that are there stay, since a device that is out of reach can get no new ones.
	had, more := len(d.more), min(max(n, 1), MaxQueues)-1
	var err error
	if more == 0 {
		_ = d.setSteering(-1, nil) // also that of a daemon which was killed; with one queue, none is run
	} else {
		err = d.steer(more + 1)
	}
	if err == nil && more > had {
		err = d.addQueues(more)
	}
	if err != nil {
		d.closeQueues(had)
		return nil, err
	}
	d.closeQueues(more)
	return append([]*Queue{&d.Queue}, d.more...), nil
}

func (d *Device) addQueues(more int) error {
	return d.within(func(_ space, link *netlink.LinkAttrs) error {
		for len(d.more) < more {
			fd, err := claim(link.Name, unix.IFF_TAP|unix.IFF_NO_PI|unix.IFF_VNET_HDR|iffBackpressure|unix.IFF_MULTI_QUEUE)
			if errors.Is(err, unix.EINVAL) {
				return fmt.Errorf("%s %w: make it with `ip tuntap add mode tap multi_queue`", link.Name, ErrSingleQueue)
			}
			if err != nil {
				return withCure(err)
			}
			d.more = append(d.more, &Queue{fd})
		}
		return nil
	})
}

// closeQueues leaves that many beside the first. Linux numbers queues as they are opened,
// and gives a closed one's number to the last, so closing the tail renumbers no other.
func (d *Device) closeQueues(more int) {
	for _, q := range d.more[more:] {
		_ = unix.Close(q.fd)
	}
	d.more = d.more[:more]
	if more == 0 && d.pins != nil {
		_ = d.setSteering(-1, nil) // or a persistent device would keep it
	}
}
