package e2e

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// lengthen moves a host to a bridge of its own, which the switch reaches by way of two TAPs and a delay.
func (n *node) lengthen(roundTrip time.Duration) {
	sw := &node{Host: n.network.Switch, t: n.t}
	sw.runAll("ip link add br1 up type bridge mcast_snooping 0", "ip link set "+n.network.Port(n.Host)+" master br1")
	var ends [2]*os.File
	for i, bridge := range []string{host.Bridge, "br1"} {
		tap := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: fmt.Sprint("end", i)}, Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI, Queues: 1}
		lab.Check(n.t, sw.Do(func() error { return netlink.LinkAdd(tap) }))
		ends[i] = tap.Fds[0]
		n.t.Cleanup(func() { _ = ends[i].Close() })
		sw.run(fmt.Sprintf("ip link set %s mtu 9000 txqueuelen 10000 master %s up", tap.Name, bridge))
	}
	type delayed struct {
		frame []byte
		due   time.Time
	}
	for i, from := range ends {
		line := make(chan delayed, 10000)
		go func() {
			defer close(line)
			for {
				frame := make([]byte, 9100)
				size, err := from.Read(frame)
				if err != nil {
					return
				}
				line <- delayed{frame[:size], time.Now().Add(roundTrip / 2)}
			}
		}()
		go func() {
			for d := range line {
				time.Sleep(time.Until(d.due))
				_, _ = ends[1-i].Write(d.frame) // the test may have ended
			}
		}()
	}
}

func TestSlowAndLongPathsKeepTheirQPs(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		roundTrip time.Duration
		limited   bool
	}{
		"403 ms":   {roundTrip: 403 * time.Millisecond},
		"800 ms":   {roundTrip: 800 * time.Millisecond},
		"1 Mbit/s": {limited: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			need.Tools(t, "tc")
			nodes := jumbo.hosts(t, 2)
			a, b := nodes[0], nodes[1]
			if c.roundTrip > 0 {
				b.lengthen(c.roundTrip)
			}
			for _, n := range nodes {
				if c.limited {
					lab.Run(t, n.network.Switch, "tc qdisc add dev "+n.network.Port(n.Host)+" root tbf rate 1mbit burst 10kb limit 128kb")
				}
				n.start("")
			}
			lab.Eventually(t, patience, func() error {
				_, err := a.try("ping -n -c 1 -W 5 -s 60000 " + b.v4)
				return err
			})
			began := time.Now()
			transfer(a, b, b.v4, 300_000)
			t.Logf("300 kB took %v", time.Since(began))
			for _, n := range nodes {
				s := n.status()
				t.Logf("%s sent %d packets again, and lost %d QPs", n.v4, *s.Counters.Retransmits, s.Counters.RetryExceeded)
				if s.Counters.RetryExceeded > 0 {
					t.Errorf("%s lost %d QPs", n.v4, s.Counters.RetryExceeded)
				}
			}
		})
	}
}
