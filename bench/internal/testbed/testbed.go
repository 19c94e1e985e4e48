// Package testbed is what both benchmarks run on: hosts in namespaces, their addresses, and their CPUs.
package testbed

import (
	"context"
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/internal/app/host"
)

const (
	// MTU is the underlay's.
	MTU = 9000
	// A limited link's queue holds linkQueue of its time, and four of the largest segmented sends.
	linkQueue   = 20 * time.Millisecond
	largestSend = 80 << 10
	// Its bucket passes such a send whole, unless that is over linkBurst of its time: a run would beat the rate.
	linkBurst = 10 * time.Millisecond
	minBucket = 10 << 10 // a frame
)

// Underlay returns the address of a host's Ethernet.
func Underlay(i int) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)}), 24)
}

// Overlay returns the address of a host's tunnel.
func Overlay(i int) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 51, 100, byte(i + 1)}), 24)
}

// Inner returns a host's address on a second tunnel, inside the first.
func Inner(i int) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{203, 0, 113, byte(i + 1)}), 24)
}

// WithCure adds the cure to a failure to make hosts.
func WithCure(err error) error {
	return fmt.Errorf("%w: the benchmark needs root, or user namespaces that may make networks", err)
}

// Limit slows the switch's port toward a host.
func Limit(ethernet *host.Network, to *host.Host, bitsPerSecond int64) error {
	if bitsPerSecond == 0 {
		return nil
	}
	rate, sw := uint64(bitsPerSecond/8), ethernet.Switch.Netlink()
	bucket := min(largestSend, max(minBucket, uint32(float64(rate)*linkBurst.Seconds())))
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

// Sleep returns early, with the cause, if ctx ends.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(d):
		return nil
	}
}

// AvailableMemory returns the bytes that this machine has to spare.
func AvailableMemory() (int64, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, err
	}
	info, err := proc.Meminfo()
	if err != nil || info.MemAvailableBytes == nil {
		return math.MaxInt64, err // a kernel that does not say sets no limit
	}
	return int64(*info.MemAvailableBytes), nil
}
