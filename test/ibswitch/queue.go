package ibswitch

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

// queue is one of a card's queues.
type queue struct {
	*soft.Device
	card *Card
	link *link
}

// OpenQueue implements [verbs.Device].
func (c *Card) OpenQueue() (verbs.Queue, error) {
	engine, err := c.Device.OpenQueue()
	if err != nil {
		return nil, err
	}
	return queue{engine.(*soft.Device), c, c.links[len(c.links)-1]}, nil
}

// Port implements [verbs.Queue].
func (q queue) Port() verbs.Port {
	q.card.fabric.mu.Lock()
	defer q.card.fabric.mu.Unlock()
	return q.card.port
}

// Deadline returns when the queue next has work, or the zero time.
func (q queue) Deadline() time.Time {
	q.card.fabric.mu.Lock()
	defer q.card.fabric.mu.Unlock()
	if q.link.incoming.Len() > 0 {
		return timer.Earliest(q.link.incoming.At(0).arrives, q.Device.Deadline())
	}
	return q.Device.Deadline()
}

// Wait implements [verbs.Queue].
func (q queue) Wait(fds []unix.PollFd, deadline time.Time) error {
	return q.Device.Wait(fds, timer.Earliest(deadline, q.Deadline()))
}

type rc struct {
	verbs.RC
	card *Card
}

// CreateRC implements [verbs.Queue].
func (q queue) CreateRC(config verbs.RCConfig) (_ verbs.RC, err error) {
	if config.PKey, err = q.card.member(config.PKey); err != nil {
		return nil, err
	}
	qp, err := q.Device.CreateRC(config)
	if err != nil {
		return nil, err
	}
	return rc{qp, q.card}, nil
}

func (q rc) Connect(p verbs.RCParams) error {
	if p.Path.DLID == 0 {
		return fmt.Errorf("the path to %v has no LID", p.Path.DGID)
	}
	p.Path.DGID = q.card.fabric.name(remoteOf(p.Path))
	return q.RC.Connect(p)
}
