package report

import (
	"bufio"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"
)

// legend goes with the tables.
const legend = `Figures are means over the repeats, and counts are for one run on all hosts. "-" is unknown, or did not happen. ` +
	`Latencies are round trips of probes sent beside the load; between two hosts the messages are the probes, from when they are ready until they complete. ` +
	`SRQ size is the fixed count of buffers, or the policy's floor.`

const adviceLead = "The least memory, and then the lowest timers, that drew no RNR NAK in any run, as flags for ipoibd run. " +
	"They hold for the load that was measured. With no NAK the RNR timer never ran: it matters once the load outgrows the queue."

// table writes for a terminal of 120 columns.
func (d document) table(w io.Writer) error {
	out := bufio.NewWriter(w)
	say := func(paragraphs ...string) {
		for _, p := range paragraphs {
			for _, line := range wrap(p, func(s string) bool { return utf8.RuneCountInString(s) <= tableWidth }) {
				_, _ = fmt.Fprintln(out, line) // Flush has the error
			}
		}
	}
	section := func(paragraphs ...string) {
		if len(paragraphs) > 0 {
			_ = out.WriteByte('\n')
			say(paragraphs...)
		}
	}

	say(slices.Concat([]string{d.Title}, d.Machines, []string{d.Run + ": " + d.Command}, d.Warnings)...)
	for _, s := range d.Sections {
		if s.Heading == "" {
			section(s.Lead)
		} else {
			section("== "+s.Heading+" ==", s.Lead)
		}
		for _, b := range s.Blocks {
			_, _ = fmt.Fprintf(out, "\n%s\n", b.text())
		}
		section(s.Notes...)
	}
	if len(d.Sections) > 0 {
		section(d.Legend)
	}
	if len(d.Advice) > 0 {
		section("== Advice ==", adviceLead)
	}
	for _, a := range d.Advice {
		section("For "+a.Load+":", a.Text)
		if len(a.Flags) > 0 {
			_, _ = fmt.Fprintf(out, "    %s\n", strings.Join(a.Flags, " ")) // on one line, to be pasted
		}
	}
	return out.Flush()
}

// text puts settings to the left of their columns, and figures to the right.
func (b block) text() string {
	lines := make([]string, 2+len(b[0].Cells))
	for _, c := range b {
		texts, width := []string{c.Head.Top, c.Head.Bottom}, c.width()
		if c.Setting {
			width = -width
		}
		for _, cell := range c.Cells {
			texts = append(texts, cell.Text)
		}
		for i, text := range texts {
			lines[i] += fmt.Sprintf("%*s%*s", width, text, gutter, "")
		}
	}
	for i, line := range lines {
		lines[i] = strings.TrimRight(line, " ")
	}
	return strings.Join(lines, "\n")
}
