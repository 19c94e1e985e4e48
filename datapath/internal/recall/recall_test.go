package recall

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func pair(local, remote string) Pair {
	return Pair{netip.MustParseAddr(local), netip.MustParseAddr(remote)}
}

func TestRecord(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "record")
	want := []Pair{pair("198.51.100.1", "198.51.100.2"), pair("fe80::1", "2001:db8::2")}
	if err := Save(path, want); err != nil || !slices.Equal(Load(path), want) {
		t.Fatalf("got %v, %v", Load(path), err)
	}
	damaged := "\x00\xff\n198.51.100.1 198.51.100.1\n198.51.100.1 224.0.0.1\n198.51.100.1 ::2\n198.51.100.1 198.51.100.2\r\nfe80::1 2001:d"
	if err := os.WriteFile(path, []byte(damaged), 0o600); err != nil || !slices.Equal(Load(path), want[:1]) {
		t.Errorf("a damaged record gives %v, %v", Load(path), err)
	}
	for range 2 {
		if err := Save(path, nil); err != nil || Load(path) != nil {
			t.Errorf("an empty record gives %v, %v", Load(path), err)
		}
	}
}

func FuzzRecord(f *testing.F) {
	f.Add("198.51.100.1 198.51.100.2\nfe80::1 fe80::2%eth0\n")
	f.Fuzz(func(t *testing.T, text string) {
		for _, p := range parse(strings.NewReader(text)) {
			if again := parse(strings.NewReader(p.Local.String() + " " + p.Remote.String())); !slices.Equal(again, []Pair{p}) {
				t.Errorf("%v reads back as %v", p, again)
			}
		}
	})
}

type link struct {
	from  map[netip.Addr]time.Time // when each address comes back
	asked map[Pair]int
	round int
}

func (l *link) Has(now time.Time, local netip.Addr) bool { return !now.Before(l.from[local]) }
func (l *link) Request(_ time.Time, p Pair)              { l.asked[p]++; l.round++ }

func TestEachNeighborIsAskedUntilItAnswers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		start := time.Unix(1000, 0)
		l := &link{from: map[netip.Addr]time.Time{}, asked: map[Pair]int{}}
		var pairs []Pair
		answersAt, want := map[Pair]int{}, map[Pair]int{}
		for host := range byte(3) {
			local := netip.AddrFrom4([4]byte{198, 51, 100, 1 + host})
			after := rapid.SampledFrom([]time.Duration{0, 5 * time.Second, time.Hour}).Draw(t, "back after")
			l.from[local] = start.Add(after)
			for n := range rapid.IntRange(0, 100).Draw(t, "neighbours") {
				p := Pair{local, netip.AddrFrom4([4]byte{203, 0, 113, byte(n)})}
				pairs, answersAt[p] = append(pairs, p, p), rapid.IntRange(1, tries+1).Draw(t, "answers at")
				if after < patience {
					want[p] = min(answersAt[p], tries)
				}
			}
		}
		c := NewCaller(pairs)
		c.Start(start)
		for now := c.Deadline(); !now.IsZero(); now = c.Deadline() {
			l.round = 0
			c.Tick(now, l)
			if l.round > burst || now.Sub(start) > patience {
				t.Fatalf("%d requests after %v", l.round, now.Sub(start))
			}
			for p, n := range l.asked {
				if n == answersAt[p] {
					c.Resolved(p)
				}
			}
		}
		for _, p := range pairs {
			if l.asked[p] != want[p] {
				t.Fatalf("%v was asked %d times, want %d", p, l.asked[p], want[p])
			}
		}
	})
}
