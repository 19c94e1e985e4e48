package ibv

import (
	"os"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/dl"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/verbs"
)

// loop is the state of the owner's turns.
type loop struct {
	call         dl.Caller
	scratch      *scratch
	scratchPages []byte
	own          [ownFDs]unix.PollFd
	fds          []unix.PollFd

	// A queue joins these at its first post, so no set-up call touches them.
	senders   map[verbs.QPN]*sendQueue
	receivers []*recvQueue // nil where one has ended
	// The queues that hold posts for the next Flush.
	dueSends []*sendQueue
	dueRecvs []*recvQueue
	// sendRoom is how many more sends the completion queue has entries for. Any others stay due.
	sendRoom int

	// ready[next:] is what Poll has yet to hand out.
	ready []verbs.Completion
	next  int
	// retired are the QPs that have closed. Poll has said so of retired[:heard].
	retired []verbs.QPN
	heard   int

	armed bool // the next completion will make the channel readable
	lost  bool
}

// scratch is what the library reads and writes during the owner's calls. It
// lies outside Go's heap, and the library keeps no pointer into it.
type scratch struct {
	sends [batch]cSendWR
	recvs [batch]cRecvWR
	sges  [batch]cSGE
	wcs   [batch]cWC
	event cAsyncEvent
	out   [2]uintptr // results that nobody reads
}

// The device's own descriptors.
const (
	fdChannel = iota
	fdAsync
	fdMailbox
	ownFDs
)

// workID is our name for a work request: a send's number within its QP, or a
// receive's queue and slot.
type workID uint64

const (
	recvWork   workID = 1 << 63
	markerWork workID = 1 << 62
)

func (d *device) startLoop() (err error) {
	d.scratchPages, err = mapMemory(int(unsafe.Sizeof(scratch{})))
	if err != nil {
		return err
	}
	d.scratch = (*scratch)(unsafe.Pointer(&d.scratchPages[0]))
	d.senders = map[verbs.QPN]*sendQueue{}
	d.mailbox.bell, err = poll.NewBell()
	if err != nil {
		return err
	}
	for i, fd := range [...]int32{
		fdChannel: dl.Pointer[cChannel](d.channel).fd,
		fdAsync:   d.ops.asyncFD,
		fdMailbox: d.mailbox.bell.FD(),
	} {
		if err := unix.SetNonblock(int(fd), true); err != nil {
			return os.NewSyscallError("fcntl", err)
		}
		d.own[i] = unix.PollFd{Fd: fd, Events: unix.POLLIN}
	}
	return nil
}

func (d *device) Wait(fds []unix.PollFd, deadline time.Time) error {
	if (deadline.IsZero() || time.Until(deadline) > 0) && !d.maySleep() {
		deadline = poll.Now
	}
	d.fds = append(append(d.fds[:0], d.own[:]...), fds...)
	gsis := d.gsis.all()
	if d.lost { // its descriptors may stay ready for ever
		d.fds[fdChannel].Fd, d.fds[fdAsync].Fd, gsis = -1, -1, nil
	}
	for _, g := range gsis {
		d.fds = append(d.fds, unix.PollFd{Fd: g.fd, Events: unix.POLLIN})
	}
	err := poll.Wait(d.fds, deadline)
	copy(fds, d.fds[ownFDs:])
	if err != nil {
		return err
	}

	if d.fds[fdChannel].Revents != 0 {
		d.readChannel()
	}
	if d.fds[fdAsync].Revents != 0 {
		d.readEvents()
	}
	if d.fds[fdMailbox].Revents != 0 {
		d.mailbox.deliver()
	}
	for i, g := range gsis {
		if d.fds[ownFDs+len(fds)+i].Revents != 0 {
			g.readable = !d.lost
		}
	}
	return nil
}

// maySleep reports whether there is nothing to do, and arranges to be woken.
// Arming covers only later completions, so the queue is read once more after it.
func (d *device) maySleep() bool {
	if len(d.ready) > 0 || len(d.dueSends) > 0 && d.sendRoom > 0 || len(d.dueRecvs) > 0 {
		return false
	}
	for _, g := range d.gsis.all() {
		if len(g.pending) > 0 {
			return false
		}
	}
	if !d.armed && !d.lost {
		d.armed = true
		if d.call.Int(d.ops.reqNotifyCQ, d.cq, 0, 0) != 0 {
			d.lose()
		}
	}
	return d.reap() == 0 && len(d.ready) == 0
}

func (d *device) readChannel() {
	out := &d.scratch.out
	if d.call.Int(lib.getCQEvent, d.channel, addressOf(&out[0]), addressOf(&out[1])) != 0 {
		d.lose() // readable and yet empty: the kernel has hung up
		return
	}
	d.call.Int(lib.ackCQEvents, d.cq, 1, 0)
	d.armed = false
}

func (d *device) Poll(_ time.Time, out []verbs.Completion) int {
	d.forgetRetired()
	for _, g := range d.gsis.all() {
		if g.readable {
			g.receive()
		}
	}
	n := d.handOut(out)
	for more := true; more && n < len(out); {
		more = d.reap() == batch
		n += d.handOut(out[n:])
	}
	return n
}

func (d *device) handOut(out []verbs.Completion) int {
	n := copy(out, d.ready[d.next:])
	d.next += n
	if d.next == len(d.ready) {
		d.ready, d.next, d.heard = d.ready[:0], 0, len(d.retired)
	}
	return n
}

func (d *device) report(c verbs.Completion) { d.ready = append(d.ready, c) }

// reap moves one batch from the completion queue to ready, and returns its length.
func (d *device) reap() int {
	if d.lost {
		return 0
	}
	wcs := &d.scratch.wcs
	n := d.call.Int(d.ops.pollCQ, d.cq, batch, addressOf(wcs))
	if n < 0 {
		d.lose()
		return 0
	}
	for i := range wcs[:n] {
		switch wc := &wcs[i]; {
		case wc.id&recvWork != 0:
			d.receivers[(wc.id&^recvWork)>>32].complete(wc)
		case wc.id == markerWork:
			if q := d.rcs.get(wc.qpn); q != nil {
				q.drained.fire()
			}
		default:
			d.senders[wc.qpn].complete(uint64(wc.id), verbs.Status(wc.status))
		}
	}
	return n
}

// reapAll empties the completion queue, so that an event follows all that led to it.
func (d *device) reapAll() {
	for more := true; more; {
		more = d.reap() == batch
	}
}

func (d *device) Flush(time.Time) {
	for _, q := range d.dueRecvs {
		q.flush()
	}
	for _, q := range d.dueSends {
		q.flush()
	}
	d.dueRecvs = d.dueRecvs[:0]
	d.dueSends = slices.DeleteFunc(d.dueSends, func(q *sendQueue) bool { return !q.due })
	for _, g := range d.gsis.all() {
		g.flush()
	}
}

// lose gives the device up, and ends all the work that it held. Besides a fatal
// event, that follows any refusal to post or poll: what we ask is always within
// the limits that the card agreed to.
func (d *device) lose() {
	if d.lost {
		return
	}
	d.lost = true
	for _, q := range d.senders {
		q.abandon()
	}
	for _, q := range d.receivers {
		if q != nil {
			q.abandon()
		}
	}
	for _, g := range d.gsis.all() {
		g.abandon()
	}
	d.report(verbs.Completion{Kind: verbs.DeviceLost})
}
