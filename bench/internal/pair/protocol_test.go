package pair

import (
	"bytes"
	"encoding/json"
	"math"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/verbs"
)

var roomyPort = verbs.Port{
	Provider: verbs.IBV, LinkLayer: verbs.InfiniBand, MTU: verbs.MTU4096, AckTimeout: 14,
	MaxQPs: math.MaxInt, MaxSendDepth: math.MaxInt, MaxSRQDepth: math.MaxInt,
}

// FuzzProtocol checks that whatever an end accepts is safe to print, to allocate and to give to a QP.
func FuzzProtocol(f *testing.F) {
	for _, m := range []message{
		{},
		{Hello: &hello{Machine: record.Machine{Provider: verbs.IBV, CPU: "\x1b[2J"}, Port: roomyPort}},
		{Begin: &begin{Case: plain()}},
		{Begin: &begin{Case: withCredits()}, Report: &report{Memory: &memoryUse{1, 2, 3}}},
		{QP: &endpoint{Flow: 1, QPN: 17, PSN: 0xffffff}},
		{Report: &report{Shares: []share{{1, 2}, {3, 0}}, Counts: counts{RNRNaksSent: new(uint64(5))}, Timeline: make([]record.Sample, 1)}},
		{Refusal: "a\nb"},
		{Bye: &bye{"\a"}},
	} {
		line, err := json.Marshal(m)
		lab.Check(f, err)
		f.Add(append(line, '\n'))
	}
	f.Add([]byte(banner + "1\r\n"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		printed := func(s string) {
			if strings.ContainsFunc(s, unicode.IsControl) || len(s) > 3*maxText {
				t.Errorf("%q would be printed", s)
			}
		}
		for lines := newScanner(bytes.NewReader(stream)); lines.Scan(); {
			if err := checkBanner(lines.Text()); err != nil {
				printed(err.Error())
			}
			m, err := parse(lines.Bytes())
			if err != nil {
				printed(err.Error())
				continue
			}
			printed(string(m.Refusal))
			if m.Bye != nil {
				printed(string(m.Bye.Reason))
			}
			sender, c := roomyPort, plain()
			if h := m.Hello; h != nil {
				sender = h.Port
				printed(h.Port.Name + h.Machine.CPU)
			}
			if m.Begin != nil {
				c = m.Begin.Case
			}
			agreed, err := negotiate(c, sender, roomyPort)
			if err != nil {
				continue
			}
			lab.Check(t, verbs.RCParams{
				Path: verbs.Path{MTU: agreed.mtu}, RNRTimer: agreed.rnrTimer(),
				RNRRetry: agreed.RNRRetry, Retry: agreed.Retry, AckTimeout: agreed.AckTimeout,
			}.Validate())
			if n := agreed.memory(); n <= 0 || n > maxBuffers*maxMessage || agreed.Flows > maxFlows || agreed.Iterations == 0 && !agreed.over(25*time.Hour) {
				t.Errorf("agreed to %+v", agreed)
			}
			if m.Report != nil {
				if _, err := json.Marshal(summarize(agreed, sendStats{}, m.Report).Figures); err != nil {
					t.Error(err)
				}
			}
		}
	})
}

