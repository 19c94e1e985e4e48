package tuntap

import "golang.org/x/sys/unix"

// iffBackpressure has a full queue stop its qdisc, where it would otherwise drop. A kernel that lacks the flag ignores it.
const iffBackpressure = 0x0080

// Backpressure reports whether the host's senders are slowed while a queue is not read.
func (d *Device) Backpressure() bool {
	request, _ := unix.NewIfreq("")
	return unix.IoctlIfreq(d.fd, unix.TUNGETIFF, request) == nil && request.Uint16()&iffBackpressure != 0
}
