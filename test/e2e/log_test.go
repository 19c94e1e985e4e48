package e2e

import (
	"bufio"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/test/lab"
)

func TestTheLinkOutlivesItsLogsReader(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(r, w *os.File) error{
		"gone": func(r, _ *os.File) error { return r.Close() },
		"stalled": func(_, w *os.File) error {
			size, err := unix.FcntlInt(w.Fd(), unix.F_GETPIPE_SZ, 0)
			if err == nil {
				_, err = w.Write(make([]byte, size))
			}
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nodes := jumbo.hosts(t, 2)
			a, b := nodes[0], nodes[1].start("")
			r, w, err := os.Pipe()
			lab.Check(t, err)
			defer func() { _, _ = r.Close(), w.Close() }()
			daemon := exec.Command(lab.Binary, "run", "--device", "eth0", "--addr", a.v4+"/24")
			daemon.Stderr = w
			lab.Check(t, a.Start(daemon))
			kill := func() { _ = daemon.Process.Kill() }
			defer kill()

			lab.Check(t, r.SetReadDeadline(time.Now().Add(patience)))
			for lines := bufio.NewReader(r); ; {
				line, err := lines.ReadString('\n')
				if lab.Check(t, err); strings.Contains(line, "msg=ready") {
					break
				}
			}
			lab.Check(t, fault(r, w))
			a.ping("-M do -s 60000 " + b.v4) // the connection is logged

			lab.Check(t, daemon.Process.Signal(syscall.SIGTERM))
			defer time.AfterFunc(patience, kill).Stop()
			lab.Check(t, daemon.Wait())
		})
	}
}
