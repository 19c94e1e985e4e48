package compare

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

func TestWhoTakesPart(t *testing.T) {
	const all = "underlay vxlan taps socat wireguard connected mtu1500 datagram vxlan-inside"
	for _, c := range []struct {
		plan Plan
		want string
	}{
		{Plan{}, fmt.Sprintf("flow: %s; flows: %[1]s; request: %[1]s; udp: %[1]s", all)},
		{Plan{Measures: []string{" PING ", "loss", "loss", ""}}, "loss: underlay connected; ping: vxlan connected"},
		{Plan{Measures: []string{"freeze"}, Paths: []string{"all"}}, "freeze: wireguard connected mtu1500 datagram vxlan-inside workers1 workers2 workers4"},
		{Plan{Measures: []string{"workers", "pinned-send"}}, "workers: taps connected workers1 workers2 workers4; pinned-send: workers1"},
		{Plan{Measures: []string{"flow", "loss"}, Paths: []string{"taps", "vxlan"}}, "flow: vxlan taps; loss: vxlan"},
		{Plan{Measures: []string{"udp"}, Paths: []string{"ipoibd"}, OtherFlags: []string{"--keep"}}, "udp: connected other"},
		{Plan{Measures: []string{"incast"}, Paths: []string{"socat"}}, "none of these paths suits the measure incast"},
		{Plan{Paths: []string{"other"}}, "--other FILE"},
		{Plan{Paths: []string{" "}}, "empty list"},
		{Plan{Measures: []string{"speed"}}, "use flow, flows,"},
	} {
		if err := c.plan.Check(); err != nil {
			if !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want %q", err, c.want)
			}
			continue
		}
		var lines []string
		for _, each := range c.plan.selections {
			line := each.name + ":"
			for _, p := range each.paths {
				line += " " + string(p.name)
			}
			lines = append(lines, line)
		}
		if got := strings.Join(lines, "; "); got != c.want {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func TestRoundsRotate(t *testing.T) {
	p := Plan{Measures: []string{"flow", "udp"}, Paths: []string{"vxlan", "socat", "connected"}, Rounds: 3}
	if err := p.Check(); err != nil {
		t.Fatal(err)
	}
	got := ""
	for position := range p.schedule() {
		got += string("abcABC"[3*position.selection+position.path])
	}
	if trials, _ := p.Size(); got != "abcABCbcaBCAcabCAB" || trials != len(got) {
		t.Errorf("the order of %d trials is %s", trials, got)
	}
}

func TestDefaultIsPlannedForAboutFourMinutes(t *testing.T) {
	p := Plan{Rounds: 3}
	if err := p.Check(); err != nil {
		t.Fatal(err)
	}
	if _, estimate := p.Size(); estimate.Round(time.Minute) != 4*time.Minute {
		t.Errorf("it is planned for %v", estimate)
	}
}

func TestTargets(t *testing.T) {
	outcome := func(p record.Path, f record.Figure, runs ...float64) record.Outcome {
		o := record.Outcome{Path: p, Figures: map[record.Figure]record.Spread{}}
		for _, v := range runs {
			o.Add(figures{f: v})
		}
		return o
	}
	measured := []record.Measure{
		{Name: "flow", Paths: []record.Outcome{
			outcome(record.VXLAN, record.Goodput, 0), outcome(record.Socat, record.Goodput, 4, 5, 90), outcome(record.WireGuard, record.Goodput, 1),
			outcome(record.Connected, record.Goodput, 6), outcome(record.MTU1500, record.Goodput, 3),
		}},
		{Name: "flows", Paths: []record.Outcome{outcome(record.Socat, record.Goodput, 1), outcome(record.Connected, record.Goodput, 1)}},
		{Name: "request", Paths: []record.Outcome{outcome(record.Socat, record.P50, 4), outcome(record.Connected, record.P50, 5)}},
		{Name: "delay", Paths: []record.Outcome{outcome(record.Connected, record.QPErrors, 0, 1, 0)}},
		{Name: "freeze", Paths: []record.Outcome{outcome(record.Connected, record.TCPLost)}},
		{Name: "memory", Paths: []record.Outcome{outcome(record.Connected, record.Resident, 64<<20)}},
		{Name: "workers", Paths: []record.Outcome{
			outcome(record.Workers1, record.Goodput, 10), outcome(record.Workers2, record.Goodput, 12), outcome(record.Workers4, record.BusiestWorker, 0.4),
		}},
	}
	var got []string
	for _, each := range judge(measured, []record.Path{record.WireGuard}) {
		got = append(got, fmt.Sprint(each.Value, each.Bound, each.Met))
	}
	if want := []string{"1.2 1.1 true", "0.5 0.8 false", "1.25 1 false", "1 0 false", "64 64 true", "1.2 1.1 true", "0.4 0.35 false"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	measured[5].Paths[0].Failures = []string{"round 2: a TCP connection was lost"}
	measured[6].Paths[0].Failures = measured[5].Paths[0].Failures
	if judged := judge(measured[5:], nil); judged[0].Met || judged[1].Met {
		t.Error("a target is met though a round failed")
	}
	for _, each := range targets {
		if !slices.ContainsFunc(measures, func(m *measure) bool {
			return m.name == each.measure && slices.Contains(m.paths, each.path) && (each.over == "" || slices.Contains(m.paths, each.over))
		}) {
			t.Errorf("nothing measures %q by default", each.name)
		}
	}
}

func TestSocatWithSmallBuffersSetsNoTarget(t *testing.T) {
	for granted, want := range map[int]bool{212992: true, socketBuffer: false} {
		var p Plan
		if p.limitSockets(granted); slices.Contains(p.handicapped, record.Socat) != want {
			t.Errorf("with %d bytes, these are handicapped: %v", granted, p.handicapped)
		}
	}
}
