package datapath

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/poll"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
)

// Most of a packet's cost is in the TAP's system calls: a copy each way, and the
// host's whole receive path. Lanes take those to other cores. Each serves one queue
// of the TAP with buffers that the loop lends it, and knows nothing else, so peers,
// QPs and windows keep their one owner.

const (
	// laneSlots is how many send slots a lane may have, empty or read.
	laneSlots = 8
	// laneWrites is how many messages may wait for a lane. Then the loop waits, as it does for its own writes.
	laneWrites = 64
	// leastHandOver is the size of a message that takes longer to write than to hand over.
	leastHandOver = 8 << 10
)

// errand is a frame to read into a send slot, or to write from a receive slot.
type errand struct {
	lane   *lane
	write  bool
	slot   srq.Slot
	header tuntap.Header
	data   []byte
	err    error
}

type lane struct {
	queue         *tuntap.Queue
	bell          *poll.Bell
	reads, writes chan errand
	hungry        atomic.Bool // it sleeps until it is lent a slot
	// What is out on errands, as the loop counts it.
	reading, writing int
}

type lanes struct {
	all      []*lane
	done     chan errand // has room for all that can be out
	bell     *poll.Bell  // the loop's
	stopping atomic.Bool
	running  sync.WaitGroup
}

// Spread has each of the TAP's queues served by a goroutine of its own. It follows Serve.
// Messages from one peer keep to one queue, and Linux sends a flow's frames by the same.
func (i *Interface) Spread(queues []*tuntap.Queue) {
	if i.stage != serving {
		return
	}
	ls := &lanes{done: make(chan errand, len(queues)*(laneSlots+laneWrites+1)+len(i.port.completions))}
	var err error
	if ls.bell, err = poll.NewBell(); err != nil {
		i.end(err)
		return
	}
	i.lanes, i.pollFD().Fd = ls, ls.bell.FD()
	for _, q := range queues {
		l := &lane{queue: q, reads: make(chan errand, laneSlots), writes: make(chan errand, laneWrites)}
		if l.bell, err = poll.NewBell(); err != nil {
			i.end(err)
			return
		}
		ls.all = append(ls.all, l)
		ls.running.Go(func() { ls.run(l) })
	}
}

// run is a lane's goroutine.
func (ls *lanes) run(l *lane) {
	var e, empty errand
	finish := func(e *errand) {
		ls.done <- *e
		ls.bell.Ring()
		e.data = nil
	}
	fds := []unix.PollFd{{Fd: l.bell.FD(), Events: unix.POLLIN}, {Events: unix.POLLIN}}
	for {
		if fds[0].Revents != 0 {
			l.bell.Answer()
		}
		if ls.stopping.Load() {
			break
		}
		for range len(l.writes) {
			e = <-l.writes
			e.err = l.queue.Write(&e.header, e.data)
			finish(&e)
		}
		for range laneSlots + 1 {
			if empty.data == nil && len(l.reads) > 0 {
				empty = <-l.reads
			}
			if empty.data == nil {
				break
			}
			n, err := l.queue.Read(&empty.header, empty.data)
			if errors.Is(err, tuntap.ErrEmpty) || errors.Is(err, tuntap.ErrDown) {
				break
			}
			empty.data, empty.err = empty.data[:n], err
			finish(&empty)
		}
		// With no buffer to read into, frames wait in the TAP's own queue.
		l.hungry.Store(empty.data == nil)
		if fds[1].Fd = -1; empty.data != nil || len(l.reads) > 0 {
			fds[1].Fd = int32(l.queue.FD())
		}
		_ = poll.Wait(fds, time.Time{}) // it fails only for want of memory, and is tried again
	}
	if empty.data != nil {
		finish(&empty)
	}
}

// collect takes what the lanes have done, and lends them more slots.
func (i *Interface) collect(now time.Time, rung bool) {
	p, ls := i.port, i.lanes
	if rung {
		ls.bell.Answer()
	}
	for range len(ls.done) {
		switch e := <-ls.done; {
		case e.write:
			e.lane.writing--
			i.wrote(e.err)
			i.srq.Release(now, e.slot)
		case e.err != nil:
			p.pool.Put(e.slot)
			p.fatal = fmt.Errorf("%s: %w", i.link.Name, e.err)
		default:
			e.lane.reading--
			i.out = e.header
			i.takeFrame(now, e.slot, len(e.data))
		}
	}
	for _, l := range ls.all {
		for ; l.reading < laneSlots; l.reading++ {
			slot, ok := p.pool.Get(now)
			if !ok {
				break
			}
			l.reads <- errand{lane: l, slot: slot, data: p.body(slot)}
		}
		if len(l.reads) > 0 && l.hungry.Swap(false) {
			l.bell.Ring()
		}
	}
}

// loan is a receive slot, which a lane may take over from the loop.
type loan struct {
	slot  srq.Slot
	peer  srq.Peer
	taken bool
}

// writeByLane is write for the packet in a loan's slot.
func (i *Interface) writeByLane(h *tuntap.Header, payload []byte, from *loan) {
	l := i.lanes.all[int(from.peer)%len(i.lanes.all)]
	if from.taken || l.writing == 0 && len(payload) < leastHandOver {
		i.wrote(l.queue.Write(h, payload))
		return
	}
	from.taken = true
	l.writing++
	l.writes <- errand{lane: l, write: true, slot: from.slot, header: *h, data: payload}
	l.bell.Ring()
}

// stopLanes ends the lanes, if there are any, and takes back what they were lent.
func (i *Interface) stopLanes() {
	ls := i.lanes
	if i.lanes = nil; ls == nil {
		return
	}
	ls.stopping.Store(true)
	for _, l := range ls.all {
		l.bell.Ring()
	}
	ls.running.Wait()
	ls.bell.Close()
	left := []chan errand{ls.done}
	for _, l := range ls.all {
		l.bell.Close()
		left = append(left, l.reads, l.writes)
	}
	for _, errands := range left {
		for range len(errands) {
			if e := <-errands; e.write {
				i.srq.Release(i.port.config.clock(), e.slot)
			} else {
				i.port.pool.Put(e.slot)
			}
		}
	}
}
