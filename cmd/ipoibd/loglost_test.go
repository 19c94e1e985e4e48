package main

import (
	"io"
	"log/slog"
	"strings"
	"testing"
)

func TestLinesLostToAStalledReaderAreCounted(t *testing.T) {
	q := newLogQueue()
	for range logBacklog + 7 {
		_, _ = io.WriteString(q, "line\n")
	}
	var out strings.Builder
	go q.drain(&out, slog.New(slog.NewTextHandler(&out, nil)))
	q.lines <- nil
	<-q.written
	if text := out.String(); strings.Count(text, "line\n") != logBacklog || !strings.HasSuffix(text, "msg=\"log lines were lost\" count=7\n") {
		t.Errorf("got\n%s", text)
	}
}
