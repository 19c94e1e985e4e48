package main

import (
	"bytes"
	"io"
	"log/slog"
	"math"
	"os"
	"regexp"
	"time"

	"github.com/coreos/go-systemd/v22/journal"
)

type logFormat string

const (
	textLog logFormat = "text"
	jsonLog logFormat = "json"
)

type logFlags struct {
	LogFormat logFormat  `default:"text" placeholder:"FORMAT" predictor:"log-format" help:"text (the default), or json."`
	LogLevel  slog.Level `default:"info" placeholder:"LEVEL" predictor:"log-level" help:"The least that is logged: debug, info (the default), warn or error."`
}

// logger writes to standard error, in a format and from a level that may change while it is in use.
type logger struct {
	*slog.Logger
	*logQueue
	text, json slog.LevelVar
}

func newLogger(flags logFlags) *logger {
	var out io.Writer = os.Stderr
	var replace func([]string, slog.Attr) slog.Attr
	if is, _ := journal.StderrIsJournalStream(); is {
		out, replace = journalStream{out}, dropTime
	}
	l := &logger{logQueue: newLogQueue(out)}
	l.Logger = slog.New(slog.NewMultiHandler(
		slog.NewTextHandler(l.logQueue, &slog.HandlerOptions{Level: &l.text, ReplaceAttr: replace}),
		slog.NewJSONHandler(l.logQueue, &slog.HandlerOptions{Level: &l.json, ReplaceAttr: replace})))
	l.set(flags)
	return l
}

func (l *logger) set(flags logFlags) {
	on, off := &l.text, &l.json
	if flags.LogFormat == jsonLog {
		on, off = off, on
	}
	on.Set(flags.LogLevel)
	off.Set(math.MaxInt)
}

// dropTime is for the journal, which stamps each line itself.
func dropTime(groups []string, a slog.Attr) slog.Attr {
	if len(groups) == 0 && a.Key == slog.TimeKey {
		return slog.Attr{}
	}
	return a
}

// journalStream puts its priority before each line, as sd-daemon(3) describes, so that `journalctl -p` can choose.
type journalStream struct{ io.Writer }

var (
	levelName  = regexp.MustCompile(`[A-Z]+`) // the level comes first, and is the first in capitals
	priorities = map[string]string{"DEBUG": "<7>", "INFO": "<6>", "WARN": "<4>", "ERROR": "<3>"}
)

func (j journalStream) Write(line []byte) (int, error) {
	_, err := io.WriteString(j.Writer, priorities[string(levelName.Find(line))]+string(line))
	return len(line), err
}

const (
	logBacklog  = 256 // lines
	logLastWait = time.Second
)

// logQueue keeps the packet loop from waiting for whoever reads the log: a full
// pipe, a slow disk, a terminal after Ctrl-S. When it is full, the newest line is lost.
type logQueue struct {
	lines   chan []byte
	written chan struct{}
}

func newLogQueue(w io.Writer) *logQueue {
	q := &logQueue{make(chan []byte, logBacklog), make(chan struct{})}
	go func() {
		defer close(q.written)
		for line := <-q.lines; line != nil; line = <-q.lines {
			_, _ = w.Write(line) // there is nowhere else to say so
		}
	}()
	return q
}

func (q *logQueue) Write(line []byte) (int, error) {
	select {
	case q.lines <- bytes.Clone(line):
	default:
	}
	return len(line), nil
}

// close gives the last lines a moment to leave. Those of later Writes are lost.
func (q *logQueue) close() {
	limit := time.After(logLastWait)
	select {
	case q.lines <- nil:
	case <-limit:
		return
	}
	select {
	case <-q.written:
	case <-limit:
	}
}
