package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestUpNeedsNoAddress(t *testing.T) {
	t.Parallel()
	need.Root(t)
	need.Tools(t, "ip")
	pair, err := host.NewPair(1500, lab.Prefixes("192.0.2.1/24"), lab.Prefixes("192.0.2.2/24"))
	lab.Check(t, err)
	t.Cleanup(pair.Close)
	isUp := func(h *host.Host) bool { return strings.Contains(lab.Run(t, h, "ip link show ibcm0"), ",UP") }

	if lab.Daemon(t, pair.A, "--device eth0 --link-up"); !isUp(pair.A) {
		t.Error("--link-up leaves the interface down")
	}

	file := filepath.Join(t.TempDir(), "ipoibd.toml")
	configure := func(up bool) {
		lab.Check(t, os.WriteFile(file, fmt.Appendf(nil, "[[interface]]\ndevice = 'eth0'\nlink-up = %v\n", up), 0o600))
	}
	configure(false)
	daemon := lab.Daemon(t, pair.B, "--config "+file)
	if isUp(pair.B) {
		t.Error("the interface is up unasked")
	}
	configure(true)
	lab.Check(t, daemon.Cmd.Process.Signal(syscall.SIGHUP))
	if daemon.Await(t, patience, "msg=reloaded"); !isUp(pair.B) {
		t.Error("a reload with link-up = true leaves the interface down")
	}
}
