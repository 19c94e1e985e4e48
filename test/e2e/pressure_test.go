package e2e

import (
	"fmt"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// sink returns a UDP socket that has room for any burst.
func (n *node) sink() *net.UDPConn {
	socket := open(n, func() (*net.UDPConn, error) { return net.ListenUDP("udp4", &net.UDPAddr{IP: net.ParseIP(n.v4)}) })
	raw, err := socket.SyscallConn()
	lab.Check(n.t, err)
	lab.Check(n.t, sockopt(func(fd int) error {
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64*units.MiB)
	}).control("", "", raw))
	return socket
}

// pushesBack reports whether the kernel's TAP has IFF_BACKPRESSURE.
func (n *node) pushesBack() bool {
	const iffBackpressure = 0x80
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	lab.Check(n.t, err)
	defer func() { _ = unix.Close(fd) }()
	features, err := unix.IoctlGetUint32(fd, unix.TUNGETFEATURES)
	lab.Check(n.t, err)
	return features&iffBackpressure != 0
}

// A receiver that gets no CPU for 200 ms counts as stalled, so a busy machine has several tries.
func TestABlockingSenderIsSlowedAndLosesNothing(t *testing.T) {
	need.Tools(t, "tc")
	const count, size = 8000, 1400
	a, b := jumbo.pair(t, "", "")
	if !a.pushesBack() {
		t.Skip("a TAP of this kernel cannot push back")
	}
	a.run("tc qdisc add dev eth0 root tbf rate 100mbit burst 64kb latency 50ms")
	a.ping("-s 20000 " + b.v4)
	lab.Eventually(t, patience, func() error {
		sink, datagram := b.sink(), make([]byte, size)
		sender := a.dial("udp4", sink.LocalAddr().String())
		for range count {
			_, err := sender.Write(datagram)
			lab.Check(t, err)
		}
		lab.Check(t, sink.SetReadDeadline(time.Now().Add(5*time.Second)))
		for n := range count {
			if _, err := sink.Read(datagram); err != nil {
				return fmt.Errorf("%d of %d came; the sender has dropped %v", n, count, a.status().Drops)
			}
		}
		return nil
	})
}

func TestAFloodToAStoppedPeerHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 3)
	a, stopped, other := nodes[0].start("--queues 1"), nodes[1].start(""), nodes[2].start("")
	a.ping("-s 20000 " + stopped.v4)
	sender := a.dial("udp4", stopped.sink().LocalAddr().String())
	lab.Check(t, stopped.daemon.Cmd.Process.Signal(syscall.SIGSTOP))
	defer func() { _ = stopped.daemon.Cmd.Process.Signal(syscall.SIGCONT) }()
	go func() {
		for err := error(nil); err == nil && t.Context().Err() == nil; time.Sleep(time.Millisecond) {
			for range 50 {
				_, err = sender.Write(make([]byte, 1400))
			}
		}
	}()
	a.awaitDrops("queue_full", 1000)
	transfer(a, other, other.v4, 16*units.MiB)
}
