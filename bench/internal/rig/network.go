// Package rig runs one case at the IP level: it makes hosts, loads them, and measures.
//
// The hosts are network namespaces on one bridge, each with the product's daemon
// running in this process. Besides the receiver and the senders there is a
// bystander, which only probes the receiver.
package rig

import (
	"math/bits"

	"golang.org/x/sync/errgroup"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/app/station"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// network is the hosts of one run.
type network struct {
	ethernet            *host.Network
	all                 []*station.Station
	receiver, bystander *station.Station
	senders             []*station.Station
}

// newNetwork starts the daemons. If offload is false, each packet crosses the bridge by itself.
func newNetwork(c record.Case, offload bool, cpus *testbed.CPUs) (_ *network, err error) {
	n := &network{}
	if n.ethernet, err = host.NewNetwork(testbed.MTU); err != nil {
		return nil, testbed.WithCure(err)
	}
	defer func() {
		if err != nil {
			_ = n.close() // the first error is the one that helps
		}
	}()
	config := daemon.Config{NoCensus: true, NoOffload: !offload, Interface: datapath.Config{
		Workers: 1, // since the receiver has one CPU
		Mode:    datapath.Connected, PKey: verbs.DefaultPKey,
		Tuning: datapath.Tuning{
			PathMTU:  verbs.MTU(bits.Len(uint(c.PathMTU / 256))),
			RNRTimer: verbs.RNRTimerFromCode(c.RNRTimer), RNRRetry: c.RNRRetry, AckTimeout: c.AckTimeout, Retry: c.Retry,
		},
		SRQ:       srq.Config{Policy: c.Policy, Size: c.SRQSize, MemoryLimit: c.SRQMemory},
		NoOffload: c.MSS != 0, // or else segments of any size would cross 64 KiB at a time
	}}
	for id := range c.Senders + 2 {
		h, err := n.ethernet.AddHost(testbed.Underlay(id))
		if err != nil {
			return nil, err
		}
		var pin func()
		if id < 2 {
			pin = cpus.PinGoroutine // the bystander too, or probes would measure the senders' wait for a CPU
		}
		s, err := station.Start(h, testbed.Overlay(id), config, pin)
		if err != nil {
			return nil, err
		}
		n.all = append(n.all, s)
	}
	n.receiver, n.bystander, n.senders = n.all[0], n.all[1], n.all[2:]
	return n, testbed.Limit(n.ethernet, n.receiver.Host, c.Rate)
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
