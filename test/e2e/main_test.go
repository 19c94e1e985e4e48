// Package e2e tests the built ipoibd from outside, with an operator's tools, on
// hosts that are network namespaces.
package e2e

import (
	"flag"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
)

// patience bounds every wait for something that should take a moment.
const patience = 30 * time.Second

func TestMain(m *testing.M) {
	// The tests mostly wait, so the number of cores is too low a default.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	lab.Main(m)
}
