package compare

import (
	"context"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// measure is a load on a wire, and the figures that are taken of it.
type measure struct {
	name, title, method string
	wire                wire
	tools               []*tool
	run                 func(context.Context, *trial) (figures, error)
	// paths run unless others are asked for.
	paths []record.Path
	// needsDaemon says that it is about the path's process, and countsErrors that ipoibd might lose QPs.
	needsDaemon, countsErrors bool

	// A trial takes so many loads, of this length unless another is asked for, and the overhead.
	loads          int
	load, overhead time.Duration
}

func (m *measure) cost(load time.Duration) time.Duration {
	return time.Duration(m.loads)*load + m.overhead
}

func (m *measure) suits(p *path) bool {
	return (!p.pairOnly || m.wire.hosts == 2) && (!p.noDaemon || !m.needsDaemon) && (!p.noUnderlay || !m.wire.single)
}

const (
	bottleneck   = 100e6
	wanRoundTrip = 40 * time.Millisecond
	// restingBatch is how many peers send at once before memory is read.
	restingBatch = 9

	cpuMethod        = " CPU is the time that the whole machine worked, with both hosts and iperf3."
	pinnedMethod     = " daemon has one CPU to itself, and all else shares the others. The load is 32 TCP flows of one iperf3."
	singleMethod     = " Segmentation offloads are off, so each packet crosses by itself."
	bottleneckMethod = "a 100 Mbit/s tbf on the switch, whose queue holds 46 ms"
	delayMethod      = "wirefilter, which delays each way by 20 ms, on an underlay of MTU 1500"
)

func connectedAnd(others ...record.Path) []record.Path { return append(others, record.Connected) }

var (
	defaultMeasures = []string{"flow", "flows", "request", "udp"}
	speedPaths      = connectedAnd(record.Underlay, record.VXLAN, record.TwoTAPs, record.Socat, record.WireGuard, record.MTU1500, record.Datagram, record.VXLANInside)
)

var measures = []*measure{{
	name: "flow", title: "One flow", method: "One TCP flow of iperf3." + cpuMethod,
	wire: wire{hosts: 2}, tools: []*tool{iperf3}, run: bulk(1), paths: speedPaths,
	loads: 1, load: 2 * time.Second, overhead: 300 * time.Millisecond,
}, {
	name: "flows", title: "Eight flows", method: "Eight TCP flows of one iperf3." + cpuMethod,
	wire: wire{hosts: 2}, tools: []*tool{iperf3}, run: bulk(8), paths: speedPaths,
	loads: 1, load: 2 * time.Second, overhead: 300 * time.Millisecond,
}, {
	name: "request", title: "Request and reply", method: "Round trips of sockperf's ping-pong: 14 bytes over TCP, one at a time.",
	wire: wire{hosts: 2}, tools: []*tool{sockperf}, run: requests, paths: speedPaths,
	loads: 1, load: time.Second, overhead: 2500 * time.Millisecond,
}, {
	name: "udp", title: "Small UDP packets", method: "iperf3 sends 64-byte datagrams as fast as it can. Those that its server reads are counted.",
	wire: wire{hosts: 2}, tools: []*tool{iperf3}, run: smallPackets, paths: speedPaths,
	loads: 1, load: time.Second, overhead: 300 * time.Millisecond,
}, {
	name: "busy", title: "Request and reply beside a bulk flow",
	method: "Round trips of sockperf's ping-pong, while one TCP flow of iperf3 runs between the same two hosts.",
	wire:   wire{hosts: 2}, tools: []*tool{iperf3, sockperf}, run: requestsBesideBulk, paths: connectedAnd(record.VXLAN, record.TwoTAPs),
	loads: 1, load: 3 * time.Second, overhead: 2500 * time.Millisecond,
}, {
	name: "workers", title: "Scaling by workers", method: "32 TCP flows of one iperf3.",
	wire: wire{hosts: 2}, tools: []*tool{iperf3}, run: acrossWorkers, paths: connectedAnd(record.TwoTAPs, record.Workers1, record.Workers2, record.Workers4),
	loads: 1, load: 3 * time.Second, overhead: settling,
}, {
	name: "pinned-send", title: "Sending on one CPU", method: "The sending" + pinnedMethod,
	wire: wire{hosts: 2}, tools: []*tool{iperf3}, run: pinned(sender), paths: []record.Path{record.Workers1}, needsDaemon: true,
	loads: 1, load: 3 * time.Second, overhead: settling,
}, {
	name: "pinned-receive", title: "Receiving on one CPU", method: "The receiving" + pinnedMethod,
	wire: wire{hosts: 2}, tools: []*tool{iperf3}, run: pinned(receiver), paths: []record.Path{record.Workers1}, needsDaemon: true,
	loads: 1, load: 3 * time.Second, overhead: settling,
}, {
	name: "loss", title: "1% loss each way",
	method: "One TCP flow, first on a clean wire, and then while nftables drops 1% of the packets that arrive at each host." + singleMethod,
	wire:   wire{hosts: 2, single: true}, tools: []*tool{nft}, run: underLoss, paths: connectedAnd(record.Underlay), countsErrors: true,
	loads: 2, load: 3 * time.Second, overhead: 3 * settling,
}, {
	name: "bottleneck", title: "A 100 Mbit/s bottleneck", method: "One TCP flow through " + bottleneckMethod + "." + singleMethod,
	wire: wire{hosts: 2, single: true, rate: bottleneck}, run: throughWire, paths: connectedAnd(record.Underlay), countsErrors: true,
	loads: 1, load: 5 * time.Second, overhead: slowStart + settling,
}, {
	name: "delay", title: "A 40 ms round trip", method: "One TCP flow through " + delayMethod + ". The filter's own speed is the limit." + singleMethod,
	wire: wire{hosts: 2, single: true, roundTrip: wanRoundTrip}, tools: []*tool{wirefilter, vdePlug}, run: throughWire,
	paths: connectedAnd(record.Underlay), countsErrors: true,
	loads: 1, load: 5 * time.Second, overhead: slowStart + 2*settling,
}, {
	name: "wan", title: "The bottleneck and the round trip together",
	method: "One TCP flow through " + delayMethod + ", and then " + bottleneckMethod + "." + singleMethod,
	wire:   wire{hosts: 2, single: true, rate: bottleneck, roundTrip: wanRoundTrip}, tools: []*tool{wirefilter, vdePlug}, run: throughWire,
	paths: connectedAnd(record.Underlay), countsErrors: true,
	loads: 1, load: 5 * time.Second, overhead: slowStart + 2*settling,
}, {
	name: "share", title: "Sharing the bottleneck with TCP",
	method: "One TCP flow on the path, and one from a third host on the bare underlay, through " + bottleneckMethod + "." + singleMethod,
	wire:   wire{hosts: 3, single: true, rate: bottleneck}, run: besideTCP, paths: connectedAnd(record.Underlay), countsErrors: true,
	loads: 1, load: 5 * time.Second, overhead: slowStart + settling,
}, {
	name: "incast", title: "Eight senders into one receiver", method: "One TCP flow from each of eight hosts on a bridge.",
	wire: wire{hosts: 9}, run: incast, paths: connectedAnd(record.VXLAN), countsErrors: true,
	loads: 1, load: 3 * time.Second, overhead: 3 * settling,
}, {
	name: "ping", title: "A ping beside a bulk flow",
	method: "A host sends one flow of iperf3 to a second. It pings a third every 12 ms, and sends UDP every 2 ms that a program there answers.",
	wire:   wire{hosts: 3}, tools: []*tool{iperf3, ping}, run: pingBesideBulk, paths: connectedAnd(record.VXLAN),
	loads: 1, load: 6 * time.Second, overhead: settling,
}, {
	name: "freeze", title: "One of two peers frozen",
	method: "A host sends one TCP flow to a peer, then a second to another, whose daemon then gets SIGSTOP, and at last SIGCONT. The rates are the first flow's.",
	wire:   wire{hosts: 3}, run: withPeerFrozen, paths: connectedAnd(), needsDaemon: true, countsErrors: true,
	loads: 3, load: 3 * time.Second, overhead: 4 * settling,
}, {
	name: "memory", title: "Memory with 63 peers",
	method: "A host exchanges TCP flows both ways with 63 others, nine at a time, and closes them. Its daemon's memory is read 15 s later.",
	wire:   wire{hosts: 64}, run: atRest, paths: connectedAnd(), needsDaemon: true,
	loads: 63 / restingBatch, load: time.Second, overhead: resting + 8*time.Second,
}}
