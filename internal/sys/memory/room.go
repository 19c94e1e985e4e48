// Package memory is the daemon's dealings with the kernel's memory management: how much it
// may take, and what keeps it from waiting for a reclaim that is itself waiting for the daemon.
package memory

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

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
	proc   procfs.FS
	self   procfs.Proc
	mounts []*procfs.MountInfo // of the memory controller
}

func newGauge(procDir string) (g gauge, err error) {
	g.proc, err = procfs.NewFS(procDir)
	if err != nil {
		return g, err
	}
	g.self, err = g.proc.Self()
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
	if m, err := g.proc.Meminfo(); err == nil && m.MemAvailableBytes != nil {
		total = bytesOf(m.MemTotalBytes)
		least = room{bytesOf(m.MemAvailableBytes) - bytesOf(m.DirtyBytes) - bytesOf(m.WritebackBytes), "the host"}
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
				if bytes := c.room(filepath.Join(m.MountPoint, path), total); bytes < least.bytes {
					least = room{bytes, "cgroup " + filepath.Join(m.Root, path)}
				}
			}
		}
	}
	return least
}

// unlimited leaves room for sums.
const unlimited = 1 << 56

func bytesOf(field *uint64) int64 {
	if field == nil {
		return 0
	}
	return int64(*field)
}

// room returns what a cgroup has left, unless its limit is above the host's memory.
func (c controller) room(dir string, hostTotal int64) int64 {
	limit := int64(unlimited)
	for _, name := range c.limits {
		limit = min(limit, readNumber(filepath.Join(dir, name), unlimited))
	}
	if limit >= hostTotal {
		return unlimited
	}
	var clean int64
	stat, _ := os.ReadFile(filepath.Join(dir, "memory.stat"))
	for line := range strings.Lines(string(stat)) {
		key, value, _ := strings.Cut(line, " ")
		if slices.Contains(c.cache, key) {
			clean += parseNumber(value, 0)
		} else if slices.Contains(c.dirty, key) {
			clean -= parseNumber(value, 0)
		}
	}
	return limit - max(readNumber(filepath.Join(dir, c.usage), 0)-max(clean, 0), 0)
}

func readNumber(path string, otherwise int64) int64 {
	text, _ := os.ReadFile(path)
	return parseNumber(string(text), otherwise)
}

func parseNumber(text string, otherwise int64) int64 {
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	if err != nil || n < 0 { // as for "max"
		return otherwise
	}
	return min(n, unlimited)
}
