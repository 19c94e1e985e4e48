package daemon

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
)

func TestAReloadAddsOneThatWaitsButStopsNoneThatRuns(t *testing.T) {
	ha, hb := hosts(t)
	a := run(t, ha, partition(1, 1))
	run(t, hb, partition(1, 2))
	first := a.on("ibcm1")
	if e, ok := errors.AsType[*ConfigError](a.Apply([]Config{partition(1, 1, onDevice("eht0"))})); !ok || e.Setting != "device" {
		t.Errorf("a slip in a running interface's device gave %v", e)
	}
	a.apply(partition(2, 1, onDevice("eth9")), partition(1, 1))
	if a.on("ibcm2") != nil || a.on("ibcm1") != first {
		t.Error("the new interface does not wait, or the old one was disturbed")
	}
	a.apply(partition(2, 1), partition(1, 1))
	if a.on("ibcm2") == nil {
		t.Error("it waits on, with a device that is there")
	}
	a.reach("10.1.0.2")
}

// The rounds come at any moment of a change, and several changes may fall into one.
func TestAnyHistoryOfChangesEndsInALinkThatWorks(t *testing.T) {
	ha, hb := hosts(t)
	lab.Run(t, ha, "ip addr flush dev eth0")
	lab.Run(t, hb, "ip addr flush dev eth0")
	for _, command := range []string{"ip link add lan link eth0 up type macvlan", "ip addr add 192.0.2.2/24 dev lan"} {
		lab.Run(t, hb, command)
	}
	a := run(t, ha, partition(1, 1, onDevice("lan")), partition(2, 1, onDevice("lan")))
	run(t, hb, partition(1, 2, onDevice("lan")), partition(2, 2, onDevice("lan")))
	const remake = "ip link add lan link eth0 up address 02:00:00:00:00:01 type macvlan"
	changes := []string{
		remake, remake, "ip link del lan", "ip link set lan down", "ip link set lan up", "ip link set lan mtu 1500", "ip link set lan mtu 300",
		"ip addr flush dev lan", "ip addr add 192.0.2.1/24 dev lan", "ip addr add 192.0.2.7/24 dev lan", "ip addr add 2001:db8::1/64 dev lan",
		"ip link add br0 up type bridge", "ip link set lan master br0", "ip addr add 192.0.2.1/24 dev br0", "ip link del br0",
	}
	try := func(commands ...string) {
		for _, command := range commands {
			_, _ = ha.Run("ip", strings.Fields(command)[1:]...) // many do not apply to what came before
		}
	}
	var before [2]int
	for seed := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, 0))
		for range 25 * min(seed, 1) {
			try(changes[random.IntN(len(changes))])
			time.Sleep(time.Duration(random.IntN(30)) * time.Millisecond)
		}
		try("ip link del br0", "ip link del lan", remake, "ip addr add 192.0.2.1/24 dev lan")
		a.reach("10.1.0.2")
		a.reach("10.2.0.2")
		if seed == 0 {
			a.on("ibcm1") // which waits for the round to end
			before = resources(t)
		}
	}
	lab.Eventually(t, patience, func() error {
		const sourcePorts = 16 // which open as workers first connect
		if now := resources(t); now[0] > before[0]+sourcePorts || now[1] > before[1]+4 {
			return fmt.Errorf("descriptors and goroutines went from %v to %v", before, now)
		}
		return nil
	})
}
