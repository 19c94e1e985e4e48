package memory

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// The files have the forms of Linux's. test/e2e and test/ib try real cgroups of each version.
func TestRoomIsTheLeastOfHostAndCgroups(t *testing.T) {
	const v1, v2 = "- cgroup cgroup rw,memory\n", "- cgroup2 cgroup2 rw\n"
	type files = map[string]string
	for name, c := range map[string]struct {
		files files
		want  room
	}{
		"no cgroup": {nil, room{700 << 20, "the host"}},
		"no limit": {
			files{"1/mountinfo": "1 0 0:1 / DIR/cg rw " + v2, "1/cgroup": "0::/a\n", "cg/a/memory.max": "max\n", "cg/a/memory.current": "5\n"},
			room{700 << 20, "the host"},
		},
		"an ancestor's memory.high": {
			files{
				"1/mountinfo": "1 0 0:1 / DIR/cg rw " + v2, "1/cgroup": "0::/a/b\n",
				"cg/a/b/memory.max": "9000\n", "cg/a/b/memory.current": "1000\n",
				"cg/a/memory.max": "max\n", "cg/a/memory.high": "10000\n", "cg/a/memory.current": "8000\n",
				"cg/a/memory.stat": "anon 9\nactive_file 400\ninactive_file 600\nfile_dirty 200\nfile_writeback 100\nunevictable 50\n",
			},
			room{2700, "cgroup /a"},
		},
		"version 1, in a container": {
			files{
				"1/mountinfo": "1 0 0:1 /pod DIR/cg rw " + v1 + "2 0 0:2 /other DIR/else rw " + v1, "1/cgroup": "5:cpu:/\n4:memory:/pod\n0::/\n",
				"cg/memory.limit_in_bytes": "9000\n", "cg/memory.usage_in_bytes": "5000\n", "else/memory.limit_in_bytes": "1\n",
				"cg/memory.stat": "inactive_file 1\ntotal_inactive_file 1000\ntotal_dirty 300\n",
			},
			room{4700, "cgroup /pod"},
		},
	} {
		dir := t.TempDir()
		all := files{"meminfo": "MemTotal: 2097152 kB\nMemAvailable: 1024000 kB\nDirty: 204800 kB\nWriteback: 102400 kB\n", "1/comm": ""}
		maps.Copy(all, c.files)
		for path, text := range all {
			path = filepath.Join(dir, path)
			check(t, os.MkdirAll(filepath.Dir(path), 0o700))
			check(t, os.WriteFile(path, []byte(strings.ReplaceAll(text, "DIR", dir)), 0o600))
		}
		check(t, os.Symlink("1", dir+"/self"))
		g, err := newGauge(dir)
		check(t, err)
		if got := g.room(); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func BenchmarkReading(b *testing.B) {
	budget, err := NewBudget(nil)
	if err != nil {
		b.Fatal(err)
	}
	b.ReportAllocs()
	for b.Loop() {
		budget.Refresh()
	}
}
