package main

import (
	"bytes"
	"io"
	"time"
)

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
		for line := range q.lines {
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

// close gives the last lines a moment to leave. No Write may follow.
func (q *logQueue) close() {
	close(q.lines)
	select {
	case <-q.written:
	case <-time.After(logLastWait):
	}
}
