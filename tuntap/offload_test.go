package tuntap

import (
	"errors"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestOlderKernelsGetTheOffloadsThatTheyKnow(t *testing.T) {
	for _, c := range []struct {
		kernel      string
		known, left int // TUN_F_ bits
		want        packet.Offloads
	}{
		{"6.1", 0x01f, 0x00f, packet.OffloadTCP},
		{"6.12", 0x07f, 0x06f, packet.OffloadTCP | packet.OffloadUDP},
		{"6.17", 0x1ff, 0x1ef, packet.OffloadTCP | packet.OffloadUDP | packet.OffloadTunnel},
	} {
		left := 0
		got, err := setNewestOffloads(func(features int) error {
			if features&^c.known != 0 {
				return unix.EINVAL
			}
			left = features
			return nil
		})
		if err != nil || got != c.want || left != c.left {
			t.Errorf("Linux %s has %b, and the features %#x (%v)", c.kernel, got, left, err)
		}
	}
	if _, err := setNewestOffloads(func(int) error { return unix.EBADFD }); !errors.Is(err, unix.EBADFD) {
		t.Errorf("a failure gives %v", err)
	}
}

func TestEthtoolShowsTheOffloadsThatWereReported(t *testing.T) {
	need.Tools(t, "ethtool")
	h := newHost(t)
	d := open(t, h, config())
	for _, on := range []bool{true, false} {
		kinds, err := d.SetOffload(on)
		must(t, err)
		shown, err := h.Run("ethtool", "-k", "tap0")
		must(t, err)
		for feature, kind := range map[string]packet.Offloads{
			"tx-tcp-segmentation": packet.OffloadTCP, "tx-udp-segmentation": packet.OffloadUDP,
			"tx-udp_tnl-segmentation": packet.OffloadTunnel, "tx-udp_tnl-csum-segmentation": packet.OffloadTunnel,
		} {
			if strings.Contains(shown, feature+": on") != kinds.Has(kind) || kinds.Has(packet.OffloadTCP) != on {
				t.Errorf("with %b, %s is wrong:\n%s", kinds, feature, shown)
			}
		}
	}
}
