package pathd

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/samad"
)

const peersEach = 32

// populate starts hosts within one second. Each talks to the same number of others, who talk to it.
func (s *subnet) populate(hosts, peers int) {
	s.addHosts(hosts)
	for _, offset := range s.rand.Perm((hosts - 1) / 2)[:peers/2] {
		for i, h := range s.hosts {
			other := s.hosts[(i+offset+1)%hosts]
			h.peers, other.peers = append(h.peers, other.node), append(other.peers, h.node)
		}
	}
	for _, h := range s.hosts {
		s.after(time.Duration(s.rand.Int64N(int64(time.Second))), func() {
			s.boot(h, testKey)
			s.talk(h)
		})
	}
}

// reregister is what a new SM makes every host do.
func (s *subnet) reregister() {
	for _, h := range s.hosts {
		s.use(h.node, func() { h.sa.Reregister(s.now) })
	}
}

// figures are the work in each stage of a subnet's life. Reports are the SM's and pathd's together.
type figures struct {
	start, minute, restart, merge load
	memory                        uint64
}

func heap() uint64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return m.HeapAlloc
}

func measure(t testing.TB, hosts int, withPathd bool) (f figures) {
	s := newSubnet(t, 1)
	if withPathd {
		s.startPathd(testKey)
	}
	unPaths := func() int {
		if !withPathd {
			return 0
		}
		return int(s.pathd.machine.(*Server).Stats().Reports)
	}
	stage := func(name string, d time.Duration) load {
		before := unPaths()
		s.run(d)
		s.require(name, false)
		work := s.sa.load
		work.reports += unPaths() - before
		s.sa.load = load{}
		return work
	}

	s.populate(hosts, peersEach)
	f.start = stage("start", 5*time.Second)
	f.minute = stage("minute", time.Minute)

	s.sa.restart()
	s.reregister()
	f.restart = stage("restart", 5*time.Second)

	var island []*node
	for i := 0; i < hosts; i += 2 {
		island = append(island, s.hosts[i].node)
		s.setLID(s.hosts[i].node, 0)
	}
	s.sa.raise(samad.TrapOutOfService, island...)
	stage("split", 5*time.Second)
	for _, n := range island {
		s.renumber(n)
	}
	s.sa.raise(samad.TrapInService, island...)
	f.merge = stage("merge", 5*time.Second)

	if withPathd {
		stage("refresh", 30*time.Second) // by when the server has seen every path again
		before := heap()
		s.stopPathd()
		f.memory = before - min(before, heap())
		runtime.KeepAlive(s)
	}
	return f
}

func TestGrowthIsLinear(t *testing.T) {
	const small, large = 100, 400
	a, b := measure(t, small, true), measure(t, large, true)
	without := measure(t, large, false)
	t.Logf("\n%d hosts: %+v\n%d hosts: %+v\nwithout:   %+v", small, a, large, b, without)

	for hosts, f := range map[int]figures{small: a, large: b} {
		// One for each host, and a trap for each that returns.
		if f.merge.reports < hosts/2 || f.merge.reports > hosts+hosts/2 {
			t.Errorf("a merge of %d hosts took %d reports", hosts, f.merge.reports)
		}
		if f.restart.queries > hosts+50 || f.minute.queries > 150 {
			t.Errorf("with %d hosts the SA was asked for paths that pathd had: %+v", hosts, f)
		}
	}
	if without.merge.reports < large*large/4 {
		t.Errorf("without pathd a merge took only %d reports", without.merge.reports)
	}
	if b.start.queries > without.start.queries*6/10 {
		t.Errorf("the start took %d queries, and %d without pathd", b.start.queries, without.start.queries)
	}
	if perPath := b.memory / (large * peersEach); perPath < 16 || perPath > 200 {
		t.Errorf("pathd holds %d bytes a path", perPath)
	}
}

func TestAllToAllTakesFewQueriesAHost(t *testing.T) {
	const hosts = 201
	s := newSubnet(t, 1)
	s.startPathd(testKey)
	s.populate(hosts, hosts-1)
	s.run(3 * time.Second)
	s.require("after the start", true)
	if t.Logf("%+v", s.sa.load); s.sa.load.queries > 67*hosts {
		t.Errorf("%d hosts took %d queries", hosts, s.sa.load.queries)
	}
}

// BenchmarkScale prints the counts that docs/reference/performance.md quotes.
func BenchmarkScale(b *testing.B) {
	fmt.Println("| Hosts | pathd | Start | A minute | SM restart | Merge | Reports of the merge | Memory, MB |\n" + strings.Repeat("|--:", 8) + "|")
	for _, hosts := range []int{100, 1000, 10000} {
		for _, with := range []bool{false, true} {
			f := measure(b, hosts, with)
			fmt.Printf("| %d | %v ", hosts, with)
			for _, l := range []load{f.start, f.minute, f.restart, f.merge} {
				fmt.Printf("| %d / %d ", l.queries, l.records)
			}
			fmt.Printf("| %d | %.1f |\n", f.merge.reports, float64(f.memory)/1e6)
		}
	}
}
