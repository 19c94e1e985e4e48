package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/control"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

type statusCommand struct {
	Name string `arg:"" optional:"" help:"Show this interface alone."`
	JSON bool   `help:"Print JSON."`
}

func (*statusCommand) Help() string {
	return `It exits with 1 if there is nothing to show.

Examples:

	ipoibd status
	ipoibd status ibcm0 --json | jq '.interfaces[0].srq'`
}

func (c *statusCommand) Run() error {
	report, err := control.Query()
	var others []string
	report.Interfaces = slices.DeleteFunc(report.Interfaces, func(s datapath.Status) bool {
		others = append(others, s.Name)
		return c.Name != "" && s.Name != c.Name
	})
	switch {
	case err != nil || len(report.Interfaces) > 0:
	case len(others) > 0:
		err = fmt.Errorf("no daemon here runs %q: ask for %s", c.Name, strings.Join(others, " or "))
	default:
		err = errors.New("no daemon runs in this network namespace: start one with `ipoibd run`")
	}

	if c.JSON {
		out := json.NewEncoder(os.Stdout)
		out.SetIndent("", "  ")
		return errors.Join(err, out.Encode(report))
	}
	for _, s := range report.Interfaces {
		err = errors.Join(err, printStatus(os.Stdout, s))
	}
	return err
}

func printStatus(out io.Writer, s datapath.Status) error {
	var text strings.Builder
	line := func(label, value string) { fmt.Fprintf(&text, "    %-14s %s\n", label+":", plain(value)) }
	size := func(n int64) string { return units.BytesSize(float64(n)) }

	state, engine := "Active", "libibverbs"
	if !s.Carrier {
		state = strings.TrimSuffix("Down: "+s.CarrierReason, ": ")
	}
	if s.Provider == verbs.Soft {
		engine = "embedded RoCEv2 engine"
	}
	fmt.Fprintf(&text, "Interface '%s'\n", plain(s.Name))
	line("State", state)
	line("Device", fmt.Sprintf("%s (%s)", s.Device, engine))
	line("Mode", fmt.Sprintf("%s, MTU %d (datagrams %d)", s.Mode, s.MTU, s.DatagramMTU))
	line("MAC", s.MAC.String())
	line("Address", s.Address.String())
	line("GID", fmt.Sprintf("%v, QPN %v, P_Key %v", s.GID, s.QPN, s.PKey))
	if n := s.Subnet; n != nil {
		line("Subnet", fmt.Sprintf("LID %d, SM LID %d, P_Key %v, Q_Key %#x", n.LID, n.SMLID, n.PKey, n.QKey))
		line("SA", describeSA(n))
		if n.Pathd != (verbs.GID{}) {
			line("pathd", fmt.Sprintf("%v: %s", n.Pathd, cmp.Or(n.PathdError, "in use")))
		}
	}
	if s.Mode == datapath.Connected {
		q, r, c := s.SRQ, s.Retries, s.Counters
		line("CM", describeCM(s))
		line("SRQ", fmt.Sprintf("%s: %d posted, target %d, floor %d; %s of %s", q.Policy, q.Posted, q.Target, q.Floor, size(q.MemoryBytes), size(q.MemoryLimitBytes)))
		if s.SRQError != "" {
			line("SRQ error", s.SRQError)
		}
		line("TCP windows", fmt.Sprintf("%s open, %s uncovered; flows %d", size(q.OpenWindowBytes), size(q.UncoveredBytes), q.Flows))
		if q.Policy == srq.Clamp {
			line("Clamp", fmt.Sprintf("%d flows held back, %s in excess", q.ClampedFlows, size(q.ExcessBytes)))
		}
		line("RNR", fmt.Sprintf("timer %v, retry %d", verbs.RNRTimerFromCode(r.RNRTimer), r.RNRRetry))
		line("ACK", fmt.Sprintf("timeout %v, retry %d", r.AckTimeout, r.Retry))
		scope := ""
		if s.PortCounters {
			scope = " (the whole port's)"
		}
		line("RNR NAKs", fmt.Sprintf("%s sent, %s received%s", count(c.RNRNaksSent), count(c.RNRNaksReceived), scope))
		line("Retransmits", count(c.Retransmits)+scope)
		line("QP failures", fmt.Sprintf("%d %v, %d %v; reconnects %d", c.RNRRetryExceeded, verbs.RNRRetryExceeded, c.RetryExceeded, verbs.RetryExceeded, c.Reconnects))
	}
	line("Drops", describeDrops(s.Drops))
	line("Peers", strconv.Itoa(len(s.Peers)))

	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if len(s.Peers) > 0 {
		text.WriteString("        MAC\tGID\tQPN\tTRANSPORT\tSTATE\tPATH MTU\tMTU\tLAST ERROR\n")
	}
	for _, p := range s.Peers {
		fmt.Fprintf(&text, "        %v\t%v\t%v\t%s\t%s\t%d\t%d\t%s\n", p.MAC, p.GID, p.QPN, plain(p.Transport), plain(p.State), p.PathMTU, p.MTU, plain(cmp.Or(p.LastError, "-")))
	}
	_, err := io.WriteString(table, text.String())
	return errors.Join(err, table.Flush())
}

// plain keeps a daemon's text from breaking the layout, or from steering the terminal.
func plain[T ~string](text T) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, string(text))
}

func describeCM(s datapath.Status) string {
	switch {
	case s.CM == datapath.InBand:
		return "in-band: ipoibd peers get RC, kernel peers get datagrams"
	case s.Provider == verbs.Soft:
		return "QP 1: all peers can get RC"
	}
	return "QP 1, through umad: kernel peers can get RC too"
}

func describeSA(n *datapath.SubnetStatus) string {
	text := fmt.Sprintf("%d paths, %d groups; %d path queries, %d timeouts, %d notices, %d reregistrations",
		n.Paths, n.Groups, n.PathQueries, n.Timeouts, n.Notices, n.Reregistrations)
	if !n.SAAnswers {
		return "silent; " + text
	}
	return text
}

func count(n *uint64) string {
	if n == nil {
		return "unknown"
	}
	return strconv.FormatUint(*n, 10)
}

func describeDrops(drops map[string]uint64) string {
	var parts []string
	for _, reason := range slices.Sorted(maps.Keys(drops)) {
		if n := drops[reason]; n > 0 {
			parts = append(parts, fmt.Sprintf("%s %d", reason, n))
		}
	}
	if len(parts) == 0 {
		return "none"
	}
	return strings.Join(parts, ", ")
}
