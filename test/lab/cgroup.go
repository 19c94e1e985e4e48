package lab

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// Cgroup is a memory cgroup of version 1, below the test's own. Under version 2, one that has a process can have no such child.
type Cgroup struct {
	t   testing.TB
	Dir string
}

// NewCgroup returns one without a limit, which is removed when the test ends. It
// returns nil if the machine cannot make one, or the race detector would fill it.
func NewCgroup(t testing.TB) *Cgroup {
	t.Helper()
	text, _ := os.ReadFile("/proc/self/cgroup")
	own := regexp.MustCompile(`:memory:(.*)`).FindSubmatch(text)
	if own == nil || UnderRaceDetector() {
		return nil
	}
	dir, err := os.MkdirTemp(filepath.Join("/sys/fs/cgroup/memory", string(own[1])), "ipoibd-test-")
	Check(t, err)
	t.Cleanup(func() { Eventually(t, time.Minute, func() error { return syscall.Rmdir(dir) }) })
	return &Cgroup{t, dir}
}

// SetLimit fails if the cgroup holds more than so many MiB. A negative count lifts the limit.
func (c *Cgroup) SetLimit(mib int64) error {
	return os.WriteFile(c.Dir+"/memory.limit_in_bytes", []byte(strconv.FormatInt(max(mib<<20, -1), 10)), 0)
}

// MiB returns the count of bytes in one of the controller's files, such as "usage_in_bytes".
func (c *Cgroup) MiB(name string) int64 {
	c.t.Helper()
	text, err := os.ReadFile(c.Dir + "/memory." + name)
	Check(c.t, err)
	bytes, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	Check(c.t, err)
	return bytes >> 20
}
