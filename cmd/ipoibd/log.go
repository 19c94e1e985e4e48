package main

import (
	"bytes"
	"io"
	"log/slog"
	"math"
	"os"
	"regexp"
	"sync/atomic"
	"time"

	"github.com/coreos/go-systemd/v22/journal"

	"github.com/ipoibd/ipoibd/internal/app/loglimit"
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
	queue      *logQueue
	limit      loglimit.Handler
	text, json slog.LevelVar
}

func newLogger(flags logFlags) *logger {
	var out io.Writer = os.Stderr
	var replace func([]string, slog.Attr) slog.Attr
	if is, _ := journal.StderrIsJournalStream(); is {
		out, replace = journalStream{out}, dropTime
	}
	l := &logger{queue: newLogQueue()}
	formats := func(w io.Writer) slog.Handler {
		return slog.NewMultiHandler(
			slog.NewTextHandler(w, &slog.HandlerOptions{Level: &l.text, ReplaceAttr: replace}),
			slog.NewJSONHandler(w, &slog.HandlerOptions{Level: &l.json, ReplaceAttr: replace}))
	}
	go l.queue.drain(out, slog.New(formats(out)))
	l.limit = loglimit.New(formats(l.queue))
	l.Logger = slog.New(l.limit)
	l.set(flags)
	return l
}

func (l *logger) close() {
	l.limit.Close()
	l.queue.close()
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
// pipe, a slow disk, a terminal after Ctrl-S. When it is full, the newest line is lost, and counted.
type logQueue struct {
	lines   chan []byte
	written chan struct{}
	lost    atomic.Uint64
}

func newLogQueue() *logQueue {
	return &logQueue{lines: make(chan []byte, logBacklog), written: make(chan struct{})}
}

// drain writes the lines to w until close. Whenever it has caught up, it tells direct of those that were lost.
func (q *logQueue) drain(w io.Writer, direct *slog.Logger) {
	defer close(q.written)
	for open := true; open; {
		line := <-q.lines
		open = line != nil
		if open {
			_, _ = w.Write(line) // there is nowhere else to say so
		}
		if (!open || len(q.lines) == 0) && q.lost.Load() > 0 {
			direct.Warn("log lines were lost", "count", q.lost.Swap(0))
		}
	}
}

func (q *logQueue) Write(line []byte) (int, error) {
	select {
	case q.lines <- bytes.Clone(line):
	default:
		q.lost.Add(1)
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
