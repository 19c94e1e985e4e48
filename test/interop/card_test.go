//go:build interop

package interop

import (
	"errors"
	"fmt"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

// exchange sends the largest packets and a file each way, over RC.
func exchange(a, b *node) {
	a.t.Helper()
	a.ping(b, datapath.MaxMTU)
	b.ping(a, datapath.MaxMTU)
	a.sendFile(b)
	b.sendFile(a)
	a.connected(b)
	b.connected(a)
}

// hasCarrier checks what status says of a card's carrier, and that its address
// promises RC only if a kernel's request would be heard.
func hasCarrier(t *testing.T, card *node, want datapath.CMTransport) {
	t.Helper()
	if s := card.status(); s.Provider != "ibv" || s.Device != "rxe0:1" || s.CM != want || s.Address.RC() != (want == datapath.QP1) {
		t.Errorf("%s on %s has the carrier %s and the address %v", s.Provider, s.Device, s.CM, s.Address)
	}
	contains(t, card.Run(t, "%s status", lab.Binary), map[datapath.CMTransport]string{
		datapath.QP1:    "kernel peers can get RC",
		datapath.InBand: "kernel peers get datagrams",
	}[want])
}

func TestCardWithEngine(t *testing.T) {
	for _, test := range []struct {
		name               string
		kernelCM           bool
		flags, engineFlags string
		want               datapath.CMTransport
		engineFirst        bool
	}{
		{"ib_cm", true, "", patient, datapath.InBand, true},
		{"no ib_cm", false, "", patient, datapath.InBand, true},
		{"in-band by choice", false, "--cm in-band", patient, datapath.InBand, false},
		{"QP 1 by choice", false, "--cm qp1", "", datapath.QP1, false},
	} {
		t.Run(test.name, func(t *testing.T) {
			guest := rig.Guest(t)
			if !test.kernelCM {
				unloadKernelCM(t, guest)
			}
			before := resources(t, guest)
			card, engine := onCard(t, guest, test.flags), onEngine(t, test.engineFlags)
			if test.engineFirst {
				exchange(engine, card)
			} else {
				exchange(card, engine)
			}
			hasCarrier(t, card, test.want)

			lab.Check(t, card.process.Stop(syscall.SIGTERM))
			lab.Check(t, equal(resources(t, guest), before))
			if test.want == datapath.QP1 { // the engine sends nothing, so only a DREQ can tell it
				lab.Eventually(t, rig.Patience/4, func() error { return equal(engine.status().Peers[0].State, datapath.PeerIdle) })
			}
		})
	}
}

func TestIPv6Underlay(t *testing.T) {
	guest, host := rig.Guest(t), rig.Host(t)
	unloadKernelCM(t, guest)
	card := onCard(t, guest, fmt.Sprint("--cm qp1 --gid-index ", rig.GIDv6))
	exchange(card, newNode(t, host, "--device "+host.IPv6.String()))
	lab.Check(t, equal(card.status().GID.Addr(), guest.IPv6))
}

func TestTwoCards(t *testing.T) {
	for _, carriers := range [][2]datapath.CMTransport{
		{datapath.InBand, datapath.InBand},
		{datapath.QP1, datapath.QP1},
		{datapath.QP1, datapath.InBand},
	} {
		t.Run(fmt.Sprint(carriers[0], " and ", carriers[1]), func(t *testing.T) {
			a, b := rig.Guests(t)
			var nodes [2]*node
			for i, guest := range []*rig.Machine{a, b} {
				if carriers[i] == datapath.QP1 {
					unloadKernelCM(t, guest)
				}
				nodes[i] = onCard(t, guest, "--cm "+string(carriers[i]))
				lab.Check(t, equal(nodes[i].status().CM, carriers[i]))
			}
			exchange(nodes[0], nodes[1])
		})
	}
}

// With one buffer, a burst draws RNR NAKs.
func TestRNRCountersAreThePorts(t *testing.T) {
	const starved = "--srq-policy fixed --srq-size 1"
	card, engine := onCard(t, rig.Guest(t), starved), onEngine(t, patient)
	read := func(name string) float64 {
		return number(t, `(\d+)`, card.Run(t, "cat /sys/class/infiniband/rxe0/ports/1/hw_counters/%s", name))
	}
	before := read("send_rnr_err")
	engine.ping(card, datapath.MaxMTU)
	lab.Eventually(t, rig.Patience, func() error {
		_, _ = engine.Try(t, "ping -q -l 32 -c 32 -w 1 %v", card.ip) // it may lose some
		if *engine.status().Counters.RNRNaksReceived == 0 {
			return errors.New("the engine has heard no RNR NAK")
		}
		return nil
	})
	heard := engine.status()
	lab.Check(t, engine.process.Stop(syscall.SIGTERM))

	lab.Eventually(t, rig.Patience, func() error {
		return equal(float64(*card.status().Counters.RNRNaksSent), read("send_rnr_err")-before)
	})
	s := card.status()
	t.Logf("the port sent %d RNR NAKs, and the engine heard %d", *s.Counters.RNRNaksSent, *heard.Counters.RNRNaksReceived)
	if *s.Counters.RNRNaksSent < *heard.Counters.RNRNaksReceived || !s.PortCounters || heard.PortCounters {
		t.Errorf("port_counters is %t on the card and %t on the engine", s.PortCounters, heard.PortCounters)
	}
	contains(t, card.Run(t, "%s status", lab.Binary), "received (the whole port's)")
}
