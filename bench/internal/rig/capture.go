package rig

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

const (
	// snapLen holds a MAD.
	snapLen       = 400
	captureBuffer = 64 << 20
	// Offsets in a frame of the rig's Ethernet.
	etherTypeAt, opcodeAt = 12, 14 + 20 + 8
)

// notData takes the IPv4 packets that are not RC's SENDs, which come first among the opcodes.
var notData = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_H | unix.BPF_ABS, K: etherTypeAt},
	{Code: unix.BPF_JMP | unix.BPF_JEQ, K: unix.ETH_P_IP, Jf: 3},
	{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: opcodeAt},
	{Code: unix.BPF_JMP | unix.BPF_JGE, K: uint32(roce.Acknowledge), Jf: 1},
	{Code: unix.BPF_RET, K: testbed.MTU},
	{Code: unix.BPF_RET, K: 0},
}

// Capture writes the ACKs, NAKs and datagrams on the receiver's link as a pcap file.
type Capture struct{ file *pcapgo.Writer }

// NewCapture starts a file.
func NewCapture(w io.Writer) (*Capture, error) {
	c := &Capture{pcapgo.NewWriter(w)}
	return c, c.file.WriteFileHeader(snapLen, layers.LinkTypeEthernet)
}

// start captures on a host until finish, which fails if any packet is missing.
func (c *Capture) start(h *host.Host) (finish func() error, err error) {
	fd := -1
	if err := h.Do(func() (err error) {
		fd, err = openPacketSocket()
		return err
	}); err != nil {
		return nil, fmt.Errorf("capture packets: %w", err)
	}
	var finishing atomic.Bool
	ended := make(chan error, 1)
	go func() { ended <- c.drain(fd, &finishing) }()
	return func() error {
		defer func() { _ = unix.Close(fd) }()
		finishing.Store(true)
		err := <-ended
		if stats, _ := unix.GetsockoptTpacketStats(fd, unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil && stats.Drops > 0 {
			err = fmt.Errorf("the capture missed %d packets: run as root, or raise net.core.rmem_max", stats.Drops)
		}
		return err
	}, nil
}

func openPacketSocket() (int, error) {
	device, err := net.InterfaceByName(host.Device)
	if err != nil {
		return -1, err
	}
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, captureBuffer) != nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, captureBuffer)
	}
	all := [2]byte{0, unix.ETH_P_ALL} // in network order
	if err = errors.Join(err,
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TIMESTAMP, 1),
		unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, new(unix.NsecToTimeval(int64(sampleEvery)))),
		unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(notData)), Filter: &notData[0]}),
		unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: *(*uint16)(unsafe.Pointer(&all)), Ifindex: device.Index}),
	); err != nil {
		return -1, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

// drain writes packets until none comes for a while after finishing is set.
func (c *Capture) drain(fd int, finishing *atomic.Bool) error {
	var stamp struct {
		unix.Cmsghdr
		unix.Timeval
	}
	data, control := make([]byte, snapLen), unsafe.Slice((*byte)(unsafe.Pointer(&stamp)), unsafe.Sizeof(stamp))
	for {
		last := finishing.Load()
		n, _, _, _, err := unix.Recvmsg(fd, data, control, unix.MSG_TRUNC)
		switch {
		case err == nil:
			info := gopacket.CaptureInfo{Timestamp: time.Unix(stamp.Unix()), Length: n, CaptureLength: min(n, snapLen)}
			if err := c.file.WritePacket(info, data[:info.CaptureLength]); err != nil {
				return err
			}
		case errors.Is(err, unix.EAGAIN) && last:
			return nil
		case !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR):
			return os.NewSyscallError("recvmsg", err)
		}
	}
}
