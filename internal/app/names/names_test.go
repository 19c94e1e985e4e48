package names

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestANameIsLookedUpUntilItResolvesAndThenOnlyInDoubt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var log strings.Builder
		answer, lookups, changes := "", 0, 0
		c := New(Config{
			Log:     slog.New(slog.NewTextHandler(&log, nil)),
			Changed: func() { mu.Lock(); defer mu.Unlock(); changes++ },
			Lookup: func(context.Context, string, string) (addrs []netip.Addr, _ error) {
				mu.Lock()
				defer mu.Unlock()
				lookups++
				for text := range strings.FieldsSeq(answer) {
					addrs = append(addrs, netip.MustParseAddr(text))
				}
				if addrs == nil {
					return nil, errors.New("no such host")
				}
				return addrs, nil
			},
		})
		defer c.Close()
		name := Name{"node", true}
		_, _ = c.Addrs(name)
		doubt := func() { c.Doubt(name) }
		flood := func() {
			for range 100 {
				doubt()
				time.Sleep(time.Second)
			}
		}
		for n, step := range []struct {
			answer  string
			do      func()
			want    string
			most    int // lookups
			changes int
		}{
			{"", func() { time.Sleep(time.Hour) }, "[] no such host", 370, 0},
			{"2001:db8::2", nil, "[] " + errFamily.Error(), 2, 0},
			{"::ffff:192.0.2.2 192.0.2.3", nil, "[192.0.2.2 192.0.2.3] <nil>", 1, 1},
			{"192.0.2.4", func() { time.Sleep(time.Hour) }, "[192.0.2.2 192.0.2.3] <nil>", 0, 0},
			{"192.0.2.3 192.0.2.2", flood, "[192.0.2.2 192.0.2.3] <nil>", 12, 0},
			{"192.0.2.4", doubt, "[192.0.2.4] <nil>", 1, 1},
			{"192.0.2.5", c.Refresh, "[192.0.2.5] <nil>", 1, 1},
			{"", doubt, "[192.0.2.5] <nil>", 5, 0},
			{"192.0.2.6", nil, "[192.0.2.6] <nil>", 1, 1},
		} {
			mu.Lock()
			answer, lookups, changes = step.answer, 0, 0
			mu.Unlock()
			if step.do != nil {
				step.do()
			}
			time.Sleep(rest + time.Millisecond)
			synctest.Wait()
			if got := fmt.Sprint(c.Addrs(name)); got != step.want || lookups > step.most || changes != step.changes {
				t.Errorf("step %d: got %s after %d lookups, with %d changes; want %+v", n, got, lookups, changes, step)
			}
		}
		if n := strings.Count(log.String(), "does not resolve"); n != 2 {
			t.Errorf("two outages gave %d lines", n)
		}
	})
}

func TestASilentServerHoldsUpNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := New(Config{Log: slog.New(slog.DiscardHandler), Lookup: func(ctx context.Context, _, _ string) ([]netip.Addr, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}})
		began := time.Now()
		for n := range 1000 {
			_, _ = c.Addrs(Name{Host: fmt.Sprint("node", n)})
		}
		c.Await(time.Second)
		c.Close()
		if took := time.Since(began); took != time.Second {
			t.Errorf("that took %v", took)
		}
	})
}
