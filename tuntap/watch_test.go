package tuntap

import (
	"errors"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
)

// await follows w until it reports want.
func await(t *testing.T, w *Watcher, want Link) {
	t.Helper()
	defer time.AfterFunc(10*time.Second, w.Close).Stop()
	var last Link
	for last != want {
		link, err := w.Next()
		if err != nil || link == last {
			t.Fatalf("after %+v came %+v, %v; want %+v", last, link, err, want)
		}
		last = link
	}
}

func TestWatcherFollowsEveryChange(t *testing.T) {
	h := newHost(t)
	d := open(t, h, config())
	want := Link{Name: "tap0", MAC: hostMAC, MTU: 65520, Up: true, Carrier: true}
	await(t, d.Watcher(), want)
	// Each change comes while Next is, most likely, already asleep.
	change := func(args ...string) {
		t.Helper()
		done := make(chan error)
		go func() { _, err := h.Run("ip", append([]string{"link"}, args...)...); done <- err }()
		await(t, d.Watcher(), want)
		must(t, <-done)
	}
	want.MTU = 1500
	change("set", "tap0", "mtu", "1500")
	want.MAC = peerMAC
	change("set", "tap0", "address", peerMAC.String())
	for _, want.Carrier = range []bool{false, true} {
		must(t, d.SetCarrier(want.Carrier))
		await(t, d.Watcher(), want)
	}
	want.Up, want.Carrier = false, false
	change("set", "tap0", "down")
	// Leaving a bridge sends an RTM_DELLINK, though nothing is deleted.
	ip(t, h, "link add br0 type bridge")
	want.Master = "br0"
	change("set", "tap0", "master", "br0")
	want.Master = ""
	change("set", "tap0", "nomaster")
	want.Name = "other"
	change("set", "tap0", "name", "other")
	want = Link{Deleted: true}
	change("del", "other")

	time.AfterFunc(10*time.Millisecond, d.Watcher().Close)
	if _, err := d.Watcher().Next(); !errors.Is(err, os.ErrClosed) {
		t.Errorf("Next after Close: %v", err)
	}
}

func TestWatcherSeesTheFarEndOfACable(t *testing.T) {
	newHost(t)
	p, err := host.NewPair(1500, nil, nil)
	must(t, err)
	defer p.Close()
	link, err := p.A.Netlink().LinkByName(host.Device)
	must(t, err)
	var w *Watcher
	must(t, p.A.Do(func() (err error) { w, err = WatchUnderlay(link.Attrs().Index, netip.Addr{}); return err }))
	defer w.Close()
	want := Link{Name: host.Device, MAC: [6]byte(link.Attrs().HardwareAddr), MTU: 1500, Up: true, Speed: Speed{Mbps: 10000}}
	for _, state := range []string{"up", "down", "up"} {
		ip(t, p.B, "link set eth0 "+state)
		want.Carrier = state == "up"
		await(t, w, want)
	}
}

func TestWatcherSurvivesAnOverrun(t *testing.T) {
	h := newHost(t)
	d := open(t, h, Config{Name: "tap0", MAC: hostMAC, MTU: 1500})
	w, link := d.Watcher(), &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: d.Index()}}
	// The smallest buffer holds an event or two.
	must(t, unix.SetsockoptInt(int(w.sockets[0].Fd()), unix.SOL_SOCKET, unix.SO_RCVBUF, 0))
	for round := 1; round <= 20; round++ {
		last := 2000 + 100*round
		done := make(chan error)
		go func() {
			var err error
			for mtu := last - 99; mtu <= last && err == nil; mtu++ {
				err = h.Netlink().LinkSetMTU(link, mtu)
			}
			done <- err
		}()
		if round%2 == 0 { // the overrun is over before Next looks
			must(t, <-done)
		}
		await(t, w, Link{Name: "tap0", MAC: hostMAC, MTU: last})
		if round%2 != 0 {
			must(t, <-done)
		}
	}
}
