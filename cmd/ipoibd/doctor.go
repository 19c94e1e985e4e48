package main

import (
	"errors"
	"fmt"

	"github.com/ipoibd/ipoibd/internal/app/doctor"
)

type doctorCommand struct {
	Device string `arg:"" optional:"" name:"dev" predictor:"device" help:"What you would give to run --device (every RDMA port, and every interface but loopback)."`
}

func (*doctorCommand) Help() string {
	return `It changes nothing and sends nothing. Run it as the user that will run the daemon; it assumes run's default settings.

FAIL marks what stops run, and warn what makes it work less well. It exits with 1 if run would not start on the device, or without one, on any.

Examples:

	ipoibd doctor
	ipoibd doctor mlx5_0:1`
}

func (c *doctorCommand) Run() error {
	report, err := doctor.Examine(c.Device)
	if err != nil {
		return err
	}
	_, err = fmt.Print(report)
	return errors.Join(err, report.Err())
}
