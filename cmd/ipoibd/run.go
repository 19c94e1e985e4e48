package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/daemon"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// tuning is the flags that `run` and `demo` share.
type tuning struct {
	Mode    datapath.Mode `default:"connected" placeholder:"MODE" help:"connected (the default), or datagram for UD alone."`
	PKey    verbs.PKey    `name:"pkey" default:"0xffff" placeholder:"KEY" help:"Partition, like 0x8001 (${default})."`
	PathMTU verbs.MTU     `placeholder:"N" help:"Largest packet on a connection, 256 to 4096 (what the device carries)."`

	SRQPolicy srq.Policy  `group:"Receive buffers" default:"windows" placeholder:"POLICY" help:"windows (the default) follows the open TCP windows; flight counts only what ipoibd senders say they will use of them; clamp shrinks them to fit --srq-memory; fixed keeps --srq-size."`
	SRQSize   bufferCount `group:"Receive buffers" placeholder:"N" help:"The fixed count, or the floor, in buffers of 64KiB (256, or all that --srq-memory holds if less)."`
	SRQMemory byteSize    `group:"Receive buffers" default:"256MiB" placeholder:"SIZE" help:"Most memory for them (${default})."`

	RNRTimer   verbs.RNRTimer `group:"Retries" default:"${rnr_timer}" placeholder:"D" help:"How long senders wait when this host has no buffer: a time, or a code (${default})."`
	RNRRetry   verbs.Retries  `group:"Retries" default:"${rnr_retry}" placeholder:"N" help:"Such waits before a connection is replaced, 0 to 6 (${default})."`
	AckTimeout verbs.Timeout  `group:"Retries" placeholder:"D" help:"Least wait for an ACK: a time, or a code (what suits the device)."`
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
	size := int(t.SRQSize)
	if size == 0 {
		size = min(srq.DefaultSize, int(t.SRQMemory/srq.SlotSize))
	}
	return datapath.Config{
		Mode: t.Mode, PKey: t.PKey, PathMTU: t.PathMTU,
		RNRTimer: t.RNRTimer, RNRRetry: t.RNRRetry, AckTimeout: t.AckTimeout, Retry: t.Retry,
		SRQ: srq.Config{Policy: t.SRQPolicy, Size: size, MemoryLimit: int64(t.SRQMemory)},
	}
}

type runCommand struct {
	Name     string         `arg:"" optional:"" default:"ibcm0" help:"Name of the interface (${default})."`
	Device   string         `required:"" placeholder:"DEV" help:"An Ethernet interface or local IP address (embedded engine), or an RDMA port such as mlx5_0:1."`
	Addr     []netip.Prefix `placeholder:"CIDR" help:"Address for the interface; also brings it up. Repeatable."`
	MTU      ipMTU          `placeholder:"N" help:"IP MTU (65520; in datagram mode, what one datagram holds)."`
	Keep     bool           `help:"Leave the interface, with its addresses and routes, at exit."`
	Neighbor []neighbor     `placeholder:"IP=ADDRESS" help:"A peer that broadcasts do not reach, as behind a router, by the address that its status shows. Repeatable."`
	Tuning   tuning         `embed:""`

	Peer         []string `group:"Embedded engine" placeholder:"HOST" help:"Send this host a copy of all broadcasts, where the network carries no multicast. Repeatable; the host's own address is ignored."`
	NoUDPOffload bool     `group:"Embedded engine" help:"Do without UDP GSO and GRO, for a NIC whose segmentation breaks RoCE's checksum."`

	GIDIndex *gidIndex        `group:"Cards" placeholder:"N" help:"Entry of the port's GID table (the RoCEv2 one of its primary address)."`
	CM       datapath.Carrier `group:"Cards" default:"auto" placeholder:"CARRIER" help:"How connections are managed: qp1 (umad, on a card), in-band, or auto (the default) for qp1 if it is free."`

	Pathd        portGID `group:"InfiniBand" placeholder:"GID" help:"Ask the path cache service on this port before the subnet administrator."`
	PathdKeyFile string  `group:"InfiniBand" placeholder:"FILE" help:"File with that service's key, if it has one."`
}

func (r *runCommand) Validate() error {
	if r.PathdKeyFile != "" && r.Pathd == (portGID{}) {
		return errors.New("--pathd-key-file is the key of a path cache service: name that with --pathd GID")
	}
	return nil
}

func (*runCommand) Help() string {
	return `It logs "ready" once the interface works, and removes it on SIGINT or SIGTERM. On InfiniBand
it works from when it logs "carrier".

Examples:

	ipoibd run --device eth0 --addr 198.51.100.1/24
	ipoibd run --device eth0 --addr 198.51.100.1/24 --peer 192.0.2.1 --peer 192.0.2.2
	ipoibd run storage --device mlx5_0:1 --pkey 0x8001 --srq-memory 1GiB --keep`
}

func (r *runCommand) config() daemon.Config {
	peers := slices.DeleteFunc(slices.Clone(r.Peer), func(s string) bool { return s == "" }) // as after a last comma
	ifc := r.Tuning.config()
	for _, n := range r.Neighbor {
		if ifc.Neighbors == nil {
			ifc.Neighbors = map[netip.Addr]arp.Address{}
		}
		ifc.Neighbors[n.ip] = n.address
	}
	return daemon.Config{
		Name: r.Name, Addrs: r.Addr, MTU: int(r.MTU), Keep: r.Keep,
		Device: r.Device, GIDIndex: (*int)(r.GIDIndex), Peers: peers, NoOffload: r.NoUDPOffload, CM: r.CM,
		Pathd: verbs.GID(r.Pathd), PathdKeyFile: r.PathdKeyFile,
		Interface: ifc,
	}
}

func (r *runCommand) Run(ctx context.Context) error {
	signal.Ignore(syscall.SIGPIPE) // the link outlives the log's reader
	log := newLogQueue(os.Stderr)
	defer log.close()
	c := r.config()
	c.Log = slog.New(slog.NewTextHandler(log, nil))
	d, err := daemon.Start(c)
	if err != nil {
		return err
	}
	return d.Run(ctx)
}
