package ud

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/verbs"
)

// The wait after a failure doubles between these, until the QP has lasted for soundAfter.
const (
	minRetry   = 10 * time.Millisecond
	maxRetry   = 2 * time.Second
	soundAfter = 10 * time.Second
)

// Keys are what a QP is bound to. The zero value is none.
type Keys struct {
	Index int // in the port's partition table
	PKey  verbs.PKey
	QKey  verbs.QKey
}

// State is how far a [Binding] has come.
type State struct {
	Bound Keys
	// Attached says that the QP receives the broadcast group.
	Attached bool
	// Fault is why the last step failed, if it did.
	Fault string
}

// Binding brings an interface's QP to the keys and the groups that it is to have. It also takes
// the QP from an error state through Reset back to ready, so that its number, which is the
// interface's address, stays. A card stops the QP's sends when one fails, and rxe fails every QP as its link goes down.
type Binding struct {
	qp        *QP
	reserved  verbs.ReservedUD
	broadcast verbs.GID
	now       func() time.Time
	report    func(State)
	warn      func(error)

	want, bound Keys
	// The QP is to be attached to what is joined. They can differ only in the groups that are unsettled.
	joined, attached map[verbs.GID]verbs.LID
	unsettled        map[verbs.GID]struct{}

	busy     bool // a set-up job has the QP
	fault    string
	reported State
	failures int
	failedAt time.Time
	retryAt  time.Time
}

// Bind takes charge of a QP that has these keys, and of its failures. Each change of its state is
// reported, and the first of a series of failures warned of.
func Bind(qp *QP, has Keys, broadcast verbs.GID, now func() time.Time, report func(State), warn func(error)) *Binding {
	b := &Binding{
		qp: qp, reserved: qp.QP.(verbs.ReservedUD), broadcast: broadcast, now: now, report: report, warn: warn, want: has, bound: has,
		joined: map[verbs.GID]verbs.LID{}, attached: map[verbs.GID]verbs.LID{}, unsettled: map[verbs.GID]struct{}{},
	}
	qp.Failed, qp.ownsQueue = b.failed, true
	if has != (Keys{}) {
		qp.Start(now())
	}
	return b
}

// SetKeys says which keys the QP is to have.
func (b *Binding) SetKeys(k Keys) { b.want = k }

// SetGroup says at which MLID the QP is to receive a group, or with 0 that it is not.
func (b *Binding) SetGroup(mgid verbs.GID, mlid verbs.LID) {
	b.joined[mgid], b.unsettled[mgid] = mlid, struct{}{}
	if mlid == 0 {
		delete(b.joined, mgid)
	}
}

// Busy reports whether a set-up job has the QP.
func (b *Binding) Busy() bool { return b.busy }

// Deadline returns when Turn is next due, or the zero time.
func (b *Binding) Deadline() time.Time { return b.retryAt }

// Turn takes the steps that can be taken now.
func (b *Binding) Turn(now time.Time) {
	if loop.Due(b.retryAt, now) {
		b.retryAt = time.Time{}
	}
	for stepped := true; stepped && !b.busy && b.retryAt.IsZero(); {
		stepped = b.rekey() || b.reattach()
	}
	if s := (State{b.bound, len(b.attached) > 0 && b.attached[b.broadcast] != 0, b.fault}); s != b.reported {
		b.reported = s
		b.report(s)
	}
}

func (b *Binding) failed(now time.Time, err error) {
	if now.Sub(b.failedAt) >= soundAfter {
		b.failures = 0
		b.warn(err)
	}
	b.retryAt, b.failedAt = now.Add(loop.Backoff(b.failures, minRetry, maxRetry)), now
	b.failures++
}

// step runs one set-up call on the QP, and then done if it worked.
func (b *Binding) step(work func() error, done func()) {
	var err error
	b.busy = true
	b.qp.Handles.setup(func() { err = work() }, func() {
		b.busy, b.fault = false, ""
		if err == nil {
			done()
			return
		}
		b.fault = err.Error()
		b.failed(b.now(), err)
	})
}

// rekey takes the next step toward the keys that are wanted, and reports whether there was one.
func (b *Binding) rekey() bool {
	switch {
	case b.bound != Keys{} && (b.bound != b.want || !b.qp.running):
		b.qp.running = false
		b.step(b.reserved.Unbind, func() { b.bound = Keys{} })
	case b.bound != b.want && b.qp.drained():
		want := b.want
		b.step(func() error { return b.reserved.Bind(want.PKey, want.QKey) }, func() {
			b.bound = want
			b.qp.Start(b.now())
		})
	default:
		return false
	}
	return true
}

// reattach is rekey for the groups. The broadcast group is first, since a card has room for only so many.
func (b *Binding) reattach() bool {
	if len(b.unsettled) == 0 {
		return false
	}
	mgid := b.broadcast
	if _, unsettled := b.unsettled[mgid]; !unsettled {
		for mgid = range b.unsettled {
			break
		}
	}
	b.settle(mgid)
	return true
}

func (b *Binding) settle(mgid verbs.GID) {
	switch want, have := b.joined[mgid], b.attached[mgid]; {
	case want == have:
		delete(b.unsettled, mgid)
	case have != 0:
		b.step(func() error { return b.reserved.Detach(mgid, have) }, func() { delete(b.attached, mgid) })
	default:
		b.step(func() error { return b.reserved.Attach(mgid, want) }, func() { b.attached[mgid] = want })
	}
}
