package tuntap

import (
	"testing"

	"github.com/ipoibd/ipoibd/test/need"
)

func TestSpeedAsEthtoolShowsIt(t *testing.T) {
	need.Tools(t, "ethtool")
	h := newHost(t)
	d := open(t, h, config())
	for speed, want := range map[Speed][]string{
		{Mbps: 400000}:                {"Speed: 400000Mb/s", "Duplex: Full"},
		{Mbps: 100, HalfDuplex: true}: {"Speed: 100Mb/s", "Duplex: Half"},
		{}:                            {"Speed: Unknown!", "Duplex: Unknown!"},
	} {
		must(t, d.SetSpeed(speed))
		out, err := h.Run("ethtool", "tap0")
		must(t, err)
		wantAll(t, out, want...)
	}
}
