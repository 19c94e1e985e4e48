//go:build interop

package interop

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

// bondPorts gives a new namespace two underlays, and a bond for the interfaces on them.
// They are macvlans of the guest's eth0, since the guest's rxe owns UDP 4791 in its first namespace.
// An ARP monitor takes a backup for up when it hears the active port, and that needs accept_local.
const bondPorts = `set -e
modprobe macvlan
modprobe bonding max_bonds=0
ip netns add bonded
ip netns exec bonded sh -c 'cd /proc/sys/net/ipv4/conf/all; echo 1 >arp_ignore; echo 2 >arp_announce; echo 1 >accept_local'
for n in 0 1; do
	ip link add under$n link eth0 netns bonded type macvlan mode bridge
	ip -n bonded addr add 192.0.2.25$n/24 dev under$n
	ip -n bonded link set under$n up
done`

// failovers takes the carrier from the primary and gives it back. After each step
// the peer's echo service must answer on the one TCP connection.
const failovers = `set -e
exec 3<>/dev/tcp/%v/%d
expect() {
	until read -r active </sys/class/net/bond0/bonding/active_slave && [ "$active" = $1 ]; do read -rt 0.02 -u 3 || :; done
	echo $2 >&3
	read -r -u 3 line
	[ "$line" = $2 ]
}
for ((n = 1; n <= %d; n++)); do
	echo link set under0 down
	expect ib1 over$n
	echo link set under0 up
	expect ib0 back$n
	echo cycle $n >&2
done | ip -batch -`

// Only the guest's kernel is sure to have the bonding driver.
func TestBondFailsOverAndBack(t *testing.T) {
	const firstEcho = 7000
	guest := rig.Guest(t)
	peer := onEngine(t, "")
	// The peer trusts its entry for an hour, so only the bond's announcements move it.
	// The first of them can leave before the link carries it, hence num_grat_arp.
	peer.Run(t, "ip ntable change name arp_cache dev ibcm0 base_reachable 3600000 delay_probe 3600000")
	guest.Run(t, "%s", bondPorts)
	t.Cleanup(func() { guest.Run(t, "ip netns del bonded; rmmod bonding") })
	var daemons []*lab.Process
	for n := range 2 {
		daemons = append(daemons, guest.Start(t, "exec ip netns exec bonded %s run ib%d --device under%[2]d %s", lab.Binary, n, patient))
	}
	for _, d := range daemons {
		d.Await(t, rig.Patience, "msg=ready")
	}

	for n, c := range []struct {
		name, options string
		cycles        int
	}{
		{"miimon", "miimon 20 fail_over_mac none", 20},
		{"miimon, the active MAC", "miimon 20 fail_over_mac active", 3},
		{"ARP monitor", fmt.Sprintf("arp_interval 200 arp_ip_target %v arp_validate active fail_over_mac none", peer.ip), 3},
		{"ARP monitor, the active MAC", fmt.Sprintf("arp_interval 200 arp_ip_target %v fail_over_mac active", peer.ip), 3},
	} {
		t.Run(c.name, func(t *testing.T) {
			ip := netip.AddrFrom4([4]byte{198, 51, 100, byte(250 + n)})
			peer.Start(t, "exec socat TCP-LISTEN:%d,reuseaddr PIPE", firstEcho+n)
			guest.Run(t, `ip -n bonded -batch - <<-END
				link add bond0 type bond mode active-backup num_grat_arp 5 %s
				link set ib0 down
				link set ib1 down
				link set ib0 master bond0
				link set ib1 master bond0
				link set bond0 type bond primary ib0
				addr add %v/24 dev bond0
				link set bond0 up
				END`, c.options, ip)
			defer guest.Run(t, "ip -n bonded link del bond0")
			lab.Eventually(t, rig.Patience, func() error {
				_, err := peer.Try(t, "ping -n -c 1 -w 1 %v", ip)
				return err
			})
			peer.Start(t, "exec ping -q -n -i 0.05 %v", ip)
			began := time.Now()
			script := guest.Start(t, "exec ip netns exec bonded bash -o pipefail -c '"+failovers+"'", peer.ip, firstEcho+n, c.cycles)
			for cycle := range c.cycles {
				script.Await(t, rig.Patience, fmt.Sprintf("cycle %d\n", cycle+1))
			}
			rig.Finish(t, script)
			t.Logf("%d times over and back in %v", c.cycles, time.Since(began).Round(100*time.Millisecond))
		})
	}
}
