// Command ipoibd carries IP over InfiniBand in connected mode.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/alecthomas/kong"
	"github.com/coreos/go-systemd/v22/journal"

	"github.com/ipoibd/ipoibd/bench"
	"github.com/ipoibd/ipoibd/internal/app/conffile"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
)

type commands struct {
	Version kong.VersionFlag `short:"V" help:"Print the version."`

	Run    runCommand    `cmd:"" help:"Run interfaces in the foreground."`
	Check  checkCommand  `cmd:"" help:"Print the settings that a config file means."`
	Status statusCommand `cmd:"" help:"Show the interfaces of this network namespace."`
	Doctor doctorCommand `cmd:"" help:"Show what would stop it from running here or reaching a peer, and the cure."`
	Path   pathCommand   `cmd:"" help:"Ask an InfiniBand subnet for the path to a port."`
	Pathd  pathdCommand  `cmd:"" help:"Run the path cache service of an InfiniBand subnet."`
	Demo   demoCommand   `cmd:"" help:"Run two hosts on this machine, with TCP between them."`
	Bench  bench.Command `cmd:"" help:"Benchmarks."`
	Man    manCommand    `cmd:"" hidden:"" help:"Print the manual page."`
}

const description = `IP over InfiniBand in connected mode, on RDMA cards or on any Ethernet.

Examples:

	ipoibd demo
	ipoibd run --device eth0 --addr 198.51.100.1/24
	ipoibd status`

// Exit statuses.
const (
	exitFailure = 1
	exitUsage   = 2
	exitConfig  = 78 // sysexits.h; it tells a service manager that starting again will not help
)

func version() string {
	info, _ := debug.ReadBuildInfo()
	return fmt.Sprintf("ipoibd %s (%s)", info.Main.Version, info.GoVersion)
}

// newParser returns a parser that fills in the flags of a struct.
func newParser[T any](flags *T) *kong.Kong {
	return kong.Must(flags, append(valueReaders(),
		kong.Name("ipoibd"), kong.Description(description), kong.Vars{
			"version": version(), "rnr_timer": daemon.DefaultRNRTimer.Duration().String(),
			"rnr_retry": fmt.Sprint(daemon.DefaultRNRRetry), "retry": fmt.Sprint(daemon.DefaultRetry),
		},
		kong.ConfigureHelp(kong.HelpOptions{WrapUpperBound: 110}))...)
}

func main() {
	parser := newParser(&commands{})
	completeIfAsked(parser)
	parsed, err := parser.Parse(usualWords(parser.Model, os.Args[1:]))
	if err != nil {
		exit(exitUsage, fmt.Errorf("%w (see --help)", err))
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal kills
	parsed.BindTo(ctx, (*context.Context)(nil))
	err = parsed.Run()
	if rerun, ok := errors.AsType[*exec.ExitError](err); ok && rerun.Exited() {
		os.Exit(rerun.ExitCode())
	}
	if _, bad := errors.AsType[*conffile.Error](err); bad && parsed.Selected().Name == "run" {
		exit(exitConfig, err)
	}
	if err != nil {
		exit(exitFailure, err)
	}
}

func exit(status int, err error) {
	var priority string
	if is, _ := journal.StderrIsJournalStream(); is {
		priority = priorities["ERROR"]
	}
	fmt.Fprintln(os.Stderr, priority+"ipoibd:", err)
	os.Exit(status)
}
