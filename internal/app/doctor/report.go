package doctor

import (
	"fmt"
	"slices"
	"strings"
)

// grade is how a finding bears on `run`.
type grade string

const (
	ok   grade = "ok"
	warn grade = "warn" // it runs, but less well
	fail grade = "FAIL" // it does not start, or does not reach the peer as it should
)

type finding struct {
	grade grade
	topic string
	text  string // for a fault, the cause and the cure
}

// section holds the findings about the host, a device, an interface or the peer.
type section struct {
	name, kind string
	findings   []finding
	running    bool // a daemon has the device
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
	// unfit says that this user could start no daemon, though one runs.
	unfit bool

	file       string
	interfaces []section
	peer       section // without findings if none was tested
}

// excuseRunning makes warnings of the host's faults if a daemon runs on one of the devices, as it has been started with other rights.
func (r *Report) excuseRunning() {
	r.unfit = r.host.failed()
	if !slices.ContainsFunc(r.devices, func(d section) bool { return d.running }) {
		return
	}
	for i, f := range r.host.findings {
		if f.grade == fail {
			r.host.findings[i] = finding{warn, f.topic, "this user could not start it: " + f.text}
		}
	}
}

// names returns the devices without a fault on which a daemon runs, or else those on which one would start.
func (r Report) names(running bool) (names []string) {
	for _, d := range r.devices {
		if !d.failed() && d.running == running && (running || !r.unfit) {
			names = append(names, d.name)
		}
	}
	return names
}

func (r Report) usable() []string { return slices.Concat(r.names(true), r.names(false)) }

func (r Report) sections() []section {
	all := slices.Concat([]section{r.host}, r.devices, r.interfaces)
	if len(r.peer.findings) > 0 {
		all = append(all, r.peer)
	}
	return all
}

// starts reports whether `run` would start all of the file, or without a file on one of the devices.
func (r Report) starts() bool {
	if r.file == "" {
		return len(r.usable()) > 0
	}
	return !r.host.failed() && !slices.ContainsFunc(slices.Concat(r.devices, r.interfaces), section.failed)
}

// Err returns nil if `run` would start or has started, and the path to the peer has no fault.
func (r Report) Err() error {
	switch {
	case r.peer.failed():
		return fmt.Errorf("the path to %s has a fault: see the lines marked %s", r.peer.name, fail)
	case !r.starts():
		return fmt.Errorf("`ipoibd run` would not start: see the lines marked %s", fail)
	}
	return nil
}

// String returns the report as an operator reads it, with one line to a finding.
func (r Report) String() string {
	var text strings.Builder
	for _, s := range r.sections() {
		if s.kind != "" {
			s.name += " (" + s.kind + ")"
		}
		fmt.Fprintln(&text, s.name)
		for _, f := range s.findings {
			fmt.Fprintf(&text, "    %-4s  %-15s %s\n", f.grade, f.topic+":", f.text)
		}
	}
	running, free := r.names(true), r.names(false)
	switch {
	case r.Err() != nil:
	case len(r.peer.findings) > 0:
		fmt.Fprintf(&text, "No fault was found on the path to %s.\n", r.peer.name)
	case r.file != "":
		fmt.Fprintf(&text, "Ready for `ipoibd run --config %s`.\n", r.file)
	default:
		if len(running) > 0 {
			fmt.Fprintf(&text, "ipoibd runs on %s.\n", strings.Join(running, " and "))
		}
		if len(free) > 0 {
			fmt.Fprintf(&text, "Ready for `ipoibd run --device` with %s.\n", strings.Join(free, " or "))
		}
	}
	return text.String()
}
