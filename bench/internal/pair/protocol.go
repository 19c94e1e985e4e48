package pair

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/verbs"
)

// The control protocol is lines of text. Each end begins with the banner and
// its version, and every later line is a message in JSON:
//
//	client                 server
//	Hello              ->
//	                   <-  Hello
//	Begin              ->                       for each trial
//	                   <-  Ready, or Refusal
//	QP                 ->                       for each flow, and again when its QP fails
//	                   <-  QP
//	Finish             ->
//	                   <-  Report
//	Bye                <-> Bye                  from either, at any time
//
// The empty message is a heartbeat.
const (
	banner  = "ipoibd bench rnr "
	version = 1

	maxLine = 1 << 20
	maxText = 500
)

var errProtocol = errors.New("it is not `ipoibd bench rnr`")

// message has at most one field set.
type message struct {
	Hello   *hello    `json:",omitempty"`
	Begin   *begin    `json:",omitempty"`
	Ready   bool      `json:",omitempty"`
	Refusal text      `json:",omitempty"`
	QP      *endpoint `json:",omitempty"`
	Finish  bool      `json:",omitempty"`
	Report  *report   `json:",omitempty"`
	Bye     *bye      `json:",omitempty"`
}

type hello struct {
	Machine record.Machine
	Port    verbs.Port
	// Global asks for a GRH on InfiniBand, as naming a GID does in perftest.
	Global bool
	// Credits says that it can run that policy. The first release cannot, and ignores the field.
	Credits bool
}

type begin struct {
	Case record.Case
	// Rehearsal marks a trial that only finds out what is possible.
	Rehearsal bool
}

// endpoint is one end's QP for a flow.
type endpoint struct {
	Flow int
	QPN  verbs.QPN
	PSN  verbs.PSN
}

// report is the receiver's account of a trial.
type report struct {
	// Messages is all that were delivered, and Shares those that came while there was load.
	Messages    int64
	Shares      []share
	PeakBacklog int
	Counts      counts
	Timeline    []record.Sample
	// Memory is there under credits. A fixed SRQ's follows from its case.
	Memory *memoryUse `json:",omitempty"`
}

// memoryUse is what an SRQ took in a trial.
type memoryUse struct {
	MeanBytes, PeakBytes int64
	PeakTarget           int
}

// share is what one flow delivered, and in how long.
type share struct {
	Bytes int64
	Time  time.Duration
}

// counts is what one end's provider counted in a trial. What it cannot know is nil.
type counts struct {
	RNRNaksSent, RNRNaksReceived, Retransmits, SocketDrops *uint64
	PortWide                                               bool
}

type bye struct {
	Reason text // empty after a whole sweep
}

// text is the other end's words, made safe to print.
type text string

func (t *text) UnmarshalText(b []byte) error {
	*t = text(printable(string(b)))
	return nil
}

func printable(s string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, s[:min(len(s), maxText)])
}

func newScanner(r io.Reader) *bufio.Scanner {
	lines := bufio.NewScanner(r)
	lines.Buffer(nil, maxLine)
	// Half a line means that its writer has gone, not that it wrote nonsense.
	lines.Split(func(data []byte, _ bool) (int, []byte, error) { return bufio.ScanLines(data, false) })
	return lines
}

func checkBanner(line string) error {
	number, ok := strings.CutPrefix(line, banner)
	theirs, err := strconv.ParseUint(number, 10, 16)
	switch {
	case !ok || err != nil:
		return errProtocol
	case theirs != version:
		return fmt.Errorf("it speaks version %d of the harness's protocol, and this host version %d: run the same ipoibd on both", theirs, version)
	}
	return nil
}

// parse reads a message, and checks all that does not depend on the trial.
func parse(line []byte) (m message, err error) {
	if err := json.Unmarshal(line, &m); err != nil {
		return m, errors.New(printable(err.Error()))
	}
	if h := m.Hello; h != nil {
		p := &h.Port
		if !p.MTU.Valid() || p.AckTimeout == 0 || p.AckTimeout > verbs.MaxTimeout || p.Burst < 0 ||
			p.LinkLayer != verbs.Ethernet && p.LinkLayer != verbs.InfiniBand ||
			p.Provider != verbs.Soft && p.Provider != verbs.IBV || h.Machine.Provider != p.Provider {
			return m, errors.New("no port is as it describes its own")
		}
		for _, s := range []*string{&p.Name, &h.Machine.Device, &h.Machine.Kernel, &h.Machine.CPU} {
			*s = printable(*s)
		}
	}
	if e := m.QP; e != nil && (e.Flow < 0 || e.QPN <= verbs.GSIQPN || e.QPN >= verbs.MulticastQPN || e.PSN != e.PSN.Add(0)) {
		return m, fmt.Errorf("no QP is %+v", *e)
	}
	return m, nil
}
