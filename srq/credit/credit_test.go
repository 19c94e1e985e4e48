package credit

import (
	"errors"
	"testing"
	"time"
)

var epoch = time.Unix(1000, 0)

func count(n byte) []byte { return []byte{0x88, 0xb6, 0, 0, 0, 0, 0, n} }

func TestASenderRefusesNonsense(t *testing.T) {
	for name, c := range map[string]struct {
		messages [][]byte
		want     error
	}{
		"two grants":          {[][]byte{count(1), count(200)}, nil},
		"a third, unasked":    {[][]byte{count(1), count(1), count(1)}, ErrBadGrant},
		"nothing":             {[][]byte{count(0)}, ErrBadGrant},
		"more than the bound": {[][]byte{{0x88, 0xb6, 0, 0, 0, 0, 1, 0xfd}}, ErrBadGrant},
		"a negative count":    {[][]byte{{0x88, 0xb6, 0, 0, 0xff, 0xff, 0xff, 0xff}}, ErrBadGrant},
		"a short message":     {[][]byte{count(1)[:7]}, ErrMalformed},
		"a packet":            {[][]byte{{8, 0, 0, 0, 0x45, 0, 0, 20}}, ErrMalformed},
	} {
		s := NewSender()
		var err error
		for _, m := range c.messages {
			err = errors.Join(err, s.Granted(epoch, m))
		}
		if !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func TestASenderReturnsWhatItDoesNotUse(t *testing.T) {
	s := NewSender()
	if err := s.Granted(epoch, count(96)); err != nil {
		t.Fatal(err)
	}
	for _, step := range []struct {
		sends, returns, left int
		room                 bool
	}{{0, -1, 100, false}, {30, 9, 60, true}, {1, 42, KeepBusy, true}, {0, 11, Initial, true}} {
		for range step.sends {
			s.Spend()
		}
		n, send := s.Review(s.Deadline(), step.room)
		if send != (step.returns >= 0) || send && n != step.returns || s.balance.Credits() != step.left {
			t.Fatalf("%+v: returned %d (%t), and %d are left", step, n, send, s.balance.Credits())
		}
	}
	if !s.Deadline().IsZero() {
		t.Error("an idle sender has a deadline")
	}
}

func TestUseSettlesAtWhatFillsThePath(t *testing.T) {
	const trip, gap = 10 * time.Millisecond, 100 * time.Microsecond
	var u Use
	u.Trip(epoch, trip)
	u.Trip(epoch, time.Second) // a stall
	u.Trip(epoch, trip)
	now := epoch
	for range 10_000 {
		now = now.Add(gap)
		u.Add(now, 1)
	}
	if inFlight, got := float64(trip/gap), u.Ample(now); u.Scant(now) < inFlight || got <= u.Scant(now) || got > 4*inFlight || u.Ample(now.Add(10*time.Second)) > 2 || u.Ample(now.Add(stallLimit/2)) < got/2 {
		t.Errorf("%v for a path that holds %v, and %v after a pause", got, inFlight, u.Ample(now.Add(10*time.Second)))
	}
}

// Whatever it is sent, a sender holds no more than Max, and takes no more grants in a row than it has buffers for.
func FuzzGrants(f *testing.F) {
	f.Add(count(5), count(7), count(1), uint8(6))
	f.Fuzz(func(t *testing.T, a, b, c []byte, sends uint8) {
		s, taken, spent := NewSender(), 0, 0
		for _, message := range [][]byte{a, b, c} {
			if s.Granted(epoch, message) != nil {
				return
			}
			taken++
			if credits := s.balance.Credits(); credits < 1 || credits > Max || taken > MaxGrants && spent <= Initial {
				t.Fatalf("%d credits after %d grants and %d sends", credits, taken, spent)
			}
			for n := 0; n < int(sends) && s.May(true); n++ {
				s.Spend()
				spent++
			}
		}
	})
}
