// Package rig runs one case at the IP level: it makes hosts, loads them, and measures.
//
// The hosts are network namespaces on one bridge, each with the product's daemon
// running in this process. Besides the receiver and the senders there is a
// bystander, which only probes the receiver.
package rig

import (
	"fmt"
	"math/bits"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"

	"github.com/ipoibd/ipoibd/bench/internal/affinity"
	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/daemon"
	"github.com/ipoibd/ipoibd/internal/host"
	"github.com/ipoibd/ipoibd/internal/station"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	underlayMTU = 9000
	// A limited link's queue holds linkQueue of its time, and four of the largest segmented sends.
	linkQueue   = 20 * time.Millisecond
	largestSend = 80 << 10
	// Its bucket passes such a send whole, unless that is over linkBurst of its time: a run would beat the rate.
	linkBurst   = 10 * time.Millisecond
	leastBucket = 10 << 10 // a frame
)

// network is the hosts of one run.
type network struct {
	ethernet            *host.Network
	all                 []*station.Station
	receiver, bystander *station.Station
	senders             []*station.Station
}

// newNetwork starts the daemons. If offload is false, each packet crosses the bridge by itself.
func newNetwork(c record.Case, offload bool, cpus *affinity.CPUs) (_ *network, err error) {
	n := &network{}
	if n.ethernet, err = host.NewNetwork(underlayMTU); err != nil {
		return nil, fmt.Errorf("%w: the harness needs root, or user namespaces that may make networks", err)
	}
	defer func() {
		if err != nil {
			_ = n.close() // the first error is the one that helps
		}
	}()
	config := daemon.Config{NoCensus: true, NoOffload: !offload, Interface: datapath.Config{
		Mode: datapath.Connected, PKey: verbs.DefaultPKey, PathMTU: verbs.MTU(bits.Len(uint(c.PathMTU / 256))),
		RNRTimer: verbs.RNRTimerFromCode(c.RNRTimer), RNRRetry: c.RNRRetry, AckTimeout: c.AckTimeout, Retry: c.Retry,
		SRQ:       srq.Config{Policy: c.Policy, Size: c.SRQSize, MemoryLimit: c.SRQMemory},
		NoOffload: c.MSS != 0, // or else segments of any size would cross 64 KiB at a time
	}}
	for id := range byte(c.Senders + 2) {
		h, err := n.ethernet.AddHost(netip.PrefixFrom(netip.AddrFrom4([4]byte{192, 0, 2, id + 1}), 24))
		if err != nil {
			return nil, err
		}
		var settle func()
		if id < 2 {
			settle = cpus.PinGoroutine // the bystander too, or probes would measure the senders' wait for a CPU
		}
		s, err := station.Start(h, netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 51, 100, id + 1}), 24), config, settle)
		if err != nil {
			return nil, err
		}
		n.all = append(n.all, s)
	}
	n.receiver, n.bystander, n.senders = n.all[0], n.all[1], n.all[2:]
	return n, Limit(n.ethernet, n.receiver.Host, c.Rate)
}

// Limit slows the switch's port toward a host.
func Limit(ethernet *host.Network, to *host.Host, bitsPerSecond int64) error {
	if bitsPerSecond == 0 {
		return nil
	}
	rate, sw := uint64(bitsPerSecond/8), ethernet.Switch.Netlink()
	bucket := min(largestSend, max(leastBucket, uint32(float64(rate)*linkBurst.Seconds())))
	port, err := sw.LinkByName(ethernet.Port(to))
	if err == nil {
		err = sw.QdiscAdd(&netlink.Tbf{
			QdiscAttrs: netlink.QdiscAttrs{LinkIndex: port.Attrs().Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT},
			Rate:       rate, Buffer: netlink.Xmittime(rate, bucket), Limit: uint32(float64(rate)*linkQueue.Seconds()) + 4*largestSend,
		})
	}
	if err != nil {
		return fmt.Errorf("limit the link's rate (%w): the kernel needs sch_tbf", err)
	}
	return nil
}

// stop ends the daemons, all at once: each waits for the kernel to remove its TAP.
func (n *network) stop() error {
	var stopping errgroup.Group
	for _, s := range n.all {
		stopping.Go(s.Stop)
	}
	return stopping.Wait()
}

func (n *network) close() error {
	defer n.ethernet.Close()
	return n.stop()
}
