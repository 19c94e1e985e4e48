//go:build ib

package ib

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
)

// figure returns the number that a shell command prints.
func (g *guest) figure(format string, args ...any) int {
	g.t.Helper()
	n, err := strconv.Atoi(strings.TrimSpace(g.run(format, args...)))
	lab.Check(g.t, err)
	return n
}

// checkFlusher requires that every thread has the flags of PR_SET_IO_FLUSHER, as the kernel shows them.
func (d *daemon) checkFlusher() {
	d.t.Helper()
	const flusher = 0x00080000 | 0x00100000 // PF_MEMALLOC_NOIO and PF_LOCAL_THROTTLE
	for line := range strings.Lines(d.run("cat /proc/%d/task/*/stat", d.pid())) {
		fields := strings.Fields(line)
		if flags, _ := strconv.Atoi(fields[8]); flags&flusher != flusher || fields[1] != "(ipoibd)" {
			d.t.Errorf("thread %s %s has the flags %#x", fields[0], fields[1], flags)
		}
	}
	lab.Check(d.t, equal(d.figure("cat /proc/%d/oom_score_adj", d.pid()), -900))
}

// The budget follows a process that is moved, and the memory.high of an ancestor.
func TestIsAFlusherAndFollowsCgroupV2(t *testing.T) {
	s := newSubnet(t)
	s.a.run("mount -t cgroup2 none /sys/fs/cgroup && cd /sys/fs/cgroup && echo +memory >cgroup.subtree_control && mkdir -p outer/inner")
	t.Cleanup(func() {
		await(t, func() error {
			_, err := s.a.try("cd /sys/fs/cgroup && rmdir outer/inner outer") // once the daemon has gone
			return err
		})
		s.a.run("echo -memory >/sys/fs/cgroup/cgroup.subtree_control && umount -l /sys/fs/cgroup")
	})
	d := s.a.daemon("")
	d.checkFlusher()
	lab.Check(t, equal(d.status().Memory.Source, "the host"))

	d.run("cd /sys/fs/cgroup/outer && echo 100M >memory.high && echo %d >inner/cgroup.procs", d.pid())
	await(t, func() error {
		if m := d.status().Memory; m.Source != "cgroup /outer" || m.BudgetBytes > 64<<20 || m.BudgetBytes < 32<<20 {
			return fmt.Errorf("got %+v", m)
		}
		return nil
	})
}
