package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/ipoibd/ipoibd/internal/app/conffile"
)

type runCommand struct {
	interfaceFlags
	Port   ibPort      `group:"Cards" embed:""`
	Config string      `group:"The daemon" placeholder:"FILE" predictor:"file" help:"Run the interfaces of this TOML file, and read it again on SIGHUP."`
	Daemon daemonFlags `group:"The daemon" embed:""`

	given []*kong.Value // on the command line
}

func (*runCommand) Help() string {
	return `It needs --device, or --config. It logs "ready" once an interface works, and removes it on SIGINT or SIGTERM.
On InfiniBand it works from when it logs "carrier". While its device is missing, the interface waits and says why.

Examples:

	ipoibd run --device eth0 --addr 198.51.100.1/24
	ipoibd run --device eth0 --addr 198.51.100.1/24 --peer 192.0.2.1 --peer 192.0.2.2
	ipoibd run storage --device mlx5_0:1 --pkey 0x8001 --srq-memory 1GiB --keep
	ipoibd run --config /etc/ipoibd/ipoibd.toml`
}

func (r *runCommand) Validate(parsed *kong.Context) error {
	if err := checkNamePlace(parsed); err != nil {
		return err
	}
	if r.Config == "" {
		return cmp.Or(r.validate(), r.Port.addTo(&r.Device))
	}
	if r.Port.IBPort != 0 {
		return errors.New("--ib-port cannot go with --config: write the port in the file's device, like mlx5_0:1")
	}
	for _, step := range parsed.Path {
		if step.Flag != nil {
			r.given = append(r.given, step.Flag.Value)
		} else if step.Positional != nil {
			r.given = append(r.given, step.Positional)
		}
	}
	ofInterface := keysOf(&interfaceFlags{})
	if at := slices.IndexFunc(r.given, func(v *kong.Value) bool { return ofInterface.find(v.Name) != nil }); at >= 0 {
		return fmt.Errorf("%s cannot go with --config: set %s in an [[interface]] table of the file", r.given[at].ShortSummary(), r.given[at].Name)
	}
	return nil
}

// load returns the settings as they are now. The daemon's flags win over the file's keys.
func (r *runCommand) load() (*settings, error) {
	if r.Config == "" {
		return &settings{daemon: r.Daemon, interfaces: []interfaceFlags{r.interfaceFlags}}, nil
	}
	file, err := conffile.Read(r.Config)
	if err != nil {
		return nil, err
	}
	s, err := interpret(file)
	if err != nil {
		return nil, err
	}
	s.file = file
	ofDaemon := keysOf(&s.daemon)
	for _, flag := range r.given {
		if key := ofDaemon.find(flag.Name); key != nil {
			key.Apply(flag.Target)
		}
	}
	return s, nil
}

func (r *runCommand) Run(ctx context.Context) error {
	signal.Ignore(syscall.SIGPIPE) // the link outlives the log's reader
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)

	s, err := r.load()
	if err != nil {
		return err
	}
	log := newLogger(s.daemon.Log)
	defer log.close()
	return serve(ctx, s, log, hangups, func(running *service) {
		if r.Config == "" {
			log.Info("SIGHUP changes nothing, as there is no --config to read again")
		} else if err := running.reload(r.load); err != nil {
			log.Error("not reloaded", "reason", err)
		} else {
			log.Info("reloaded", "file", r.Config)
		}
	})
}
