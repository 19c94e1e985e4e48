package tuntap

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const (
	featuresTCP    = unix.TUN_F_CSUM | unix.TUN_F_TSO4 | unix.TUN_F_TSO6 | unix.TUN_F_TSO_ECN
	featuresUDP    = unix.TUN_F_USO4 | unix.TUN_F_USO6 // since Linux 6.2
	featuresTunnel = 0x080 | 0x100                     // TUN_F_UDP_TUNNEL_GSO and its _CSUM, since 6.17
)

// SetOffload says whether the host may leave checksums and segmentation to the reader. A frame's [Virtio]
// then tells what is left to do. It returns the kinds that this kernel has, which frames that are written may have too.
func (d *Device) SetOffload(on bool) (packet.Offloads, error) {
	set := func(features int) error { return unix.IoctlSetInt(d.fd, unix.TUNSETOFFLOAD, features) }
	if !on {
		return 0, os.NewSyscallError("TUNSETOFFLOAD", set(0))
	}
	return setNewestOffloads(set)
}

// setNewestOffloads asks for less until it is not refused, which is how Linux has a program learn what it knows.
func setNewestOffloads(set func(features int) error) (kinds packet.Offloads, err error) {
	for _, each := range []struct {
		features int
		kinds    packet.Offloads
	}{
		{featuresTCP | featuresUDP | featuresTunnel, packet.OffloadTCP | packet.OffloadUDP | packet.OffloadTunnel},
		{featuresTCP | featuresUDP, packet.OffloadTCP | packet.OffloadUDP},
		{featuresTCP, packet.OffloadTCP},
	} {
		kinds, err = each.kinds, set(each.features)
		if !errors.Is(err, unix.EINVAL) {
			break
		}
	}
	return kinds, os.NewSyscallError("TUNSETOFFLOAD", err)
}
