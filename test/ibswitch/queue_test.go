package ibswitch

import (
	"testing"

	"github.com/ipoibd/ipoibd/test/conformance"
	"github.com/ipoibd/ipoibd/verbs"
)

func TestQueuesRunConcurrently(t *testing.T) {
	subnet := new(Fabric).NewSwitch()
	plug := func(lid verbs.LID) *Card {
		state := verbs.PortState{Active: true, GID: verbs.GID{0xfe, 0x80, 15: byte(lid)}, LID: lid, MTU: verbs.MTU4096, PKeys: []verbs.PKey{verbs.DefaultPKey}}
		card, err := subnet.Plug(state, uint64(lid), nil)
		if err != nil {
			t.Fatal(err)
		}
		return card
	}
	conformance.RunConcurrently(t, plug(1), plug(2))
}
