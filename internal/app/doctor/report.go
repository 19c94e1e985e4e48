package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// grade is how a finding bears on `run`.
type grade string

const (
	ok   grade = "ok"
	warn grade = "warn" // it runs, but less well
	fail grade = "FAIL" // it does not start
)

type finding struct {
	grade grade
	topic string
	text  string // for a fault, the cause and the cure
}

// section holds the findings about the host, or about one device.
type section struct {
	name, kind string
	findings   []finding
}

func (s *section) add(g grade, topic, format string, args ...any) {
	s.findings = append(s.findings, finding{g, topic, fmt.Sprintf(format, args...)})
}

// require adds err as a failure, or else the text, and reports whether err is nil.
func (s *section) require(topic string, err error, format string, args ...any) bool {
	if err != nil {
		s.add(fail, topic, "%v", err)
		return false
	}
	s.add(ok, topic, format, args...)
	return true
}

func (s section) failed() bool {
	return slices.ContainsFunc(s.findings, func(f finding) bool { return f.grade == fail })
}

// Report is what the doctor found.
type Report struct {
	host    section
	devices []section
}

// usable names the devices on which `run` would start.
func (r Report) usable() (names []string) {
	for _, d := range r.devices {
		if !r.host.failed() && !d.failed() {
			names = append(names, d.name)
		}
	}
	return names
}

// Err returns nil if `run` would start on one of the devices.
func (r Report) Err() error {
	if len(r.usable()) > 0 {
		return nil
	}
	return errors.New("`ipoibd run` would not start: see the lines marked " + string(fail))
}

// String returns the report as an operator reads it, with one line to a finding.
func (r Report) String() string {
	var text strings.Builder
	for _, s := range append([]section{r.host}, r.devices...) {
		if s.kind != "" {
			s.name += " (" + s.kind + ")"
		}
		fmt.Fprintln(&text, s.name)
		for _, f := range s.findings {
			fmt.Fprintf(&text, "    %-4s  %-15s %s\n", f.grade, f.topic+":", f.text)
		}
	}
	if names := r.usable(); len(names) > 0 {
		fmt.Fprintf(&text, "Ready for `ipoibd run --device` with %s.\n", strings.Join(names, " or "))
	}
	return text.String()
}
