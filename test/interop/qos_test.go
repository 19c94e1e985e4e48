//go:build interop

package interop

import (
	"fmt"
	"testing"

	"github.com/ipoibd/ipoibd/test/interop/rig"
)

// rxe checks the ICRC, which leaves out the class, and would ignore congestion marks.
func TestClassesWithACard(t *testing.T) {
	guest, host := rig.Guest(t), rig.Host(t)
	unloadKernelCM(t, guest)
	count := func(from *rig.Machine, match string) func() float64 {
		hook := map[*rig.Machine]string{host: "output", guest: "input"}[from]
		return filter(t, host, "ip", hook, fmt.Sprintf("ip saddr %v udp dport 4791 %s counter", from.IPv4, match))
	}
	counts := map[string][2]func() float64{
		"card":   {count(guest, "@nh,8,8 104"), count(guest, "@nh,8,8 != 104")},
		"engine": {count(host, "@nh,8,8 160"), count(host, "@nh,8,8 != 160")},
	}
	exchange(onCard(t, guest, "--cm qp1 --tclass 106 --sl 3"), newNode(t, host, fmt.Sprint("--dscp 40 --device ", host.IPv4)))
	for who, c := range counts {
		right, wrong := c[0](), c[1]()
		t.Logf("the %s has sent %v packets in its class without ECN, and %v others", who, right, wrong)
		if right == 0 || wrong > 0 {
			t.Fail()
		}
	}
}
