//go:build upgrade

package e2e

import (
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
)

func TestUpgradeDoctorMeetsTheRelease(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0].start(""), nodes[1]
	b.startRelease()
	a.ping("-s 60000 " + b.v4)
	contains(t, a.run(lab.Binary+" doctor eth0 --peer "+b.outer), "an earlier release", "open both ways", "path MTU of 4096, both ways")
	contains(t, b.run(lab.Binary+" doctor eth0 --peer "+a.outer), "ibcm0 is run by an earlier release", "works both ways")

	report, err := a.try(lab.Binary + " doctor eth0 --pkey 0x8001 --peer " + b.outer)
	contains(t, report, "it answers P_Key 0xffff, and not this host's 0x8001")
	if err == nil {
		t.Error("another partition has passed")
	}
	if p := a.peer(b); p.Connections != 2 {
		t.Errorf("the connections were touched: %+v", p)
	}
}
