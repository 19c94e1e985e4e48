package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// tuning is the flags that `run` and `demo` share.
type tuning struct {
	Mode    datapath.Mode `default:"connected" placeholder:"MODE" predictor:"mode" help:"connected (the default), or datagram for UD alone."`
	PKey    verbs.PKey    `name:"pkey" default:"0xffff" placeholder:"KEY" help:"Partition, like 0x8001 (${default})."`
	PathMTU verbs.MTU     `short:"m" placeholder:"N" help:"Largest packet on a connection, 256 to 4096 (what the device carries)."`
	Queues  queueCount    `short:"q" placeholder:"N" help:"Workers, each with a queue of the TAP: 1, 2, 4, 8 or 16 (one for each CPU, up to 8)."`

	NoTCPOffload bool `name:"no-tcp-offload" help:"Turn off the offloads of TCP, UDP and tunnels: the hosts cut every segment, and make and check its checksums."`

	SRQPolicy srq.Policy  `group:"Receive buffers" default:"credits" placeholder:"POLICY" predictor:"srq-policy" help:"credits (the default) grants ipoibd senders the buffers that they may fill, and follows the open TCP windows of others; windows follows those of all; clamp shrinks them to fit --srq-memory; fixed keeps --srq-size."`
	SRQSize   bufferCount `short:"r" aliases:"rx-depth" group:"Receive buffers" placeholder:"N" help:"The fixed count, or each worker's floor, in buffers of 64KiB (256)."`
	SRQMemory byteSize    `group:"Receive buffers" default:"256MiB" placeholder:"SIZE" help:"Most memory for them (${default})."`

	RNRTimer   verbs.RNRTimer `group:"Retries" default:"${rnr_timer}" placeholder:"D" help:"How long senders wait when this host has no buffer: a time, or a code (${default})."`
	RNRRetry   verbs.Retries  `group:"Retries" default:"${rnr_retry}" placeholder:"N" help:"Such waits before a connection is replaced, 0 to 6 (${default})."`
	AckTimeout verbs.Timeout  `short:"u" aliases:"qp-timeout" group:"Retries" placeholder:"D" help:"Least wait for an ACK: a time, or a code (what suits the device)."`
	Retry      verbs.Retries  `group:"Retries" default:"${retry}" placeholder:"N" help:"Resends before a connection is replaced, 0 to 6 (${default})."`
}

func (t *tuning) Validate() error {
	if need := int64(t.SRQSize) * srq.SlotSize; need > int64(t.SRQMemory) {
		return fmt.Errorf("--srq-size %d takes %s, above --srq-memory %s: lower the one or raise the other",
			t.SRQSize, units.BytesSize(float64(need)), units.BytesSize(float64(t.SRQMemory)))
	}
	return nil
}

func (t *tuning) config() datapath.Config {
	return datapath.Config{
		Mode: t.Mode, PKey: t.PKey, NoOffload: t.NoTCPOffload, Workers: int(t.Queues),
		Tuning: datapath.Tuning{PathMTU: t.PathMTU, RNRTimer: t.RNRTimer, RNRRetry: t.RNRRetry, AckTimeout: t.AckTimeout, Retry: t.Retry},
		SRQ:    srq.Config{Policy: t.SRQPolicy, Size: cmp.Or(int(t.SRQSize), min(srq.DefaultSize, int(t.SRQMemory/srq.SlotSize))), MemoryLimit: int64(t.SRQMemory)},
	}
}