func TestEveryNumberHasLimits(t *testing.T) {
	for want, spoil := range map[string]func(*record.Case){
		"(-s) is 65537":        func(c *record.Case) { c.Message = 65537 },
		"(-s) is 0":            func(c *record.Case) { c.Message = 0 },
		"(-q) is -1":           func(c *record.Case) { c.Flows = -1 },
		"(-t) is 1000000":      func(c *record.Case) { c.SendDepth = 1e6 },
		"(-r) is 0":            func(c *record.Case) { c.SRQSize = 0 },
		"(-n) is -5":           func(c *record.Case) { c.Iterations = -5 },
		"(-u) is 32":           func(c *record.Case) { c.AckTimeout = 32 },
		"code is 32":           func(c *record.Case) { c.RNRTimer = 32 },
		"RNR retry count is 8": func(c *record.Case) { c.RNRRetry = 8 },
		"the retry count is 8": func(c *record.Case) { c.Retry = 8 },
		"is NaN":               func(c *record.Case) { c.Stall = record.Seconds(math.NaN()) },
		"gap between stalls":   func(c *record.Case) { c.Stall = 1 },
		"(-D)":                 func(c *record.Case) { c.Iterations = 0 },
		"not a path MTU":       func(c *record.Case) { c.PathMTU = 1500 },
		"--srq-memory":         func(c *record.Case) { c.Policy = srq.Credits },
		"a fixed SRQ":          func(c *record.Case) { c.Policy = srq.Windows },
	} {
		c := plain()
		spoil(&c)
		_, err := negotiate(c, roomyPort, roomyPort)
		wantError(t, err, want)
	}
	wantError(t, checkMemory(params{Case: record.Case{SRQSize: 1 << 30, Message: maxMessage}}), "take 64TiB", "lower -r or -s")
}

func TestPatternTellsMessagesApart(t *testing.T) {
	p := newPattern(make([]byte, patternLen))
	for _, size := range []int{8, 33, maxMessage} {
		for seq := range uint64(patternStarts) {
			m := p.message(seq, size)
			if !p.matches(m, seq, size) || p.matches(m, seq+1, size) || p.matches(m, seq+4096, size) || p.matches(m[:size-1], seq, size) {
				t.Fatalf("message %d of %d bytes is mistaken", seq, size)
			}
		}
		damaged := bytes.Clone(p.message(0, size))
		if damaged[size-1]++; p.matches(damaged, 0, size) {
			t.Errorf("a damaged end of %d bytes passes", size)
		}
	}
}

func TestLongTimelineKeepsItsPeakAndFitsAMessage(t *testing.T) {
	var line timeline
	start := time.Unix(1, 0)
	for now := start; now.Sub(start) < maxDuration.Duration(); now = line.due {
		if len(line.samples) == 2 {
			line.backlog = 99
		}
		line.add(now, record.Sample{Seconds: now.Sub(start).Seconds(), Posted: maxBuffers, MemoryBytes: math.MaxInt64, RNRNaks: new(uint64(math.MaxUint64))})
	}
	if n := len(line.samples); n < maxSamples/2 || n > maxSamples || line.samples[0].Backlog != 99 {
		t.Errorf("%d samples, the first %+v", n, line.samples[0])
	}
	r := report{Timeline: line.samples}
	for range maxFlows {
		r.Shares = append(r.Shares, share{math.MaxInt64, math.MaxInt64})
	}
	if encoded, err := json.Marshal(message{Report: &r}); err != nil || len(encoded) > maxLine/2 {
		t.Errorf("the longest report has %d bytes (%v)", len(encoded), err)
	}
}

func TestWhatACardCannotCountIsLeftOut(t *testing.T) {
	card := counts{PortWide: true}
	got := &report{Shares: []share{{3000, 0}, {3000, 2 * time.Second}}, Counts: card}
	trial := summarize(params{Case: plain()}, sendStats{counts: card, took: 3 * time.Second}, got)
	for _, figure := range []record.Figure{record.RNRNaks, record.RNRWait, record.Retransmits, record.SocketDrops} {
		if _, known := trial.Figures[figure]; known {
			t.Errorf("%s is made up", figure)
		}
	}
	if f := trial.Figures; f[record.Goodput] != 16000 || f[record.Fairness] != 0.8 {
		t.Errorf("flows of 3000 and 1000 bytes a second give %v", f)
	}
	got.Counts.RNRNaksSent = new(uint64(4))
	if trial = summarize(params{Case: plain()}, sendStats{counts: card}, got); trial.Figures[record.RNRNaks] != 4 || !strings.Contains(trial.Note, "whole port") {
		t.Errorf("a port's count gives %+v", trial)
	}
}
