// Package need lets a test state the tools and privileges that it depends on.
// A test that lacks one is skipped by name, or fails where CI=true.
package need

import (
	"os"
	"os/exec"
	"testing"
)

// Missing ends a test that cannot run for want of what.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("needs %s", what)
	}
	t.Skipf("needs %s", what)
}

// Tools requires programs on the PATH.
func Tools(t testing.TB, names ...string) {
	t.Helper()
	for _, name := range names {
		if _, err := exec.LookPath(name); err != nil {
			Missing(t, name)
		}
	}
}

// Root requires the right to make network namespaces and TAP devices, and to load eBPF.
func Root(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "root")
	}
}
