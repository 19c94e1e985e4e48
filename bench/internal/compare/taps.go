package compare

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath"
)

// startTAPs joins two hosts by copying frames between their TAPs, as a card that cost nothing would.
// It is the limit for any daemon on a TAP, so it shares no code with ours.
func startTAPs(ctx context.Context, t *trial, i int) error {
	if err := t.hosts[i].Do(t.openTAP); err != nil {
		return fmt.Errorf("make a TAP: %w", err)
	}
	n := t.hosts[i].Netlink()
	link, err := n.LinkByName(device)
	if err != nil {
		return err
	}
	t.copying.Go(func() {
		<-ctx.Done()
		_ = n.LinkDel(link) // which ends a blocked read, as closing would not
	})
	if i == 1 {
		t.copying.Go(func() { copyFrames(t.taps[0], t.taps[1]) })
		t.copying.Go(func() { copyFrames(t.taps[1], t.taps[0]) })
	}
	return t.linkUp(i, link, datapath.MaxMTU, "a thread for each direction copies frames, with checksum and TCP segmentation offloads")
}

// openTAP keeps the descriptor out of Go's poller, which would wake a second thread for every frame.
func (t *trial) openTAP() error {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("open /dev/net/tun", err)
	}
	t.taps = append(t.taps, fd)
	request, _ := unix.NewIfreq(device) // the name is short enough
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return err
	}
	return unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4|unix.TUN_F_TSO6|unix.TUN_F_TSO_ECN)
}

// copyFrames passes each frame on with its virtio header, until the TAP that it reads is gone.
func copyFrames(to, from int) {
	frame := make([]byte, 128<<10)
	for {
		n, err := unix.Read(from, frame)
		if err == nil {
			_, _ = unix.Write(to, frame[:n]) // a link that is down loses it
		} else if !errors.Is(err, unix.EINTR) {
			return
		}
	}
}
