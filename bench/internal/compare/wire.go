package compare

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/bench/internal/testbed"
	"github.com/ipoibd/ipoibd/internal/app/host"
)

// wire is the network beneath the paths.
type wire struct {
	hosts int
	// single has each packet cross by itself. Otherwise a veth passes a segmented send whole, and so would drop it whole.
	single bool
	// rate, in bits a second, and roundTrip are those of the way to the second host.
	rate      int64
	roundTrip time.Duration
}

func (w wire) mtu() int {
	if w.roundTrip > 0 {
		return 1500 // wirefilter takes no larger frames
	}
	return testbed.MTU
}

// buildWire makes the trial's hosts, and its wire.
func (t *trial) buildWire(ctx context.Context) error {
	w := t.measure.wire
	if err := t.addHosts(w); err != nil {
		return testbed.WithCure(err)
	}
	if w.single {
		for _, h := range t.hosts {
			if err := withEthtool(h, segmentInSoftware); err != nil {
				return fmt.Errorf("turn segmentation offloads off: %w", err)
			}
		}
	}
	if w.roundTrip > 0 {
		if err := t.delay(ctx, w); err != nil {
			return fmt.Errorf("make the delay: %w", err)
		}
	}
	if w.rate > 0 {
		return testbed.Limit(t.network, t.hosts[1], w.rate)
	}
	return nil
}

func (t *trial) addHosts(w wire) (err error) {
	if w.hosts == 2 && w.rate == 0 && w.roundTrip == 0 {
		pair, err := host.NewPair(w.mtu(), []netip.Prefix{testbed.Underlay(0)}, []netip.Prefix{testbed.Underlay(1)})
		if err == nil {
			t.hosts = []*host.Host{pair.A, pair.B}
		}
		return err
	}
	if t.network, err = host.NewNetwork(w.mtu()); err != nil {
		return err
	}
	for i := range w.hosts {
		h, err := t.network.AddHost(testbed.Underlay(i))
		if err != nil {
			return err
		}
		t.hosts = append(t.hosts, h)
	}
	return nil
}

func withEthtool(h *host.Host, f func(*ethtool.Ethtool) error) error {
	return h.Do(func() error {
		e, err := ethtool.NewEthtool()
		if err != nil {
			return err
		}
		defer e.Close()
		return f(e)
	})
}

func segmentInSoftware(e *ethtool.Ethtool) error {
	features, err := e.Features(host.Device)
	if err != nil {
		return err
	}
	off := map[string]bool{}
	for name := range features {
		if strings.HasSuffix(name, "-segmentation") && name != "tx-generic-segmentation" {
			off[name] = false
		}
	}
	return e.Change(host.Device, off)
}

// lose has each host drop one in every so many packets, at random, as they arrive.
func (t *trial) lose(ctx context.Context, oneIn int) error {
	rules := fmt.Sprintf("add table netdev loss; add chain netdev loss in { type filter hook ingress device %s priority 0; };"+
		"add rule netdev loss in numgen random mod %d 0 drop", host.Device, oneIn)
	for _, h := range t.hosts {
		if _, err := run(ctx, h, "nft", rules); err != nil {
			return err
		}
	}
	return nil
}

// delay moves the second host to a bridge of its own, and joins the two bridges by a TAP on each:
//
//	br0 - near - vde_plug - wirefilter - vde_plug - far - br1
func (t *trial) delay(ctx context.Context, w wire) error {
	sw, second := t.network.Switch, netlink.NewLinkAttrs()
	second.Name, second.MTU, second.Flags = "br1", w.mtu(), net.FlagUp
	if err := sw.Netlink().LinkAdd(&netlink.Bridge{LinkAttrs: second, MulticastSnooping: new(false)}); err != nil {
		return err
	}
	if err := errors.Join(addTAP(sw, "near", host.Bridge), addTAP(sw, "far", second.Name),
		sw.Netlink().LinkSetMaster(named(t.network.Port(t.hosts[1])), named(second.Name))); err != nil {
		return err
	}
	filter := words("wirefilter --delay %d", (w.roundTrip / 2).Milliseconds())
	ring, err := t.startRing(ctx, sw, words("vde_plug tap://near"), filter, words("vde_plug tap://far"), filter)
	if err != nil {
		return err
	}
	return errors.Join(awaitCarrier(ctx, sw, ring[0], "near"), awaitCarrier(ctx, sw, ring[2], "far"))
}

func named(name string) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: name}}
}

// addTAP makes a port that is up before vde_plug opens it, which ends if it finds one down.
func addTAP(h *host.Host, name, bridge string) error {
	// A burst is to wait for the filter, and not be lost before it.
	const queue = 10000
	tap := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: name}, Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI}
	if err := h.Do(func() error { return netlink.LinkAdd(tap) }); err != nil {
		return err
	}
	n := h.Netlink()
	return errors.Join(n.LinkSetTxQLen(tap, queue), n.LinkSetMaster(tap, named(bridge)), n.LinkSetUp(tap))
}

func awaitCarrier(ctx context.Context, h *host.Host, plug *process, name string) error {
	return plug.await(ctx, func() bool {
		link, err := h.Netlink().LinkByName(name)
		return err == nil && link.Attrs().OperState == netlink.OperUp
	})
}

// startRing starts programs that each read what the one before it writes.
func (t *trial) startRing(ctx context.Context, h *host.Host, programs ...[]string) (ring []*process, err error) {
	var ins, outs []*os.File
	for i := range programs {
		// In this mode a pipe never splits a frame, which wirefilter may not survive.
		var fds [2]int
		if err := unix.Pipe2(fds[:], unix.O_DIRECT|unix.O_CLOEXEC); err != nil {
			return nil, os.NewSyscallError("pipe2", err)
		}
		in, out := os.NewFile(uintptr(fds[0]), "in"), os.NewFile(uintptr(fds[1]), "out")
		defer func() { _, _ = in.Close(), out.Close() }()
		ins, outs = append(ins, in), append(outs, out)
		_, _ = unix.FcntlInt(uintptr(fds[1]), unix.F_SETPIPE_SZ, 1<<20) // a smaller one is only slower
		// If all were full, nobody would read again. So the last, which carries ACKs, drops what it has no room for.
		if i == len(programs)-1 {
			if err := unix.SetNonblock(fds[1], true); err != nil {
				return nil, err
			}
		}
	}
	for i, program := range programs {
		cmd := command(ctx, program...)
		cmd.Stdin, cmd.Stdout = ins[i], outs[(i+1)%len(outs)]
		p, err := t.start(h, cmd)
		if err != nil {
			return nil, err
		}
		ring = append(ring, p)
	}
	return ring, nil
}
