//go:build long

package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// throughMarkingHop sends TCP through the switch's port to the receiver, which carries so many bytes a second and queues 512 KiB.
// It returns the part of that rate which arrived, and the port's drops. With marks, the port
// marks what exceeds 0.97 of its rate: this is a virtual queue, since few kernels have a qdisc that marks.
func throughMarkingHop(t *testing.T, rate int, size int64, marks bool) (filled float64, drops int) {
	need.Tools(t, "tc", "ethtool")
	a, b := jumbo.pair(t, "--dscp 26", "--dscp 26")
	a.ping("-s 60000 " + b.v4)
	a.run("ethtool -K eth0 tx-udp-segmentation off") // the hop is to see single packets
	sw := &node{Host: b.network.Switch, t: t}
	link, err := b.Netlink().LinkByName("eth0")
	lab.Check(t, err)
	link, err = sw.Netlink().LinkByIndex(link.Attrs().ParentIndex)
	lab.Check(t, err)
	port := link.Attrs().Name
	sw.run(fmt.Sprintf("tc qdisc add dev %s root tbf rate %dbps burst 64k limit 512k", port, rate))
	if marks {
		const frame = 4096 + 58 // nftables' limit on bytes would allow a burst of a whole second
		sw.nft("netdev", fmt.Sprintf(`chain hop { type filter hook egress device %s priority 0;
			ip ecn ect0 ip length > 2000 limit rate over %d/second burst 16 packets ip ecn set ce
		}`, port, rate*97/100/frame))
	}
	began := time.Now()
	transfer(a, b, b.v4, size)
	filled = float64(size) / time.Since(began).Seconds() / float64(rate)
	_, after, _ := strings.Cut(sw.run("tc -s qdisc show dev "+port), "dropped ")
	count, _, _ := strings.Cut(after, ",")
	drops, err = strconv.Atoi(count)
	lab.Check(t, err)
	t.Logf("filled %.3f, with %d drops, %d marks and %d retransmits", filled, drops, b.marks(), *a.status().Counters.Retransmits)
	if marks && b.marks() == 0 {
		t.Error("no mark has arrived")
	}
	return filled, drops
}

func TestLongMarkingHopIsFilledWithoutADrop(t *testing.T) {
	const rate, size = 50e6 / 8, 64 * units.MiB
	if filled, drops := throughMarkingHop(t, rate, size, true); filled < 0.9 || drops > 0 {
		t.Errorf("filled %.3f, with %d drops", filled, drops)
	}
	if _, drops := throughMarkingHop(t, rate, size, false); drops == 0 {
		t.Error("the hop drops nothing even if it does not mark")
	}
}
