//go:build ib

// Package ib tests the built daemon on InfiniBand, against Linux's ib_ipoib and
// ib_cm, and OpenSM. Two QEMU guests share an emulated cable. It needs root:
//
//	go test -tags ib ./test/ib
//
// The tests share one boot and run one after another. Each starts from [newSubnet]
// or [newCable], which put the guests back as they were when it ends: processes,
// links, namespaces, ib_ipoib and ib_cm, the ports, and the files under [scratch].
// A test that changes anything else, such as a sysctl of the whole host, undoes it.
package ib

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

func TestMain(m *testing.M) { rig.Main(func() { lab.Main(m) }) }

// scaled returns the first under IPOIBD_TEST_FULL, and otherwise the second.
func scaled(full, quick int) int {
	if os.Getenv("IPOIBD_TEST_FULL") == "1" {
		return full
	}
	return quick
}

// bulk returns how much a transfer sends.
func bulk() int { return scaled(100e6, 2e6) }

// await calls f until it returns nil.
func await(t testing.TB, f func() error) {
	t.Helper()
	lab.Eventually(t, rig.Patience, f)
}

func equal[T comparable](got, want T) error {
	if got != want {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	return nil
}

func contains(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("no %q in:\n%s", part, text)
		}
	}
	return nil
}
