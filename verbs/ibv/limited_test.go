package ibv

import (
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

func TestALimitedMembershipMustBeInTheTable(t *testing.T) {
	port := dir(t.TempDir())
	write(t, port.sub("pkeys"), "0", "0xffff", "1", "0x0001", "2", "0x8001")
	for _, key := range []verbs.PKey{0xffff, 0x0001, 0x8001} {
		if err := port.checkLimited(key); err != nil {
			t.Errorf("%v: %v", key, err)
		}
	}
	wantMessage(t, port.checkLimited(0x7fff), "limited member 0x7fff", "use P_Key 0xffff")
}
