//go:build fabric

package ibsim

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

func TestInfoFollowsTheSubnet(t *testing.T) {
	s := Start(t)
	port := s.Attach("host2", true)
	info := func() verbs.PortState {
		t.Helper()
		info, err := port.Info()
		if err != nil {
			t.Fatal(err)
		}
		want := fmt.Sprintf("GID %v LID start %#x", info.GID, uint16(info.LID))
		if got := s.Run("host2", "ibaddr"); !info.Active || !strings.Contains(got, want) {
			t.Fatalf("read %+v, and ibaddr says %s", info, got)
		}
		return info
	}
	first := info()
	if first.MTU != verbs.MTU2048 || !slices.Equal(first.PKeys, []verbs.PKey{0xffff, 0x8001}) {
		t.Errorf("read %+v", first)
	}
	s.MoveLID(first.GID, 77)
	if got := info(); got.LID != 77 || got.SMLID != first.SMLID {
		t.Errorf("after MoveLID: %+v", got)
	}
	s.Split()
	if got := info(); got.LID == 77 {
		t.Errorf("after Split: %+v", got)
	}
	s.Merge()
	if got := info(); got.LID != 77 {
		t.Errorf("after Merge: %+v", got)
	}
	s.MoveAllLIDs()
	if got := info(); got.LID == 77 || got.SMLID == first.SMLID {
		t.Errorf("after MoveAllLIDs: %+v", got)
	}
}
