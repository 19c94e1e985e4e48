//go:build packaging

// Package packaging tests what `make package`, `make image` and `go install` give to a user. It installs nothing on the machine itself.
package packaging

import (
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const (
	checkout   = "../.."
	binaryPath = "/usr/bin/ipoibd"
	configPath = "/etc/ipoibd/ipoibd.toml"
	unitPath   = "/usr/lib/systemd/system/ipoibd.service"
	manPath    = "/usr/share/man/man8/ipoibd.8.gz"
	bashPath   = "/usr/share/bash-completion/completions/ipoibd"
	fishPath   = "/usr/share/fish/vendor_completions.d/ipoibd.fish"
)

// scratch is outside the checkout, and open to every user.
var scratch string

func TestMain(m *testing.M) { rig.Main(func() { runWithScratch(m) }) }

func runWithScratch(m *testing.M) {
	var err error
	if scratch, err = os.MkdirTemp("", "ipoibd-package-"); err == nil {
		defer func() { _ = os.RemoveAll(scratch) }()
		err = os.Chmod(scratch, 0o755)
	}
	if err != nil {
		panic(err)
	}
	m.Run()
}

// run runs a program in scratch, requires that it succeeds, and returns what it wrote.
func run(t *testing.T, name string, args ...string) string {
	t.Helper()
	cmd := exec.Command(name, args...)
	cmd.Dir = scratch
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", cmd.Args, err, out)
	}
	return string(out)
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

var makePackages = sync.OnceValues(func() ([]byte, error) {
	return exec.Command("make", "-C", checkout, "package", "DIST="+scratch).CombinedOutput()
})

// built returns the one package whose name ends so.
func built(t *testing.T, ending string) string {
	t.Helper()
	need.Tools(t, "make")
	if out, err := makePackages(); err != nil {
		t.Fatalf("make package: %v\n%s", err, out)
	}
	found, _ := filepath.Glob(filepath.Join(scratch, "ipoibd*"+ending))
	if len(found) != 1 {
		t.Fatalf("packages that end in %s: %q", ending, found)
	}
	return found[0]
}

// unpacked returns a new directory with the files of the deb for an architecture.
func unpacked(t *testing.T, arch string) string {
	t.Helper()
	need.Tools(t, "dpkg-deb")
	root, err := os.MkdirTemp(scratch, "root")
	lab.Check(t, err)
	run(t, "dpkg-deb", "--extract", built(t, arch+".deb"), root)
	lab.Check(t, os.Chmod(root, 0o755))
	return root
}

func TestContents(t *testing.T) {
	need.Tools(t, "rpm")
	files := []string{binaryPath, configPath, unitPath, manPath, bashPath, fishPath, "/_ipoibd", "/sysusers.d/ipoibd.conf", "/60-ipoibd.rules", "/guide/first-link.md"}
	for arch, is := range map[string]struct {
		rpm     string
		machine elf.Machine
	}{"amd64": {"x86_64", elf.EM_X86_64}, "arm64": {"aarch64", elf.EM_AARCH64}} {
		deb, root := built(t, arch+".deb"), unpacked(t, arch)
		contains(t, run(t, "dpkg-deb", "--contents", deb), files...)
		contains(t, run(t, "dpkg-deb", "--info", deb, "control", "conffiles"), "Architecture: "+arch, configPath)
		binary, err := elf.Open(root + binaryPath)
		lab.Check(t, err)
		if _ = binary.Close(); binary.Machine != is.machine {
			t.Errorf("the binary for %s is for %v", arch, binary.Machine)
		}

		query := func(format string) string {
			return run(t, "rpm", "--dbpath", t.TempDir(), "--query", "--package", built(t, is.rpm+".rpm"), "--queryformat", format)
		}
		contains(t, query("[%{FILENAMES}\n]"), files...)
		digest := strings.Fields(run(t, "sha256sum", root+binaryPath))[0]
		contains(t, query("%{ARCH}\n[%{FILENAMES} %{FILEFLAGS:fflags} %{FILEMODES:perms} %{FILEDIGESTS}\n]"),
			is.rpm+"\n", configPath+" cn -rw-r--r-- ", binaryPath+"  -rwxr-xr-x "+digest)
	}
}

func TestManPageHasEveryFlag(t *testing.T) {
	need.Tools(t, "man")
	root := unpacked(t, runtime.GOARCH)
	page := run(t, "env", "MANWIDTH=200", "man", "--warnings", "--local-file", root+manPath)
	if strings.Contains(page, "warning:") {
		t.Errorf("troff complains:\n%s", page)
	}
	for _, command := range []string{"run", "check", "status", "path", "pathd", "demo", "bench rnr"} {
		help := run(t, root+binaryPath, append(strings.Fields(command), "--help")...)
		contains(t, page, append(regexp.MustCompile(`--[a-z-]+=`).FindAllString(help, -1), "ipoibd "+command)...)
	}
}

func TestShellsComplete(t *testing.T) {
	need.Tools(t, "bash", "zsh", "fish")
	root := unpacked(t, runtime.GOARCH)
	t.Setenv("PATH", root+"/usr/bin:"+os.Getenv("PATH"))
	t.Setenv("HOME", t.TempDir())
	// Only fish completes without a terminal. For the others, the script does what the line editor would.
	for shell, script := range map[string]string{
		"fish": `source $ROOT` + fishPath + `; complete --do-complete $LINE`,
		"bash": `source $ROOT` + bashPath + `; read -ra spec < <(complete -p ipoibd); COMP_LINE=$LINE eval "${spec[2]}"`,
		"zsh": `words=("${(@s: :)LINE}"); CURRENT=$#words PREFIX=$words[-1]; compadd() { print -l -- ${@:2} }
			source $ROOT/usr/share/zsh/vendor-completions/_ipoibd`,
	} {
		for line, want := range map[string]string{"ipoibd ch": "check", "ipoibd run --srq-m": "--srq-memory", "ipoibd run --mode ": "connected datagram"} {
			got := strings.Fields(run(t, "env", "ROOT="+root, "LINE="+line, shell, "-c", script))
			if slices.Sort(got); strings.Join(got, " ") != want {
				t.Errorf("%s completes %q with %q, want %s", shell, line, got, want)
			}
		}
	}
}

func runsDemo(t *testing.T, binary string) {
	t.Helper()
	need.Root(t)
	contains(t, run(t, binary, "demo", "--duration", "1s"), "no TCP connection lost")
	contains(t, run(t, binary, "--version"), "ipoibd v")
}

func TestPackagedBinaryRunsDemo(t *testing.T) {
	root := unpacked(t, runtime.GOARCH)
	runsDemo(t, root+binaryPath)
	contains(t, run(t, root+binaryPath, "check", root+configPath), "keep = true")
}

// It installs what is committed. Git may read only files, and other modules come from those that are here already.
func TestGoInstallRunsDemo(t *testing.T) {
	need.Tools(t, "git")
	const module = "github.com/ipoibd/ipoibd"
	source, err := filepath.Abs(checkout)
	lab.Check(t, err)
	repository, bin := filepath.Join(t.TempDir(), "ipoibd.git"), t.TempDir()
	run(t, "git", "clone", "--quiet", "--bare", source, repository)
	commit := strings.TrimSpace(run(t, "git", "-C", repository, "rev-parse", "HEAD"))
	run(t, "go", "-C", source, "mod", "download")
	run(t, "env", "GOBIN="+bin, "GOPRIVATE="+module, "GOSUMDB=off",
		fmt.Sprintf("GOPROXY=file://%s/cache/download", strings.TrimSpace(run(t, "go", "env", "GOMODCACHE"))),
		"GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+repository+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+module,
		"go", "install", module+"/cmd/ipoibd@"+commit)
	runsDemo(t, filepath.Join(bin, "ipoibd"))
}
