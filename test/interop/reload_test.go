//go:build interop

package interop

import (
	"fmt"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

// rxe has one partition, so the interface is rebuilt on a port that stays open.
// The kernel's own counts show that all of the old one was given back.
func TestACardsInterfaceIsRebuilt(t *testing.T) {
	guest := rig.Guest(t)
	card, engine := &node{Machine: guest, t: t, ip: overlayAddr(guest)}, onEngine(t, patient)
	const file = "/tmp/reload.toml"
	write := func(size int) {
		guest.Run(t, `printf '[[interface]]\nname = "ibcm0"\ndevice = "rxe0"\naddr = "%v/24"\nsrq-policy = "fixed"\nsrq-size = %d\n' >%s`, card.ip, size, file)
	}
	write(40)
	card.process = guest.Start(t, "echo pid=$$; exec %s run --config %s", lab.Binary, file)
	card.process.Await(t, rig.Patience, "msg=ready")
	before := resources(t, guest)
	reach := func() { // ping gives up with ARP, which a busy guest can outlast
		lab.Eventually(t, rig.Patience, func() error {
			_, err := engine.Try(t, "ping -n -M do -s %d -c 1 -w 10 %v", datapath.MaxMTU-pingHeaders, card.ip)
			return err
		})
	}

	for n := 1; n <= 3; n++ {
		reach()
		engine.Run(t, "ip link set ibcm0 down")
		write(40 + n)
		guest.Run(t, "kill -HUP %d", card.pid())
		lab.Eventually(t, rig.Patience, func() error {
			if strings.Count(card.process.Output(), "msg=ready") <= n {
				return fmt.Errorf("not rebuilt: %s", card.process.Output())
			}
			return equal(resources(t, guest), before)
		})
		engine.Run(t, "ip link set ibcm0 up")
	}
	reach()
}

func TestWhatACardCannotEnforceIsRefused(t *testing.T) {
	guest := rig.Guest(t)
	for flags, want := range map[string]string{
		"--allow 192.0.2.0/24": "--allow is for the embedded engine",
		"--pkey 0x7fff":        "cannot be the limited member 0x7fff",
		"--pkey 0x8001":        "not in partition 0x8001",
	} {
		contains(t, guest.Run(t, "! %s run --device rxe0 %s 2>&1", lab.Binary, flags), want)
	}
}

// The first list of peers opens the port for their copies, and a second daemon cannot have it.
func TestACardGainsPeers(t *testing.T) {
	guest := rig.Guest(t)
	filter(t, rig.Switch(t), "bridge", "forward", "ip daddr 224.0.0.0/4 udp dport 4791 counter drop")
	card, engine := &node{Machine: guest, t: t, ip: overlayAddr(guest)}, onEngine(t, patient+" --peer "+guest.IPv4.String())
	const file = "/tmp/peers.toml"
	guest.Run(t, `printf '[[interface]]\nname = "ibcm0"\ndevice = "rxe0"\naddr = "%v/24"\n' >%s`, card.ip, file)
	card.process = guest.Start(t, "echo pid=$$; exec %s run --config %s", lab.Binary, file)
	card.process.Await(t, rig.Patience, "msg=ready")
	if out, err := engine.Try(t, "ping -c 1 -w 1 %v", card.ip); err == nil {
		t.Fatalf("without the list: %s", out)
	}

	guest.Run(t, `echo 'peer = "%v"' >>%s && kill -HUP %d`, engine.IPv4, file, card.pid())
	lab.Eventually(t, rig.Patience, func() error {
		_, err := engine.Try(t, "ping -c 1 -w 5 %v", card.ip)
		return err
	})
	contains(t, guest.Run(t, "! %s run ibcm1 --device rxe0 --peer %v 2>&1", lab.Binary, engine.IPv4), "UDP port 61791", "one config file")
}
