package acktimer

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/verbs"
)

const ms = time.Millisecond

var epoch = time.Unix(1000, 0)

func TestSamples(t *testing.T) {
	for name, c := range map[string]struct {
		took      []time.Duration
		roundTrip verbs.Timeout
		want      verbs.Timeout
	}{
		"a short path":            {[]time.Duration{ms, ms, ms}, 19, 0},
		"losses now and then":     {[]time.Duration{140 * ms, 270 * ms, ms, 140 * ms, 140 * ms}, 19, 0},
		"a long path with a loss": {[]time.Duration{150 * ms, 900 * ms, 160 * ms}, 19, 16},
		"past the ceiling":        {[]time.Duration{9000 * ms, 9000 * ms, 9000 * ms}, 0, 19},
		"as its record allows":    {[]time.Duration{9000 * ms, 9000 * ms, 9000 * ms}, 21, 21},
	} {
		var p Path
		for _, took := range c.took {
			p.Sample(epoch, took, Initial)
		}
		if got := p.Needs(epoch, c.roundTrip); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestFailures(t *testing.T) {
	was := Endpoint{GUID: 1, DLID: 2, SLID: 3}
	for name, c := range map[string]struct {
		after time.Duration
		to    Endpoint
		want  verbs.Timeout
	}{
		"the peer was there all along": {5 * ms, was, Initial + 1},
		"it was away":                  {2 * prompt, was, 0},
		"it has restarted":             {5 * ms, Endpoint{9, 2, 3}, 0},
		"it has moved":                 {5 * ms, Endpoint{1, 9, 3}, 0},
	} {
		var p Path
		p.Exceeded(epoch, was, Initial)
		p.Reconnected(epoch.Add(c.after), c.to)
		if got := p.Needs(epoch.Add(c.after), 0); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestAnyHistoryIsBoundedAndForgotten(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var p Path
		now := epoch
		timeout := func() verbs.Timeout { return max(Initial, p.Needs(now, 0)) }
		span := rapid.SampledFrom([]time.Duration{ms, 200 * ms, 5 * time.Second, 6 * time.Minute})
		t.Repeat(map[string]func(*rapid.T){
			"sample":    func(t *rapid.T) { p.Sample(now, span.Draw(t, "took"), timeout()) },
			"fail":      func(*rapid.T) { p.Exceeded(now, Endpoint{}, timeout()) },
			"reconnect": func(*rapid.T) { p.Reconnected(now, Endpoint{}) },
			"wait":      func(t *rapid.T) { now = now.Add(span.Draw(t, "for")) },
			"": func(t *rapid.T) {
				if timeout() > ceiling {
					t.Fatalf("the timeout is %v", timeout())
				}
			},
		})
		for end := now.Add(3 * Calm); now.Before(end); now = now.Add(time.Second) {
			p.Sample(now, ms, timeout())
		}
		if timeout() != Initial {
			t.Fatalf("a short path keeps %v", timeout())
		}
	})
}
