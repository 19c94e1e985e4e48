package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"time"

	"github.com/alecthomas/kong"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/bench/internal/pair"
	"github.com/ipoibd/ipoibd/bench/internal/plan"
	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/report"
	"github.com/ipoibd/ipoibd/bench/internal/rig"
	"github.com/ipoibd/ipoibd/bench/internal/sweep"
	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/app/host"
)

type rnrCommand struct {
	Host      string        `arg:"" optional:"" help:"With --device: the host that waits there, and will receive."`
	Sweep     plan.Flags    `embed:""`
	TimeLimit time.Duration `default:"1h" placeholder:"D" help:"Refuse a sweep that would take longer (${default})."`
	Port      portFlags     `embed:"" group:"Two hosts"`
	Output    outputFlags   `embed:"" group:"Output"`
	Pcap      string        `group:"Output" placeholder:"FILE" help:"Capture all but RC's data on the receiver's link. This turns UDP offloads off."`
	From      string        `group:"Output" placeholder:"FILE" help:"Measure nothing, and show a result that --json saved."`
}

func (*rnrCommand) Help() string {
	return `It runs the kernel's TCP and UDP through ipoibd, between hosts that it makes in network namespaces, and so needs root or user namespaces. With --device it sends bare messages between two real hosts instead, and is started on both, as perftest is.

A LIST is values between commas, and the sweep is every combination. With no list it runs a telling set in about a minute. Ctrl-C keeps the rows that are finished. The report ends with advice: for each load, the least memory and the lowest timers that drew no RNR NAK, as flags for run.

Examples:

	ipoibd bench rnr --html rnr.html
	ipoibd bench rnr --senders 4,32 --stall 20ms,200ms --profile kernel,credits,smallest
	ipoibd bench rnr --srq-policy fixed --srq-size 64 --rnr-timer 1ms,20ms --rnr-retry 0,6,forever
	ipoibd bench rnr -d mlx5_0                      # on the receiver, node2
	ipoibd bench rnr -d mlx5_0 node2                # on the sender: credits beside fixed queues
	ipoibd bench rnr -d mlx5_0 node2 -r 256,4096    # or fixed queues of these sizes`
}

// hosts is where a sweep runs: the rig, or a pair of real hosts.
type hosts interface {
	Machines() (sender, receiver record.Machine)
	Check(record.Case) error
	Run(context.Context, record.Case) (record.Trial, error)
}

func (c *rnrCommand) level() record.Level {
	if c.Port.Device != "" {
		return record.Verbs
	}
	return record.IP
}

func (c *rnrCommand) Validate() error {
	switch twoHosts := c.level() == record.Verbs; {
	case c.From != "" && (twoHosts || c.Pcap != "" || c.Sweep.Given()):
		return errors.New("--from measures nothing: give it only --json, --csv, --html or --plots")
	case !twoHosts && c.Host != "":
		return fmt.Errorf("%q is taken for a host to send to, which needs --device; the values of a list go between commas", c.Host)
	case twoHosts && c.Pcap != "":
		return errors.New("--pcap is for the hosts that the harness makes: between real ones, use tcpdump or ibdump")
	}
	_, err := c.Sweep.Cases(c.level())
	return errors.Join(err, c.Port.check())
}

func (c *rnrCommand) Run(ctx context.Context, parsed *kong.Context) error {
	// Ctrl-C ends the rest of a pipeline first, and the files are still to be written.
	signal.Ignore(unix.SIGPIPE)
	switch {
	case c.From != "":
		_, err := redraw(&c.Output, report.Sweep, c.From)
		return err
	case c.level() == record.Verbs && c.Host == "":
		if c.Sweep.Given() || c.Output != (outputFlags{}) {
			// perftest wants the same flags on both hosts, so people will give them.
			fmt.Fprintln(os.Stderr, "This host receives. The sender's flags decide the sweep, and it writes the results.")
		}
		return pair.Serve(ctx, c.Port.config(), os.Stdout)
	case c.level() == record.IP && !host.Privileged():
		return host.RerunInUserNamespace(ctx)
	}

	cases, _ := c.Sweep.Cases(c.level()) // Validate has seen the error
	room, err := c.room()
	if err != nil {
		return err
	}
	if err := plan.Fit(cases, c.level(), room); err != nil {
		return err
	}
	result := record.Result{
		Version: record.Version, Level: c.level(), Started: time.Now().UTC().Truncate(time.Second),
		Program: parsed.Model.Vars()["version"], Args: parsed.Args,
	}
	return c.withHosts(ctx, func(h hosts) error {
		cases, err := c.possible(ctx, h, cases)
		if err != nil {
			return err
		}
		if err := c.Output.check(c.Pcap); err != nil {
			return err
		}
		result.Sender, result.Receiver = h.Machines()
		result.Planned = len(cases)
		err = c.withCapture(h.Run, func(run sweep.Runner) (err error) {
			bar := newProgress("Cases", len(cases), plan.Time(cases).Duration())
			defer bar.close()
			result.Rows, err = sweep.Run(ctx, cases, bar.around(run, cases))
			return err
		})
		if ctx.Err() != nil {
			err = fmt.Errorf("interrupted after %d of %d cases", len(result.Rows), len(cases))
		}
		if len(result.Rows) == 0 {
			return err
		}
		return errors.Join(err, save(&c.Output, report.Sweep, result))
	})
}

// possible refuses cases that the hosts cannot run. It leaves out those of credits that nobody asked for, if the receiver has none.
func (c *rnrCommand) possible(ctx context.Context, h hosts, cases []record.Case) ([]record.Case, error) {
	var kept []record.Case
	for _, each := range cases {
		if ctx.Err() != nil {
			return nil, errors.New("interrupted before the first case")
		}
		switch err := h.Check(each); {
		case err == nil:
			kept = append(kept, each)
		case !errors.Is(err, pair.ErrNoCredits) || c.Sweep.NamesPolicy():
			return nil, err
		}
	}
	if len(kept) < len(cases) {
		fmt.Fprintf(os.Stderr, "The profile credits is left out, since %v.\n", pair.ErrNoCredits)
	}
	return kept, nil
}

func (c *rnrCommand) withHosts(ctx context.Context, f func(hosts) error) error {
	if c.level() == record.IP {
		return f(rig.Rig{})
	}
	client, err := pair.Dial(ctx, c.Port.config(), c.Host)
	if err != nil {
		return err
	}
	return errors.Join(f(client), client.Close())
}

// withCapture gives f a rig that captures in place of run, if that is asked for.
// It empties the file, so it follows all that can refuse the sweep.
func (c *rnrCommand) withCapture(run sweep.Runner, f func(sweep.Runner) error) error {
	if c.Pcap == "" {
		return f(run)
	}
	return create(c.Pcap, func(file *os.File) error {
		capture, err := rig.NewCapture(file)
		if err != nil {
			return err
		}
		return f(rig.Rig{Capture: capture}.Run)
	})
}

func (c *rnrCommand) room() (plan.Room, error) {
	var files unix.Rlimit
	memory, err := testbed.AvailableMemory()
	err = errors.Join(err, unix.Getrlimit(unix.RLIMIT_NOFILE, &files))
	return plan.Room{Time: c.TimeLimit, Memory: memory, Files: files.Cur}, err
}
