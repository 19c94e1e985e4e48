package tuntap

import (
	"os"

	"golang.org/x/sys/unix"
)

// SetOffload says whether the host may leave checksums, and the cutting of TCP
// into segments, to the reader. A frame's [Virtio] then tells what is left to do.
// Frames that are written may have such work left on them either way.
func (d *Device) SetOffload(on bool) error {
	features := 0
	if on {
		features = unix.TUN_F_CSUM | unix.TUN_F_TSO4 | unix.TUN_F_TSO6 | unix.TUN_F_TSO_ECN
	}
	return os.NewSyscallError("TUNSETOFFLOAD", unix.IoctlSetInt(d.fd, unix.TUNSETOFFLOAD, features))
}
