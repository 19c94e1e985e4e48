package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/app/traffic"
)

// cpuTime returns the seconds that all CPUs worked during f. A path in the kernel has no process to ask.
func cpuTime(f func() error) (float64, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, err
	}
	busy := func(s procfs.Stat) float64 {
		c := s.CPUTotal
		return c.User + c.Nice + c.System + c.IRQ + c.SoftIRQ
	}
	before, early := proc.Stat()
	err = f()
	after, late := proc.Stat()
	return busy(after) - busy(before), errors.Join(err, early, late)
}

// checkMachine reads the kernel's settings that the figures depend on, and warns of a machine that will spoil them.
func (p *Plan) checkMachine(ctx context.Context) error {
	const watch, maxBusy = 500 * time.Millisecond, 0.2
	busy, err := cpuTime(func() error { return testbed.Sleep(ctx, watch) })
	if err != nil {
		return err
	}
	if cores := busy / watch.Seconds(); cores > maxBusy {
		p.warn(fmt.Sprintf("Other work kept %.1f cores busy just before the run, so the figures are doubtful.", cores))
	}

	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return err
	}
	congestion, err := proc.SysctlStrings("net.ipv4.tcp_congestion_control")
	if err != nil {
		return err
	}
	p.Congestion = cmp.Or(p.Congestion, congestion[0])
	h, err := host.New()
	if err != nil {
		return testbed.WithCure(err)
	}
	defer h.Close()
	if err := (traffic.TCP{Congestion: p.Congestion}).Check(h); err != nil {
		return err
	}
	granted, err := grantedBuffer()
	p.limitSockets(granted)
	return err
}

// limitSockets takes note of the buffer that a socket gets. As root ipoibd passes the limit, and socat does not.
func (p *Plan) limitSockets(granted int) {
	if p.socketLimit = granted; granted < socketBuffer {
		p.warn(fmt.Sprintf("Socket buffers are held to %d bytes, which slows the paths in user space, so socat sets no target: "+
			"sysctl net.core.rmem_max=%d net.core.wmem_max=%[2]d.", granted, socketBuffer))
		p.handicapped = append(p.handicapped, record.Socat)
	}
}

// grantedBuffer tries how much of socketBuffer a socket gets, since not every kernel shows the limits in every namespace.
func grantedBuffer() (int, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(fd) }()
	least := socketBuffer
	for _, option := range []int{unix.SO_RCVBUF, unix.SO_SNDBUF} {
		set := unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, socketBuffer)
		doubled, got := unix.GetsockoptInt(fd, unix.SOL_SOCKET, option)
		least, err = min(least, doubled/2), errors.Join(err, set, got)
	}
	return least, err
}
