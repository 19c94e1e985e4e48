// Package memory is the daemon's dealings with the kernel's memory management: how much it
// may take, and what keeps it from waiting for a reclaim that is itself waiting for the daemon.
package memory

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/prometheus/procfs"
)

// room is how much more the process can allocate, and what sets that.
type room struct {
	bytes  int64
	source string
}

// controller names the files of one version of the memory controller.
type controller struct {
	limits []string
	usage  string
	// Keys of memory.stat: the page cache, and the part of it that cannot be dropped at once.
	cache, dirty []string
}

var (
	version1 = controller{
		limits: []string{"memory.limit_in_bytes"}, usage: "memory.usage_in_bytes",
		cache: []string{"total_active_file", "total_inactive_file"}, dirty: []string{"total_dirty", "total_writeback"},
	}
	// Above memory.high the kernel puts to sleep whoever allocates, which is as bad for a link as being killed.
	version2 = controller{
		limits: []string{"memory.max", "memory.high"}, usage: "memory.current",
		cache: []string{"active_file", "inactive_file"}, dirty: []string{"file_dirty", "file_writeback"},
	}
)

// gauge reads the room from /proc and the cgroup file systems. What it cannot read limits nothing.
type gauge struct {
	procDir string
	buffer  []byte // for each file in turn, since garbage would add up in a daemon that makes no other
	self    procfs.Proc
	mounts  []*procfs.MountInfo // of the memory controller
}

func newGauge(procDir string) (g gauge, err error) {
	g.procDir, g.buffer = procDir, make([]byte, 16<<10)
	proc, err := procfs.NewFS(procDir)
	if err != nil {
		return g, err
	}
	g.self, err = proc.Self()
	if err != nil {
		return g, err
	}
	mounts, _ := g.self.MountInfo()
	g.mounts = slices.DeleteFunc(mounts, func(m *procfs.MountInfo) bool {
		_, memory := m.SuperOptions["memory"]
		return m.FSType != "cgroup2" && (m.FSType != "cgroup" || !memory)
	})
	return g, nil
}

// room returns the least that the host, the process's cgroup and its ancestors have left.
// Dirty pages do not count as free, since cleaning them may take this very link.
func (g gauge) room() room {
	least, total := room{unlimited, "nothing"}, int64(unlimited)
	if m := g.read(g.procDir + "/meminfo"); m.sum("MemTotal:") > 0 {
		total = m.sum("MemTotal:") << 10
		least = room{(m.sum("MemAvailable:") - m.sum("Dirty:", "Writeback:")) << 10, "the host"}
	}
	groups, _ := g.self.Cgroups() // each time, as the process may have been moved
	for _, group := range groups {
		for _, m := range g.mounts {
			c, ours := version2, group.HierarchyID == 0
			if m.FSType == "cgroup" {
				c, ours = version1, slices.Contains(group.Controllers, "memory")
			}
			path, err := filepath.Rel(m.Root, group.Path)
			if !ours || err != nil || !filepath.IsLocal(path) {
				continue
			}
			for atRoot := false; !atRoot; path = filepath.Dir(path) {
				atRoot = path == "."
				if left := g.cgroupRoom(c, filepath.Join(m.MountPoint, path), total); left < least.bytes {
					least = room{left, "cgroup " + filepath.Join(m.Root, path)}
				}
			}
		}
	}
	return least
}

// unlimited leaves room for sums.
const unlimited = 1 << 56

// cgroupRoom returns what a cgroup has left, unless its limit is above the host's memory.
func (g gauge) cgroupRoom(c controller, dir string, hostTotal int64) int64 {
	limit := int64(unlimited)
	for _, name := range c.limits {
		limit = min(limit, g.read(dir+"/"+name).number(unlimited))
	}
	if limit >= hostTotal {
		return unlimited
	}
	stat := g.read(dir + "/memory.stat")
	clean := max(stat.sum(c.cache...)-stat.sum(c.dirty...), 0)
	return limit - max(g.read(dir+"/"+c.usage).number(0)-clean, 0)
}

// text is the start of a file, until the next is read.
type text []byte

func (g gauge) read(path string) text {
	f, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer func() { _ = f.Close() }()
	n, _ := io.ReadFull(f, g.buffer)
	return g.buffer[:n]
}

// number returns the one that t begins with.
func (t text) number(otherwise int64) int64 {
	for word := range bytes.FieldsSeq(t) {
		if n, err := strconv.ParseUint(string(word), 10, 63); err == nil { // which "max" is not
			return min(int64(n), unlimited)
		}
		break
	}
	return otherwise
}

// sum adds the numbers of the lines that begin with these words.
func (t text) sum(keys ...string) (total int64) {
	for line := range bytes.Lines(t) {
		if end := bytes.IndexAny(line, " \t"); end > 0 && slices.Contains(keys, string(line[:end])) {
			total += text(line[end:]).number(0)
		}
	}
	return total
}