// interfaceFlags describes one interface. Each flag is also a key of the config file.
type interfaceFlags struct {
	Name     string         `arg:"" optional:"" default:"ibcm0" help:"Name of the interface, before any flag (${default})."`
	Device   string         `short:"d" aliases:"ib-dev" placeholder:"DEV" predictor:"device" help:"An Ethernet interface or local IP address (embedded engine), or an RDMA port such as mlx5_0:1."`
	Addr     []netip.Prefix `placeholder:"CIDR" help:"Address for the interface; also brings it up. Repeatable."`
	LinkUp   bool           `help:"Bring the interface up even without --addr, as the parent of macvlans needs."`
	MTU      ipMTU          `placeholder:"N" help:"IP MTU (65520; in datagram mode, what one datagram holds)."`
	Keep     bool           `help:"Leave the interface, with its addresses and routes, at exit."`
	Peer     []string       `placeholder:"HOST" help:"Send this host a copy of all broadcasts, where the Ethernet or the card has no multicast. Repeatable; the host's own address is ignored."`
	Neighbor []neighbor     `placeholder:"IP=ADDRESS" help:"A peer that broadcasts do not reach, as behind a router, by the address that its status shows. Repeatable."`
	Tuning   tuning         `embed:""`
	QoS      qosFlags       `embed:"" group:"Quality of service"`

	Allow        []allowed `group:"Embedded engine" placeholder:"PREFIX" help:"Also accept packets from this network or host, beside the device's subnets and the peers. Repeatable."`
	NoUDPOffload bool      `group:"Embedded engine" help:"Do without UDP GSO and GRO, for a NIC whose segmentation breaks RoCE's checksum."`

	GIDIndex *gidIndex            `short:"x" group:"Cards" placeholder:"N" help:"Entry of the port's GID table (the RoCEv2 one of its primary address)."`
	CM       datapath.CMTransport `group:"Cards" default:"auto" placeholder:"WAY" predictor:"cm" help:"How connections are managed: in-band; qp1, which on a card shuts out the kernel's RDMA connections; or auto (the default) for in-band on a card and qp1 on the embedded engine."`

	Pathd        portGID `group:"InfiniBand" placeholder:"GID" help:"Ask the path cache service on this port before the subnet administrator."`
	PathdKeyFile string  `group:"InfiniBand" placeholder:"FILE" predictor:"file" help:"File with that service's key, if it has one."`
}

// validate finds what is wrong between flags. Its errors name them.
func (r *interfaceFlags) validate() error {
	if r.Device == "" {
		return errors.New("missing --device: name an Ethernet interface, a local IP address or an RDMA port")
	}
	if r.PathdKeyFile != "" && r.Pathd == (portGID{}) {
		return errors.New("--pathd-key-file is the key of a path cache service: name that with --pathd GID")
	}
	return cmp.Or(r.QoS.validate(), r.Tuning.Validate())
}

func (r *interfaceFlags) config() daemon.Config {
	peers := slices.DeleteFunc(slices.Clone(r.Peer), func(s string) bool { return s == "" }) // as after a last comma
	ifc := r.Tuning.config()
	ifc.QoS = r.QoS.config()
	for _, n := range r.Neighbor {
		if ifc.Neighbors == nil {
			ifc.Neighbors = map[netip.Addr]arp.Address{}
		}
		ifc.Neighbors[n.ip] = n.address
	}
	var allow []netip.Prefix
	for _, a := range r.Allow {
		allow = append(allow, a.Prefix)
	}
	return daemon.Config{
		Name: r.Name, Addrs: r.Addr, MTU: int(r.MTU), Keep: r.Keep, Up: r.LinkUp,
		Device: r.Device, GIDIndex: (*int)(r.GIDIndex), Peers: peers, Allow: allow, NoOffload: r.NoUDPOffload, CM: r.CM,
		Pathd: verbs.GID(r.Pathd), PathdKeyFile: r.PathdKeyFile,
		Interface: ifc,
	}
}

// daemonFlags holds for all interfaces. Each flag is also a key of the config file.
type daemonFlags struct {
	Metrics []listenAddress `placeholder:"HOST:PORT" help:"Serve Prometheus metrics here, at /metrics. Repeatable."`
	Wait    time.Duration   `default:"0s" placeholder:"D" help:"Hold back systemd's readiness for up to this long, until all interfaces can send (${default})."`
	Log     logFlags        `embed:""`
}
