package srq

import (
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

func TestShrinksOnTheEmbeddedEngine(t *testing.T) {
	dev, err := soft.New(netsim.New(1).Attach(netip.MustParseAddr("198.51.100.1"), 9000), nil, 1)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = dev.Close() }()
	now := epoch
	q, err := New(now, dev, Config{Policy: Windows, Setup: inline})
	if err == nil {
		err = q.Start(now)
	}
	if err != nil {
		t.Fatal(err)
	}
	atRest := q.Stats()

	q.ApplyCensus(now, now, []Socket{{Local: local4, Remote: remote4, Edge: 100 << 20, MSS: testMSS}}, allOurs)
	if s := q.Stats(); s.Posted != DefaultSize+slotsFor(100<<20, halfMSS) {
		t.Fatalf("with a window of 100 MiB: %+v", s)
	}
	q.ForgetPeer(UnknownPeer)

	completions := make([]verbs.Completion, 64)
	for ; now.Before(epoch.Add(4 * time.Second)); now = now.Add(time.Millisecond) {
		for _, c := range completions[:dev.Poll(now, completions)] {
			if !q.Handle(now, c) {
				t.Fatalf("the Queue disowns %+v", c)
			}
		}
		if at := q.Deadline(); !at.IsZero() && !at.After(now) {
			q.Tick(now)
		}
		dev.Flush(now)
	}
	if s := q.Stats(); s != atRest || q.Err() != nil || !q.Deadline().IsZero() {
		t.Errorf("got %+v, want %+v; error %v, deadline %v", s, atRest, q.Err(), q.Deadline())
	}
}
