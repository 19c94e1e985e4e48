package duplicate

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// However the two ways interleave, a datagram passes as often as the better way brought it.
func TestEqualDatagramsPassOnceEach(t *testing.T) {
	for seed := range uint64(100) {
		var f Filter
		random, now := rand.New(rand.NewPCG(seed, 0)), time.Unix(1000, 0)
		came, passed := map[bool]int{}, 0
		for range 200 {
			unicast := random.IntN(2) == 0
			came[unicast]++
			now = now.Add(time.Millisecond)
			if !f.Repeats(now, verbs.Source{QPN: 7}, []byte("who has"), unicast) {
				passed++
			}
			if passed != max(came[true], came[false]) {
				t.Fatalf("seed %d: %d passed of %v", seed, passed, came)
			}
		}
	}
}

func TestOthersPass(t *testing.T) {
	now, from, payload := time.Unix(1000, 0), verbs.Source{QPN: 7}, []byte("who has")
	for name, repeats := range map[string]func(*Filter) bool{
		"later":        func(f *Filter) bool { return f.Repeats(now.Add(window), from, payload, true) },
		"other bytes":  func(f *Filter) bool { return f.Repeats(now, from, []byte("who had"), true) },
		"another QP":   func(f *Filter) bool { return f.Repeats(now, verbs.Source{QPN: 7 + 1024}, payload, true) },
		"another host": func(f *Filter) bool { return f.Repeats(now, verbs.Source{GID: verbs.GID{1}, QPN: 7}, payload, true) },
	} {
		var f Filter
		if f.Repeats(now, from, payload, false) || repeats(&f) {
			t.Errorf("%s: taken for a repeat", name)
		}
	}
}

// The segments of one send come like this.
func TestABurstThatComesOneWayFirst(t *testing.T) {
	var f Filter
	for burst := range 100 {
		for _, unicast := range []bool{true, false} {
			for n := range 128 {
				if f.Repeats(time.Unix(int64(burst), 0), verbs.Source{}, fmt.Append(nil, burst, n), unicast) == unicast {
					t.Fatalf("datagram %d of burst %d is misjudged", n, burst)
				}
			}
		}
	}
}
