package loglimit

import (
	"log/slog"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func newLog() (*slog.Logger, Handler, *strings.Builder) {
	var out strings.Builder
	h := New(slog.NewTextHandler(&out, nil))
	return slog.New(h), h, &out
}

func TestEveryLineIsWrittenOrCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, h, out := newLog()
		const lines, apart = 60_000, time.Millisecond
		for n := range lines {
			log.With("interface", "a").WithGroup("g").Warn("connection failed", "peer", n)
			time.Sleep(apart)
		}
		time.Sleep(summaryDelay)
		synctest.Wait()
		written, counted := strings.Count(out.String(), `msg="connection failed"`), 0
		summaries := regexp.MustCompile(`left out" interface=a like="connection failed" count=(\d+)`).FindAllStringSubmatch(out.String(), -1)
		for _, match := range summaries {
			n, _ := strconv.Atoi(match[1])
			counted += n
		}
		if written+counted != lines || written < burst || written > burst+int(lines*apart/every) || len(summaries) != 6 || h.quotas.timer != nil {
			t.Errorf("%d written and %d counted:\n%s", written, counted, out)
		}
	})
}

func TestAFloodHidesNoOtherLineAndCloseSaysHowItEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, h, out := newLog()
		for range burst + 5 {
			for _, message := range []string{"no carrier", "carrier"} {
				log.Warn(message, "interface", "a")
				time.Sleep(time.Millisecond)
			}
		}
		out.Reset()
		log.Warn("no carrier", "interface", "b")
		log.Warn("other", "interface", "a")
		h.Close()
		log.Warn("too late")
		want := `^.*"no carrier" interface=b\n.*other interface=a\n.*like="no carrier" count=5 last=.*\n.*like=carrier count=5 last=.*\n$`
		if !regexp.MustCompile(want).MatchString(out.String()) {
			t.Errorf("got\n%s", out)
		}
	})
}

func TestKindsAreBounded(t *testing.T) {
	log, h, _ := newLog()
	for n := range 2 * maxKinds {
		log.Info("renamed", "interface", n)
	}
	if n := len(h.quotas.byKind); n > maxKinds {
		t.Errorf("%d kinds", n)
	}
}
