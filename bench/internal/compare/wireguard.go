package compare

import (
	"bufio"
	"bytes"
	"context"
	"crypto/ecdh"
	"fmt"
	"net"
	"path/filepath"
	"syscall"

	"github.com/safchain/ethtool"

	"github.com/ipoibd/ipoibd/bench/internal/testbed"
)

func startWireGuard(ctx context.Context, t *trial, i int) error {
	const overhead = 20 + 8 + 32
	// Its control socket is always under /var/run. One of its own needs no root, and leaves no file behind.
	run, err := filepath.EvalSymlinks("/var/run")
	if err != nil {
		return err
	}
	binary, err := wireguard.find()
	if err == nil {
		binary, err = filepath.EvalSymlinks(binary)
	}
	if err != nil {
		return err
	}
	cmd := command(ctx, "sh", "-c", `mount -n -t tmpfs tmpfs "$1" && exec "$0" --foreground `+device, binary, run)
	cmd.SysProcAttr.Unshareflags = syscall.CLONE_NEWNS
	link, err := t.startDaemon(ctx, i, cmd)
	if err != nil {
		return err
	}
	if err := t.configureWireGuard(ctx, i, fmt.Sprintf("/proc/%d/root%s/wireguard/%s.sock", cmd.Process.Pid, run, device)); err != nil {
		return err
	}
	var features map[string]bool
	if err := withEthtool(t.hosts[i], func(e *ethtool.Ethtool) (err error) {
		features, err = e.Features(device)
		return err
	}); err != nil {
		return err
	}
	how := "wireguard-go with its offloads"
	if !features["tx-tcp-segmentation"] {
		how, t.handicap = "wireguard-go without offloads", "This wireguard-go predates its offloads, and is far slower than the current one: "+wireguard.cure+"."
	}
	return t.linkUp(i, link, t.measure.wire.mtu()-overhead, how)
}

// configureWireGuard makes every other host a peer.
func (t *trial) configureWireGuard(ctx context.Context, i int, socket string) error {
	const port = 51820
	request := fmt.Sprintf("set=1\nprivate_key=%x\nlisten_port=%d\n", wireGuardKey(i).Bytes(), port)
	for peer := range t.hosts {
		if peer != i {
			request += fmt.Sprintf("public_key=%x\nendpoint=%v:%d\nallowed_ip=%v/32\n",
				wireGuardKey(peer).PublicKey().Bytes(), testbed.Underlay(peer).Addr(), port, testbed.Overlay(peer).Addr())
		}
	}
	var control net.Conn
	if err := t.daemons[i].await(ctx, func() bool {
		control, _ = net.Dial("unix", socket)
		return control != nil
	}); err != nil {
		return err
	}
	defer func() { _ = control.Close() }()
	_, _ = fmt.Fprintln(control, request) // the answer tells
	if answer, _ := bufio.NewReader(control).ReadString('\n'); answer != "errno=0\n" {
		return fmt.Errorf("wireguard-go answers its settings with %q", answer)
	}
	return nil
}

// wireGuardKey returns the key of a host, which guards nothing.
func wireGuardKey(i int) *ecdh.PrivateKey {
	key, _ := ecdh.X25519().NewPrivateKey(bytes.Repeat([]byte{byte(i + 1)}, 32)) // any 32 bytes are one
	return key
}
