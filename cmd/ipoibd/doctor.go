package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/app/doctor"
	"github.com/ipoibd/ipoibd/verbs"
)

type doctorCommand struct {
	Device  string     `arg:"" optional:"" name:"dev" predictor:"device" help:"What you would give to run --device, or an interface that runs (every RDMA port, and every interface but loopback; with --peer, the one that leads there)."`
	Flagged string     `name:"device" short:"d" aliases:"ib-dev" placeholder:"DEV" predictor:"device" help:"Another way to give the device."`
	Port    ibPort     `embed:""`
	Config  string     `placeholder:"FILE" predictor:"file" help:"Check what run --config would make of this file, in the place of a device."`
	Peer    *peerHost  `placeholder:"HOST" help:"Test the path to this host: its name or its address on the network beneath, or on InfiniBand its GID."`
	PKey    verbs.PKey `name:"pkey" placeholder:"KEY" help:"Partition in which to test it (those that run here or are in the file, or else 0xffff)."`
}

func (*doctorCommand) Help() string {
	return `It changes nothing, and without --peer it sends nothing. Run it as root, or as the user that will run the daemon.
It works beside a running daemon, and without a file it assumes run's default settings.

FAIL marks what stops run or keeps it from the peer, and warn what makes it work less well or could not be tested.
It exits with 1 for a FAIL, unless it was given nothing to check and one device is fit. It ends within 15 seconds.

Examples:

	ipoibd doctor
	ipoibd doctor mlx5_0:1
	ipoibd doctor eth0 --peer 192.0.2.2
	ipoibd doctor --config /etc/ipoibd/ipoibd.toml`
}

// peerHost is one other host: a name, an IP address or a GID.
type peerHost string

func (h *peerHost) UnmarshalText(text []byte) error {
	name := strings.TrimSpace(string(text))
	var gid portGID
	if gid.UnmarshalText(text) == nil {
		name = verbs.GID(gid).Addr().String()
	}
	if *h != "" || strings.Contains(name, ",") {
		return errors.New("the doctor tests one host at a time: name one")
	}
	*h = peerHost(name)
	if err := daemon.CheckPeer(name); err != nil {
		return errors.New(strings.TrimPrefix(err.Error(), "--peer "))
	}
	return nil
}

func (c *doctorCommand) Validate() error {
	if c.Device != "" && c.Flagged != "" {
		return fmt.Errorf("stray word %q beside --device: give the device once, and a host with --peer", c.Device)
	}
	c.Device, c.Flagged = cmp.Or(c.Device, c.Flagged), ""
	switch {
	case c.Config != "" && c.Device != "":
		return fmt.Errorf("%s cannot go with --config, whose file names the devices: leave out one", c.Device)
	case c.PKey != 0 && c.Peer == nil:
		return errors.New("--pkey is the partition in which to test a host: name that with --peer")
	}
	return c.Port.addTo(&c.Device)
}

func (c *doctorCommand) Run(ctx context.Context) error {
	r := doctor.Request{Device: c.Device, File: c.Config, PKey: c.PKey}
	if c.Peer != nil {
		r.Peer = string(*c.Peer)
	}
	if c.Config != "" {
		s, err := readSettings(c.Config)
		if err != nil {
			return err
		}
		r.Configs = s.configs()
	}
	report, err := doctor.Examine(ctx, r)
	if err != nil {
		return err
	}
	_, err = fmt.Print(report)
	return errors.Join(err, report.Err())
}
