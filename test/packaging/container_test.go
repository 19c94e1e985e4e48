//go:build packaging

package packaging

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// inCheckout returns the absolute path of a file of the project.
func inCheckout(t *testing.T, path string) string {
	t.Helper()
	path, err := filepath.Abs(filepath.Join(checkout, path))
	lab.Check(t, err)
	return path
}

// newDir returns a directory that lasts for all tests, under a name that no guest has seen.
func newDir(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp(scratch, "")
	lab.Check(t, err)
	return dir
}

func decode[T any](t *testing.T, text string) (v T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &v); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return v
}

func decodeFile[T any](t *testing.T, path string) T {
	t.Helper()
	text, err := os.ReadFile(path)
	lab.Check(t, err)
	return decode[T](t, string(text))
}

// spec describes a container to an OCI runtime.
type spec struct{ specs.Spec }

// newSpec returns crun's default container, with no capabilities. It may open no device
// but the usual few, and cannot write to its root, to /sys or to /proc/sys.
func newSpec(t *testing.T, root string, args ...string) *spec {
	t.Helper()
	need.Tools(t, "crun")
	dir := t.TempDir()
	run(t, "crun", "spec", "--bundle", dir)
	s := decodeFile[*spec](t, dir+"/config.json")
	s.Root.Path, s.Process.Args, s.Process.Terminal, s.Linux.CgroupsPath = root, args, false, "/container"
	s.Linux.Namespaces = append(s.Linux.Namespaces, specs.LinuxNamespace{Type: specs.CgroupNamespace})
	s.grant()
	return s
}

// grant sets the capabilities, which are named as in a pod. None is ambient, as in Kubernetes.
func (s *spec) grant(names ...string) {
	set := []string{}
	for _, name := range names {
		set = append(set, "CAP_"+name)
	}
	s.Process.Capabilities = &specs.LinuxCapabilities{Bounding: set, Effective: set, Permitted: set}
}

func (s *spec) network() int {
	return slices.IndexFunc(s.Linux.Namespaces, func(n specs.LinuxNamespace) bool { return n.Type == specs.NetworkNamespace })
}

func (s *spec) useHostNetwork() {
	s.Linux.Namespaces = slices.Delete(s.Linux.Namespaces, s.network(), s.network()+1)
}

func (s *spec) bind(source, destination string) {
	s.Mounts = append(s.Mounts, specs.Mount{Type: "bind", Source: source, Destination: destination, Options: []string{"rbind", "rw"}})
}

// addDevice gives the container a character device of a machine, with the mode that udev gives the TAP driver, and the right to open it.
func (s *spec) addDevice(t *testing.T, m *rig.Machine, path string) {
	t.Helper()
	d := specs.LinuxDevice{Path: path, Type: "c", FileMode: new(os.FileMode(0o666))}
	_, err := fmt.Sscanf(m.Run(t, "stat -c '%%t %%T' %s", path), "%x %x", &d.Major, &d.Minor)
	lab.Check(t, err)
	s.Linux.Devices = append(s.Linux.Devices, d)
	s.Linux.Resources.Devices = append(s.Linux.Resources.Devices,
		specs.LinuxDeviceCgroup{Allow: true, Type: d.Type, Major: &d.Major, Minor: &d.Minor, Access: "rw"})
}

// ociRuntime is a program that runs containers.
type ociRuntime struct {
	name        string
	deviceRules bool
}

// To enforce rules on devices, crun needs CAP_SYS_RESOURCE. A guest has that, and the tests' own sandbox may not.
var runc, crun, crunInGuest = ociRuntime{"runc", true}, ociRuntime{"crun", false}, ociRuntime{"crun", true}

// container is one that runs, until its test ends. Its process is the runtime, which passes signals on.
type container struct {
	*lab.Process
	machine *rig.Machine
	runtime string // a command line
}

// start runs the container. The wrapper, if any, is a command that ends by running its arguments.
func (s *spec) start(t *testing.T, m *rig.Machine, runtime ociRuntime, wrapper ...string) *container {
	t.Helper()
	need.Tools(t, runtime.name, "unshare")
	if !runtime.deviceRules {
		s.Linux.Resources = nil
	}
	bundle := newDir(t)
	config, err := json.Marshal(s)
	lab.Check(t, err)
	lab.Check(t, os.WriteFile(bundle+"/config.json", config, 0o600))

	cgroup := inCheckout(t, "test/packaging/testdata/cgroup") + " ipoibd-test-" + rand.Text()
	t.Cleanup(func() { m.Run(t, "%s", cgroup) })
	c := &container{machine: m, runtime: fmt.Sprintf("%s %s --root %s/state", cgroup, runtime.name, bundle)}
	c.Process = m.Start(t, "exec %s %s run --bundle %s it", strings.Join(wrapper, " "), c.runtime, bundle)
	return c
}

// try runs a command inside the container.
func (c *container) try(t *testing.T, command string) (string, error) {
	t.Helper()
	return c.machine.Try(t, "%s exec it %s", c.runtime, command)
}

// exec is try for a command that must succeed.
func (c *container) exec(t *testing.T, command string) string {
	t.Helper()
	out, err := c.try(t, command)
	lab.Check(t, err)
	return out
}

// ended waits for the container's end, and returns its failure.
func (c *container) ended(t *testing.T) error {
	t.Helper()
	lab.Eventually(t, rig.Patience, func() error {
		if !c.Ended() {
			return fmt.Errorf("%v is still running", c.Cmd.Args)
		}
		return nil
	})
	return c.Wait()
}
