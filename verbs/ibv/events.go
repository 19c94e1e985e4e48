package ibv

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/dl"
	"github.com/ipoibd/ipoibd/verbs"
)

// readEvents handles a batch of the asynchronous events that are waiting.
func (d *device) readEvents() {
	event := &d.scratch.event
	for i := range batch {
		if d.call.Int(lib.getAsyncEvent, d.context, addressOf(event), 0) != 0 {
			if i == 0 && d.fds[fdAsync].Revents&(unix.POLLERR|unix.POLLHUP) != 0 {
				d.lose()
			}
			return
		}
		if !d.lost {
			d.handle(event)
		}
		// Until now the event has kept its object from being destroyed.
		d.call.Int(lib.ackAsyncEvent, addressOf(event), 0, 0)
	}
}

func (d *device) handle(event *cAsyncEvent) {
	switch event.kind {
	case eventQPFatal, eventQPRequestError, eventQPAccessError, eventLastWQE:
		d.reapAll()
		qpn := dl.Pointer[cQP](event.element).qpn
		if q := d.rcs.get(qpn); q != nil {
			q.stopped(event.kind == eventLastWQE)
		} else if d.uds.get(qpn) != nil {
			d.report(verbs.Completion{Kind: verbs.Failed, QPN: qpn})
		}
	case eventSRQLimit:
		if s := d.srqs.get(event.element); s != nil {
			d.report(verbs.Completion{Kind: verbs.SRQLimit, ID: s.id})
		}
	case eventPortActive, eventPortError, eventLIDChange, eventPKeyChange, eventSMChange, eventReregister, eventGIDChange:
		if port := *(*int32)(unsafe.Pointer(&event.element)); int(port) != d.info.Number || d.index > 0 {
			return
		}
		kind := verbs.PortChanged
		if event.kind == eventSMChange || event.kind == eventReregister {
			kind = verbs.Reregister
		}
		d.report(verbs.Completion{Kind: kind})
	case eventDeviceFatal, eventCQError, eventSRQError:
		d.lose()
	}
}
