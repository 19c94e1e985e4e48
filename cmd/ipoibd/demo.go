package main

import (
	"context"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/ipoibd/ipoibd/internal/app/demo"
	"github.com/ipoibd/ipoibd/internal/app/host"
)

type demoCommand struct {
	Flows      flowCount     `default:"8" placeholder:"N" help:"TCP connections at the peak, 1 to 256 (${default})."`
	Duration   seconds       `short:"D" default:"6s" placeholder:"D" help:"How long they send, 1s to 10m (${default})."`
	Congestion string        `placeholder:"NAME" help:"Their congestion control, such as cubic (the kernel's default)."`
	Stall      time.Duration `placeholder:"D" help:"Once a second, keep the receiver from delivering for this long, up to 500ms."`
	Tuning     tuning        `embed:""`
}

func (*demoCommand) Help() string {
	return `The hosts are network namespaces that vanish with the command. It needs root, or user namespaces.

Examples:

	ipoibd demo
	ipoibd demo --congestion cubic --stall 50ms
	ipoibd demo --congestion cubic --stall 50ms --srq-policy fixed --srq-size 16`
}

func (d *demoCommand) Validate() error {
	switch {
	case time.Duration(d.Duration) < time.Second || time.Duration(d.Duration) > 10*time.Minute:
		return errors.New("--duration is out of range: use 1s to 10m")
	case d.Stall < 0 || d.Stall > 500*time.Millisecond:
		return errors.New("--stall is out of range: use up to 500ms")
	}
	return nil
}

func (d *demoCommand) Run(ctx context.Context) error {
	if !host.Privileged() {
		return host.RerunInUserNamespace(ctx)
	}
	return demo.Run(ctx, os.Stdout, demo.Config{
		Flows: int(d.Flows), Duration: time.Duration(d.Duration), Congestion: strings.ToLower(d.Congestion), Stall: d.Stall, Interface: d.Tuning.config(),
	})
}
