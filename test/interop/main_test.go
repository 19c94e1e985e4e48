//go:build interop

// Package interop tests the embedded engine and the daemon against Linux's own
// RDMA stack, which runs in QEMU. It needs root:
//
//	go test -tags interop ./test/interop
package interop

import (
	"regexp"
	"strconv"
	"testing"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

func TestMain(m *testing.M) { rig.Main(func() { lab.Main(m) }) }

// number returns what the one group of a pattern matches in text.
func number(t testing.TB, pattern, text string) float64 {
	t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if match == nil {
		t.Fatalf("no %q in:\n%s", pattern, text)
	}
	n, err := strconv.ParseFloat(match[1], 64)
	lab.Check(t, err)
	return n
}

// filter adds an nftables rule that lasts for the test. The rule has one counter,
// which the result reads.
func filter(t *testing.T, m *rig.Machine, family, hook, rule string) (count func() float64) {
	t.Helper()
	filters++
	table := family + " filter" + strconv.Itoa(filters)
	m.Run(t, "nft 'table %s { chain c { type filter hook %s priority 0; %s; }; }'", table, hook, rule)
	t.Cleanup(func() { m.Run(t, "nft delete table %s", table) })
	return func() float64 { return number(t, `packets (\d+)`, m.Run(t, "nft list table %s", table)) }
}

var filters int
