package underlay

import "golang.org/x/sys/unix"

// Buffered is a [Link] for which arrivals wait in the kernel's memory, at the charge of the process's cgroup.
type Buffered interface {
	// LimitBuffers lets no more than so many bytes of that wait for unicast, and as many for all groups together. Burst follows.
	LimitBuffers(bytes int)
}

// LimitBuffers implements [Buffered]. Linux charges no cgroup for what waits to be sent, which the send pool bounds.
func (u *UDP) LimitBuffers(bytes int) {
	u.bufferLimit = bytes
	for i, s := range u.sockets {
		size := bytes / 2 // which the kernel doubles
		if i > 0 && size < unicastBuffer {
			size /= len(u.sockets) - 1
		}
		size = min(size, unicastBuffer)
		if s.set(option{unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, size}) != nil {
			_ = s.set(option{unix.SOL_SOCKET, unix.SO_RCVBUF, size}) // which takes any size
		}
	}
}
