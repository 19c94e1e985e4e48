package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/rivo/uniseg"
	"golang.org/x/term"
)

// watchInterval is a time, or seconds, as for watch(1).
type watchInterval time.Duration

const minInterval = 100 * time.Millisecond

func (w *watchInterval) UnmarshalText(text []byte) error {
	s := strings.ToLower(strings.Join(strings.Fields(string(text)), ""))
	if _, err := strconv.ParseFloat(s, 64); err == nil {
		s += "s"
	}
	d, err := time.ParseDuration(s)
	if err != nil || d < minInterval {
		return fmt.Errorf("%q is not a time of %v or more, like 2s", text, minInterval)
	}
	*w = watchInterval(d)
	return nil
}

// samples asks again and again, on a goroutine of its own, since a stopped daemon takes seconds to give up on.
func (c *statusCommand) samples(ctx context.Context) <-chan jsonReport {
	out := make(chan jsonReport)
	go func() {
		for tick := time.Tick(cmp.Or(time.Duration(c.Interval), time.Second)); ; <-tick {
			report, err := c.query()
			sample := jsonReport{Time: time.Now(), Report: report}
			if err != nil {
				sample.Error = err.Error()
			}
			select {
			case out <- sample:
			case <-ctx.Done():
				return
			}
		}
	}()
	return out
}

func (c *statusCommand) watch(ctx context.Context) error {
	samples := c.samples(ctx)
	if !c.JSON && term.IsTerminal(int(os.Stdout.Fd())) && os.Getenv("TERM") != "dumb" {
		return watchOnScreen(ctx, samples)
	}
	var last jsonReport
	for {
		var err error
		select {
		case <-ctx.Done():
			return nil
		case sample := <-samples:
			if c.JSON {
				err = printJSON(os.Stdout, sample, "")
			} else {
				_, err = fmt.Println(watchFrame(last, sample, 0))
			}
			last = sample
		}
		if err != nil {
			return err
		}
	}
}

// What xterm and its heirs obey.
const (
	enterScreen = "\x1b[?1049h"
	leaveScreen = "\x1b[?1049l"
	cursorHome  = "\x1b[H"
	clearLine   = "\x1b[K"
	clearBelow  = "\x1b[J"
)

// watchOnScreen draws on the terminal's second screen, and changes none of its modes.
func watchOnScreen(ctx context.Context, samples <-chan jsonReport) error {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGWINCH, syscall.SIGTSTP, syscall.SIGCONT, syscall.SIGQUIT, syscall.SIGHUP)
	defer signal.Stop(signals)
	fmt.Print(enterScreen)
	defer fmt.Print(leaveScreen)

	var before, last jsonReport
	for suspended := false; ; {
		select {
		case <-ctx.Done():
			return nil
		case sample := <-samples:
			before, last = last, sample
		case s := <-signals:
			switch s {
			case syscall.SIGWINCH:
			case syscall.SIGTSTP:
				suspended = true
				fmt.Print(leaveScreen)
				_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP) // Go cannot hand SIGTSTP back to the kernel
			case syscall.SIGCONT:
				if suspended {
					fmt.Print(enterScreen)
				}
				suspended = false
			default:
				return nil
			}
		}
		if suspended || last.Time.IsZero() {
			continue
		}
		width, height, _ := term.GetSize(int(os.Stdout.Fd()))
		width, height = cmp.Or(width, 80), cmp.Or(height, 24) // a serial line has no size
		if _, err := io.WriteString(os.Stdout, fitScreen(watchFrame(before, last, height), width, height)); err != nil {
			return err
		}
	}
}

// fitScreen returns what draws the top left of a frame over the last one.
func fitScreen(frame string, width, height int) string {
	lines := strings.Split(strings.TrimSuffix(frame, "\n"), "\n")
	if len(lines) > height {
		lines = append(lines[:height-1], "(more below: name an interface, or enlarge the window)")
	}
	for n, line := range lines {
		// The last column stays empty, since clearing the rest of a full line would take it.
		for letters, used := uniseg.NewGraphemes(line), 0; letters.Next(); {
			if used += letters.Width(); used >= width {
				end, _ := letters.Positions()
				lines[n] = line[:end]
				break
			}
		}
	}
	return cursorHome + strings.Join(lines, clearLine+"\n") + clearBelow
}
