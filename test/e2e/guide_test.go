package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/manual"
	"github.com/ipoibd/ipoibd/test/need"
)

// shell returns the words that run a command line on a host, with ipoibd in its PATH. The host has
// its own /run, so that the namespaces which it names are not the machine's.
func (n *node) shell() func(line string) []string {
	n.t.Helper()
	need.Tools(n.t, "unshare", "nsenter", "mount")
	holder := lab.Start(n.t, n.Host, "unshare", "--mount", "sh", "-ec", "mount -t tmpfs none /run; echo mounted; exec sleep 1000")
	holder.Await(n.t, patience, "mounted")
	return func(line string) []string {
		return []string{"--mount", "--target", fmt.Sprint(holder.Cmd.Process.Pid),
			"env", "PATH=" + filepath.Dir(lab.Binary) + ":" + os.Getenv("PATH"), "sh", "-c", "exec " + line}
	}
}

// Each console block has new hosts. One that starts no daemon builds on the first link, as the guide says.
func TestTheGuideRunsAsWritten(t *testing.T) {
	t.Parallel()
	for page, text := range manual.Pages(t) {
		blocks := manual.Find("(?s)```console\n(.*?)```", text)
		if len(blocks) == 0 && strings.HasPrefix(page, "docs/guide/") {
			t.Errorf("%s has no example that is run", page)
		}
		for i, block := range blocks {
			t.Run(fmt.Sprint(path.Base(page), i), func(t *testing.T) {
				t.Parallel()
				runExample(t, block)
			})
		}
	}
}

func runExample(t *testing.T, block string) {
	nodes := jumbo.hosts(t, 2)
	hosts := map[string]*node{"host1": nodes[0], "host2": nodes[1]}
	shells := map[string]func(string) []string{"host1": nodes[0].shell(), "host2": nodes[1].shell()}
	if !strings.Contains(block, "ipoibd run") {
		nodes[0].start("")
		nodes[1].start("")
	}
	for line := range strings.Lines(block) {
		prompt, command, _ := strings.Cut(strings.TrimSpace(line), "# ")
		n := hosts[prompt]
		if n == nil {
			t.Fatalf("no host's prompt: %s", line)
		}
		command, background := strings.CutSuffix(command, " &")
		words := shells[prompt](command)
		if background {
			lab.Start(t, n.Host, "nsenter", words...).Await(t, patience, "msg=ready")
			continue
		}
		// A reader types more slowly than the daemon follows, so a command may be early here.
		lab.Eventually(t, 2*patience, func() error {
			_, err := n.Run("nsenter", words...)
			return err
		})
	}
}

func TestTheManualsConfigFilesAreValid(t *testing.T) {
	t.Parallel()
	files := 0
	for _, text := range manual.Pages(t) {
		for _, block := range manual.Find("(?s)```toml\n(.*?)```", text) {
			files++
			file := filepath.Join(t.TempDir(), "ipoibd.toml")
			lab.Check(t, os.WriteFile(file, []byte(block), 0o600))
			if out, err := exec.Command(lab.Binary, "check", "--quiet", file).CombinedOutput(); err != nil {
				t.Errorf("%v: %s", err, out)
			}
		}
	}
	if files == 0 {
		t.Error("the manual has no config file")
	}
}
