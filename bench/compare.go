package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/bench/internal/compare"
	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/report"
	"github.com/ipoibd/ipoibd/internal/app/arg"
	"github.com/ipoibd/ipoibd/internal/app/host"
)

type compareCommand struct {
	Measures   []string `placeholder:"LIST" help:"flow, flows, request, udp (these are the default); busy, workers, pinned-send, pinned-receive, loss, bottleneck, delay, wan, share, incast, ping, freeze, memory; or all."`
	Paths      []string `placeholder:"LIST" help:"underlay, vxlan, taps, socat, wireguard, connected, mtu1500, datagram, vxlan-inside, workers1, workers2, workers4; or all (each measure's own)."`
	Rounds     string   `placeholder:"N" help:"Turns of each path, 1 to 100 (3)."`
	Duration   string   `short:"D" aliases:"seconds" placeholder:"D" help:"Whole seconds for which a rate is measured, 1 to 60 (each measure's own)."`
	Congestion string   `placeholder:"NAME" help:"TCP congestion control, such as cubic (the kernel's default)."`
	Check      bool     `help:"Exit with 1 if ipoibd misses one of the project's targets."`

	Flags      []string `arg:"" optional:"" name:"run-flags" help:"After --: more flags for \"ipoibd run\" on all of its paths but other."`
	Other      string   `group:"Before and after" placeholder:"FILE" help:"Another ipoibd, as one more path."`
	OtherFlags string   `group:"Before and after" placeholder:"FLAGS" help:"Its flags for \"run\", like --other-flags='--path-mtu 2048'. Without --other, it is this ipoibd."`

	Output outputFlags `embed:"" group:"Output"`
	From   string      `group:"Output" placeholder:"FILE" help:"Measure nothing, and show a result that --json saved."`
}

func (*compareCommand) Help() string {
	return `It joins hosts that it makes in network namespaces by each path in turn, and so needs root or user namespaces. It uses iperf3, sockperf, socat and wireguard-go, and leaves out what needs one that is missing.

A LIST is names between commas. The default run takes about four minutes, and wants an idle machine. Ctrl-C keeps the trials that are finished.

Examples:

	ipoibd bench compare --json compare.json --html compare.html
	ipoibd bench compare --measures workers --check
	ipoibd bench compare --measures loss,wan --rounds 1
	ipoibd bench compare --measures flow --paths connected --other old/ipoibd --rounds 9
	ipoibd bench compare --paths socat,connected -- --path-mtu 2048`
}

func (c *compareCommand) plan() (*compare.Plan, error) {
	p := &compare.Plan{
		Measures: c.Measures, Paths: c.Paths, Congestion: strings.ToLower(c.Congestion),
		Flags: c.Flags, Other: c.Other, OtherFlags: strings.Fields(c.OtherFlags),
	}
	if len(c.Flags) > 0 && !strings.HasPrefix(c.Flags[0], "-") {
		return nil, fmt.Errorf("%q is not a flag for ipoibd run; the names of a list go between commas", c.Flags[0])
	}
	var err error
	if p.Rounds, err = arg.Between[int](1, 100)(cmp.Or(c.Rounds, "3")); err != nil {
		return nil, fmt.Errorf("--rounds: %w", err)
	}
	if c.Duration != "" {
		seconds, err := arg.Between[int](1, 60)(strings.TrimSuffix(arg.Squeeze(c.Duration), "s"))
		if err != nil {
			return nil, fmt.Errorf("--duration is in whole seconds, and %w", err)
		}
		p.Load = time.Duration(seconds) * time.Second
	}
	if c.Other != "" {
		// A bare name is a file here, as for every other flag, and not a program on the PATH.
		if p.Other, err = filepath.Abs(c.Other); err == nil {
			_, err = exec.LookPath(p.Other)
		}
		if err != nil {
			return nil, fmt.Errorf("--other is to be an ipoibd that can be run: %w", err)
		}
	}
	return p, p.Check()
}

func (c *compareCommand) Validate() error {
	if c.From != "" && len(c.Measures)+len(c.Paths)+len(c.Flags)+len(c.Rounds+c.Duration+c.Congestion+c.Other+c.OtherFlags) > 0 {
		return errors.New("--from measures nothing: give it only --json, --csv, --html, --plots or --check")
	}
	_, err := c.plan()
	return err
}

func (c *compareCommand) Run(ctx context.Context, parsed *kong.Context) error {
	// Ctrl-C ends the rest of a pipeline first, and the files are still to be written.
	signal.Ignore(unix.SIGPIPE)
	if c.From != "" {
		result, err := redraw(&c.Output, report.Comparison, c.From)
		return cmp.Or(err, c.verdict(result))
	}
	if !host.Privileged() {
		return host.RerunInUserNamespace(ctx)
	}
	p, err := c.plan()
	if err == nil {
		p.Binary, err = os.Executable()
	}
	if err := cmp.Or(err, c.Output.check("")); err != nil {
		return err
	}
	warnings, err := p.Prepare(ctx)
	if ctx.Err() != nil {
		return errors.New("interrupted before the first trial")
	}
	for _, w := range warnings {
		fmt.Fprintln(os.Stderr, w)
	}
	if err != nil {
		return err
	}

	trials, estimate := p.Size()
	bar := newProgress("Trials", trials, estimate)
	result := p.Run(ctx, bar.step)
	bar.close()
	result.Program, result.Args = parsed.Model.Vars()["version"], parsed.Args
	if result.Finished < trials {
		err = fmt.Errorf("interrupted after %d of %d trials", result.Finished, trials)
	} else if failed := result.Failed(); failed > 0 {
		err = fmt.Errorf("%d of %d trials failed: the result says why", failed, trials)
	}
	if result.Finished == 0 {
		return err
	}
	return errors.Join(cmp.Or(err, c.verdict(result)), save(&c.Output, report.Comparison, result))
}

func (c *compareCommand) verdict(r record.Comparison) error {
	missed := slices.DeleteFunc(slices.Clone(r.Targets), func(t record.Target) bool { return t.Met })
	switch {
	case c.Check && len(r.Targets) == 0:
		return errors.New("--check found no target among these measures and paths")
	case c.Check && len(missed) > 0:
		return fmt.Errorf("%d of %d targets were missed", len(missed), len(r.Targets))
	}
	return nil
}
