//go:build !interop

package ibv

import (
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/test/need"
)

// The judge is mlock, which Linux holds to the same limit and capability as a card's registrations.
func TestCheckMemoryInAUserNamespace(t *testing.T) {
	const inside, size = "IPOIBD_TEST_IN_USER_NAMESPACE", 1 << 20
	if os.Getenv(inside) != "" {
		check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{}))
		pages, err := mapMemory(size)
		check(t, err)
		if unix.Mlock(pages) == nil {
			t.Fatal("Linux locked the memory")
		}
		wantMessage(t, CheckMemory(size), "too little lockable memory")
		return
	}
	if exec.Command("unshare", "-r", "true").Run() != nil {
		need.Missing(t, "unshare, and user namespaces")
	}
	cmd := exec.Command("unshare", "-r", os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), inside+"=1")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
}
