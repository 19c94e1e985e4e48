package main

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestWatchdogIsFedOnlyWhilePingPasses(t *testing.T) {
	path := filepath.Join(t.TempDir(), "n")
	manager, err := net.ListenPacket("unixgram", path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = manager.Close() }()
	t.Setenv("NOTIFY_SOCKET", path)
	t.Setenv("WATCHDOG_USEC", "4000")
	t.Setenv("WATCHDOG_PID", "")

	ctx, stop := context.WithCancel(t.Context())
	pings, v := 0, &service{}
	v.feedWatchdog(ctx, func() error {
		if pings++; pings == 1 || pings == 5 {
			return nil
		} else if pings == 9 {
			stop()
		}
		return errors.New("stuck")
	})
	v.notify("END")

	var got []string
	_ = manager.SetDeadline(time.Now().Add(time.Minute))
	for message := make([]byte, 64); len(got) == 0 || got[len(got)-1] != "END"; {
		n, _, err := manager.ReadFrom(message)
		if err != nil {
			t.Fatal(err)
		}
		got = append(got, string(message[:n]))
	}
	if want := "WATCHDOG=1 WATCHDOG=1 END"; strings.Join(got, " ") != want {
		t.Errorf("got %q, want %s", got, want)
	}
}

func TestJournalGetsAPriorityAndNoTime(t *testing.T) {
	var out strings.Builder
	options := &slog.HandlerOptions{ReplaceAttr: dropTime}
	slog.New(slog.NewTextHandler(journalStream{&out}, options)).Warn("ERROR")
	slog.New(slog.NewJSONHandler(journalStream{&out}, options)).Error("INFO")
	if want := "<4>level=WARN msg=ERROR\n" + `<3>{"level":"ERROR","msg":"INFO"}` + "\n"; out.String() != want {
		t.Errorf("got %q, want %q", out.String(), want)
	}
}
