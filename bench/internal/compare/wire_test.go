package compare

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/need"
)

// onWire runs f on the bare underlay of a measure.
func onWire(t *testing.T, name string, f func(context.Context, *trial) (figures, error)) figures {
	t.Parallel()
	need.Root(t)
	chosen, _ := choose("", []string{name}, measures, func(m *measure) string { return m.name })
	m := *chosen[0]
	if err := findAll(append(m.tools, ping)); err != nil {
		need.Missing(t, err.Error())
	}
	m.run = f
	found, err := (&trial{Plan: &Plan{}, measure: &m, path: paths[0], load: time.Second}).run(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	t.Log(found)
	return found
}

func TestWireLosesSinglePacketsEachWay(t *testing.T) {
	found := onWire(t, "loss", func(ctx context.Context, tr *trial) (figures, error) {
		if err := errors.Join(tr.warm(ctx, 1), tr.lose(ctx, lossOneIn)); err != nil {
			return nil, err
		}
		link, err := tr.hosts[1].Netlink().LinkByName(host.Device)
		if err != nil {
			return nil, err
		}
		if s := link.Attrs().Statistics; s.RxBytes > s.RxPackets*uint64(tr.measure.wire.mtu()+14) {
			t.Errorf("%d packets held %d bytes", s.RxPackets, s.RxBytes)
		}
		out, _ := run(ctx, tr.hosts[0], words("env LC_ALL=C ping -n -i 0 -l 50 -c 10000 %v", tr.addr(1))...)
		return parsePing(out)
	})
	// Of 1.99%, the standard deviation is 0.14%.
	if lost := found[record.ProbesLost]; lost < 0.013 || lost > 0.028 {
		t.Errorf("%v of the round trips were lost", lost)
	}
}

func TestWireDelaysAndLimits(t *testing.T) {
	found := onWire(t, "wan", func(ctx context.Context, tr *trial) (figures, error) {
		out, _ := run(ctx, tr.hosts[0], words("env LC_ALL=C ping -n -i 0.05 -c 5 -s 1472 -M do %v", tr.addr(1))...)
		found, err := parsePing(out)
		if err != nil {
			return nil, err
		}
		through, err := throughWire(ctx, tr)
		found[record.Filled] = through[record.Filled]
		return found, err
	})
	// A reader that was kept waiting can catch up on a little more than the wire carried meanwhile.
	if found[record.P50] < (wanRoundTrip-2*time.Millisecond).Seconds() || found[record.Filled] == 0 || found[record.Filled] > 1.5 {
		t.Error("the round trip is too short, or the rate is not the bottleneck's")
	}
}
