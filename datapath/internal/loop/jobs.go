package loop

import "time"

// Jobs is the slow work of one interface on a loop, which its end has to wait for.
type Jobs struct {
	loop    *Loop
	running int
	closed  func()
}

// NewJobs returns an empty set.
func (l *Loop) NewJobs() *Jobs { return &Jobs{loop: l} }

// Start is [Loop.Start]. After Close it does nothing, and no done is called any more.
func (j *Jobs) Start(work func(), done func(now time.Time)) {
	if j.closed != nil {
		return
	}
	j.running++
	j.loop.Start(work, func() {
		j.running--
		if j.closed == nil {
			done(j.loop.Now())
		} else if j.running == 0 {
			j.closed()
		}
	})
}

// Close calls done once no work is under way.
func (j *Jobs) Close(done func()) {
	j.closed = done
	if j.running == 0 {
		done()
	}
}
