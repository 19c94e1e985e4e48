//go:build ib

package ib

import (
	"fmt"
	"net/netip"
	"syscall"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
)

// Sizes of IP packets. The first fits a datagram, and the second needs a connection.
const small, large = 100, datapath.MaxMTU

// iface is an IPoIB interface of a guest, the kernel's or a daemon's. All are on one IP network:
// the daemons' are hosts 1 and 2 there, and the kernel's 11 and 12.
type iface struct {
	*guest
	name     string
	ip4, ip6 netip.Addr
}

func (g *guest) newIface(name string, host int) *iface {
	return &iface{
		guest: g, name: name,
		ip4: netip.MustParseAddr(fmt.Sprint("198.51.100.", host)),
		ip6: netip.MustParseAddr(fmt.Sprint("2001:db8:1::", host)),
	}
}

// kernel loads ib_ipoib, and so ib_cm, and returns ib0 once it has carrier. Its MTU is the largest of that mode.
func (g *guest) kernel(mode datapath.Mode) *iface {
	g.t.Helper()
	g.run("modprobe ib_ipoib")
	k := g.newIface("ib0", 10+g.number)
	k.configure(mode)
	return k
}

// configure brings up an interface of ib_ipoib. Setting the mode sets the MTU.
func (i *iface) configure(mode datapath.Mode) {
	i.t.Helper()
	rig.Finish(i.t, i.start(`set -e; cd /sys/class/net/%s
		echo %v >mode
		ip addr add %v/24 dev %[1]s
		ip addr add %[4]v/64 dev %[1]s nodad
		ip link set %[1]s up
		until read state <operstate && [ $state = up ]; do sleep 0.1; done
		[ %[2]v = datagram ] || echo %[5]d >mtu`, i.name, mode, i.ip4, i.ip6, large))
}

// ping sends one packet of size bytes, which may not be fragmented, and gives the answer a second.
func (i *iface) ping(to netip.Addr, size int) error {
	i.t.Helper()
	headers := 28
	if to.Is6() {
		headers = 48
	}
	_, err := i.try("ping -n -I %s -M do -s %d -c 1 -W 1 %v", i.name, size-headers, to)
	return err
}

// reach pings until it is answered.
func (i *iface) reach(to netip.Addr, size int) {
	i.t.Helper()
	await(i.t, func() error { return i.ping(to, size) })
}

// send sends [bulk] random bytes by TCP to an address of the other guest, and compares their digest there.
func (i *iface) send(to *iface, addr netip.Addr) {
	i.t.Helper()
	i.SendFile(i.t, to.Machine, addr, bulk())
}

// daemon is ipoibd on a guest.
type daemon struct {
	*iface
	process *lab.Process
}

// daemon runs ipoibd on hca0 with its two addresses and these flags, and returns once it has carrier.
func (g *guest) daemon(flags string) *daemon {
	g.t.Helper()
	d := g.startDaemon(flags)
	d.awaitCarrier()
	return d
}

// startDaemon is daemon, but returns once the interface exists.
func (g *guest) startDaemon(flags string) *daemon {
	g.t.Helper()
	i := g.newIface("ibcm0", g.number)
	return i.runDaemon(fmt.Sprintf("--device hca0 --addr %v/24 --addr %v/64 %s", i.ip4, i.ip6, flags))
}

// runDaemon runs `ipoibd run` with no other arguments than these, which must make the interface.
func (i *iface) runDaemon(args string) *daemon {
	i.t.Helper()
	d := &daemon{iface: i, process: i.start("echo pid=$$; exec %s run %s", lab.Binary, args)}
	d.process.Await(i.t, rig.Patience, "msg=ready")
	return d
}

func (d *daemon) awaitCarrier() {
	d.t.Helper()
	await(d.t, func() error {
		_, err := d.try(`read state </sys/class/net/%s/operstate && [ $state != down ] && read on </sys/class/net/%[1]s/carrier && [ $on = 1 ]`, d.name)
		if err != nil && d.process.Ended() {
			d.t.Fatal("the daemon has ended")
		}
		return err
	})
}

func (d *daemon) status() datapath.Status {
	d.t.Helper()
	return lab.ParseStatus(d.t, d.run("%s status %s --json", lab.Binary, d.name))
}

// stop sends SIGTERM, and requires that the daemon ends well.
func (d *daemon) stop() {
	d.t.Helper()
	lab.Check(d.t, d.process.Stop(syscall.SIGTERM))
}

// kill sends SIGKILL.
func (d *daemon) kill() { _ = d.process.Stop(rig.Kill) }

// reload sends SIGHUP.
func (d *daemon) reload() {
	d.t.Helper()
	d.run("kill -HUP %d", d.pid())
}

func (d *daemon) pid() (pid int) {
	d.t.Helper()
	_, err := fmt.Sscanf(d.process.Output(), "pid=%d", &pid)
	lab.Check(d.t, err)
	return pid
}
