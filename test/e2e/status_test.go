package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/app/control"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// The daemon is not root, and the asker can see no process of it.
func TestStatusBelievesTheServicesUser(t *testing.T) {
	t.Parallel()
	need.Tools(t, "setpriv", "unshare", "mount")
	a := jumbo.hosts(t, 1)[0]
	// Its /dev/net/tun is one of its own, which it may open whatever the machine's allows.
	lab.Start(t, a.Host, "unshare", "--mount", "sh", "-ec", `mount -t tmpfs tmpfs /dev/net; mknod -m 666 /dev/net/tun c 10 200
		exec setpriv --reuid 61001 --regid 61001 --clear-groups --inh-caps +net_admin --ambient-caps +net_admin --pdeathsig KILL "$0" run --device eth0`,
		lab.Binary).Await(t, patience, "msg=ready")

	const reader = "setpriv --reuid 61002 --regid 61002 --clear-groups "
	for _, asker := range []string{"", reader, "unshare --pid --fork --mount-proc " + reader, "unshare --user --map-root-user "} {
		contains(t, a.run(asker+ipoibd("status")), "Interface 'ibcm0'")
	}
	out, err := a.Run("unshare", "--mount", "sh", "-ec", "mount -t proc -o hidepid=2 proc /proc; exec "+reader+ipoibd("status"))
	lab.Check(t, err)
	contains(t, out, "Interface 'ibcm0'")
}

func TestWatchIntoAPipeOutlivesTheDaemon(t *testing.T) {
	t.Parallel()
	a := jumbo.hosts(t, 1)[0]
	text := lab.Start(t, a.Host, lab.Binary, "status", "--interval", "0.1")
	lines := lab.Start(t, a.Host, lab.Binary, "status", "--watch", "--json", "--interval", "100ms")
	for round := range 2 {
		await := func(pattern string) {
			t.Helper()
			want := regexp.MustCompile("(?s)" + strings.Repeat("no daemon runs.*ibcm0.*", round) + pattern)
			lab.Eventually(t, patience, func() error {
				if !want.MatchString(text.Output()) || !want.MatchString(lines.Output()) {
					return fmt.Errorf("no %v", want)
				}
				return nil
			})
		}
		await("no daemon runs")
		a.start("")
		await("no daemon runs.*ibcm0")
		a.kill()
	}
	lab.Check(t, errors.Join(text.Stop(syscall.SIGINT), lines.Stop(syscall.SIGTERM)))
	if strings.Contains(text.Output(), "\x1b") {
		t.Error("escape codes went into a pipe")
	}
	for line := range strings.Lines(lines.Output()) {
		var r struct {
			control.Report
			Time  time.Time
			Error string
		}
		if err := json.Unmarshal([]byte(line), &r); err != nil || r.Time.IsZero() || (r.Error == "") != (len(r.Interfaces) == 1) {
			t.Errorf("%v: %s", err, line)
		}
	}
}

// tmux is the terminal, and says what it shows.
func TestWatchLeavesTheTerminalAsItWas(t *testing.T) {
	t.Parallel()
	need.Tools(t, "tmux", "bash")
	a, b := jumbo.pair(t, "", "")
	a.ping("-s 60000 " + b.v4)
	dir, err := os.MkdirTemp("", "tmux") // the test's own is too long for a socket
	lab.Check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	socket := filepath.Join(dir, "s")
	lab.Start(t, a.Host, "tmux", "-S", socket, "-f", "/dev/null", "-D")
	tmux := func(args ...string) (out []byte) {
		t.Helper()
		lab.Eventually(t, patience, func() (err error) {
			out, err = exec.Command("tmux", append([]string{"-N", "-S", socket}, args...)...).Output()
			return err
		})
		return out
	}
	step := func(keys []string, shows, hides string) {
		t.Helper()
		tmux(append([]string{"send-keys"}, keys...)...)
		lab.Eventually(t, patience, func() error {
			if screen := tmux("capture-pane", "-p"); !regexp.MustCompile(shows).Match(screen) || strings.Contains(string(screen), hides) {
				return fmt.Errorf("after %q, want %q and no %q in:\n%s", keys, shows, hides, screen)
			}
			return nil
		})
	}
	tmux("new-session", "-d", "-x", "80", "-y", "24", "env HISTFILE= PS1='prompt> ' bash --norc")
	const view = `(?s)Interface 'ibcm0' on eth0: Active.*Retransmits/s: \d.* rc +connected +65520`
	step([]string{"echo earlier", "Enter"}, `(?m)^earlier$`, "Interface")
	step([]string{ipoibd("status --interval 0.1"), "Enter"}, view, "earlier")
	step([]string{"C-z"}, `(?s)earlier.*Stopped`, "Interface")
	step([]string{"fg", "Enter"}, view, "earlier")
	step([]string{"C-c"}, `(?s)earlier.*prompt> ?\n*$`, "Interface")
	step([]string{"echo exit $?", "Enter"}, `(?m)^exit 0$`, "Interface")
}
