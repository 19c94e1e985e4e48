package tuntap

import (
	"fmt"
	"math"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
)

// Speed is a link's rate, as ethtool shows it. The zero value is unknown.
type Speed struct {
	Mbps       int
	HalfDuplex bool
}

// The values of linux/ethtool.h.
const (
	speedUnknown                          = math.MaxUint32
	duplexHalf, duplexFull, duplexUnknown = 0, 1, 0xff
)

func readSpeed(tool *ethtool.Ethtool, name string) Speed {
	var settings ethtool.EthtoolCmd
	mbps, err := tool.CmdGet(&settings, name)
	if err != nil || mbps == 0 || mbps == speedUnknown {
		return Speed{}
	}
	return Speed{int(mbps), settings.Duplex == duplexHalf}
}

func (d *Device) showSpeed() {
	if d.speed != nil {
		_ = d.SetSpeed(d.speed()) // that takes CAP_NET_ADMIN, and the device works without
	}
}

// SetSpeed sets what ethtool, bonds and teams are told of the device. It limits nothing.
func (d *Device) SetSpeed(s Speed) error {
	mbps, duplex := uint32(s.Mbps), uint8(duplexFull)
	switch {
	case s.Mbps == 0:
		mbps, duplex = speedUnknown, duplexUnknown
	case s.HalfDuplex:
		duplex = duplexHalf
	}
	return d.within(func(_ space, link *netlink.LinkAttrs) error {
		settings := ethtool.EthtoolCmd{Speed: uint16(mbps), Speed_hi: uint16(mbps >> 16), Duplex: duplex}
		if _, err := settings.CmdSet(link.Name); err != nil {
			return fmt.Errorf("set the speed of %s: %w", link.Name, err)
		}
		return nil
	})
}
