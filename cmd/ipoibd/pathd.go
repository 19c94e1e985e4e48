package main

import (
	"context"
	"fmt"

	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/app/pathquery"
)

type pathdCommand struct {
	Device string `short:"d" aliases:"ib-dev" placeholder:"DEV" predictor:"device" help:"The port to serve on, like mlx5_0:1 (the first active InfiniBand port)."`
	Port   ibPort `embed:""`
	// A pointer, so that an empty name is not taken for the wish to have no key.
	KeyFile *string  `placeholder:"FILE" predictor:"file" help:"File with the key that hosts need to subscribe: 64 bits in hex (no key)."`
	Log     logFlags `embed:""`
}

func (*pathdCommand) Help() string {
	return `One serves a subnet. It needs libibumad and the right to open the port's umad device. It logs "ready" with its GID, which hosts give to run --pathd, and ends on SIGINT or SIGTERM.

Examples:

	(umask 077; openssl rand -hex 8 >/etc/ipoibd.key)
	ipoibd pathd --device mlx5_0:1 --key-file /etc/ipoibd.key`
}

func (c *pathdCommand) Validate() error { return c.Port.addTo(&c.Device) }

func (c *pathdCommand) Run(ctx context.Context) (err error) {
	var key pathd.Key
	if c.KeyFile != nil {
		if key, err = pathd.ReadKey(*c.KeyFile); err != nil {
			return fmt.Errorf("--key-file: %w", err)
		}
	}
	log := newLogger(c.Log)
	defer log.close()
	return pathquery.Serve(ctx, c.Device, key, log.Logger)
}
