package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/term"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/control"
)

type statusCommand struct {
	Name     string        `arg:"" optional:"" help:"Show this interface alone."`
	JSON     bool          `help:"Print JSON. With --watch, a line for each report."`
	Watch    bool          `help:"Keep showing it, with rates, until interrupted."`
	Interval watchInterval `placeholder:"D" help:"Time between reports, like 500ms, or seconds (1s). Implies --watch."`
}

func (*statusCommand) Help() string {
	return `It exits with 1 if there is nothing to show. --watch waits for a daemon instead.

Examples:

	ipoibd status
	ipoibd status --watch
	ipoibd status ibcm0 --json | jq '.interfaces[0].srq'`
}

func (c *statusCommand) Run(ctx context.Context) error {
	if c.Watch || c.Interval != 0 {
		return c.watch(ctx)
	}
	report, err := c.query()
	if c.JSON {
		return errors.Join(err, printJSON(os.Stdout, jsonReport{Report: report}, "  "))
	}
	width, _, _ := term.GetSize(int(os.Stdout.Fd())) // 0 for a pipe, whose lines stay whole
	for _, s := range report.Interfaces {
		err = errors.Join(err, printStatus(os.Stdout, s, width))
	}
	return err
}

// query returns what there is to show, and an error if that is nothing or not all.
func (c *statusCommand) query() (control.Report, error) {
	report, err := control.Query()
	var others []string
	report.Interfaces = slices.DeleteFunc(report.Interfaces, func(s datapath.Status) bool {
		others = append(others, plain(s.Name))
		return c.Name != "" && s.Name != string([]rune(strings.TrimSpace(c.Name))) // JSON has no invalid UTF-8
	})
	switch {
	case err != nil:
		err = errors.New(plain(err.Error())) // it may quote a daemon
	case len(report.Interfaces) > 0:
	case len(others) > 0:
		err = fmt.Errorf("no daemon here runs %q: ask for %s", c.Name, strings.Join(others, " or "))
	default:
		err = errors.New("no daemon runs in this network namespace: start one with `ipoibd run`")
	}
	return report, err
}

// jsonReport has a time and an error only with --watch.
type jsonReport struct {
	Time  time.Time `json:"time,omitzero"`
	Error string    `json:"error,omitempty"`
	control.Report
}

// rawControls are the characters that JSON leaves as they are, and a terminal obeys.
var rawControls = regexp.MustCompile(`[\x7f-\x{9f}\x{202a}-\x{202e}\x{2066}-\x{2069}]`)

func printJSON(out io.Writer, r jsonReport, indent string) error {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(r); err != nil {
		return err
	}
	_, err := io.WriteString(out, rawControls.ReplaceAllStringFunc(text.String(), func(c string) string {
		r, _ := utf8.DecodeRuneInString(c)
		return fmt.Sprintf(`\u%04x`, r)
	}))
	return err
}
