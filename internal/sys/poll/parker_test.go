package poll

import (
	"testing"
	"time"
)

func TestParkerKeepsTheDeadlineAndSeesTheBell(t *testing.T) {
	bell, err := NewBell()
	if err != nil {
		t.Fatal(err)
	}
	defer bell.Close()
	p, err := NewParker(bell.FD())
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	wait := func(what string, deadline time.Time, want bool) {
		if got, err := p.Wait(deadline); got != want || err != nil || !got && time.Now().Before(deadline) {
			t.Errorf("%s gave %v, %v", what, got, err)
		}
	}
	wait("a silent bell", time.Now().Add(time.Millisecond), false)
	time.AfterFunc(time.Millisecond, bell.Ring)
	wait("a bell that is rung meanwhile", time.Time{}, true)
	wait("one that is not answered", time.Time{}, true)
	wait("the same, with no time to wait", Now, true)
	bell.Answer()
	wait("one that is answered", Now, false)
}
