//go:build ib && long

package ib

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func (g *guest) availableMiB() int {
	g.t.Helper()
	return g.figure(`awk '/^MemAvailable:/ { print int($2 / 1024) }' /proc/meminfo`)
}

// leaveAvailable fills a tmpfs until the guest has only so much memory available. The test fails if anything is killed from then on.
func (g *guest) leaveAvailable(mib int) {
	g.t.Helper()
	const kills = `awk '/^oom_kill / { print $2 }' /proc/vmstat`
	before := g.figure(kills)
	g.run("mkdir -p /run/hog && mount -t tmpfs -o size=100%% hog /run/hog")
	g.t.Cleanup(func() {
		g.run("umount /run/hog")
		lab.Check(g.t, equal(g.figure(kills), before))
	})
	for n, excess := 0, g.availableMiB()-mib; excess > 0; n, excess = n+1, g.availableMiB()-mib {
		g.run("fallocate -l %dM /run/hog/%d", excess, n)
	}
}

func TestLongKernelsFlowsToAHostShortOfMemory(t *testing.T) {
	need.Tools(t, "iperf3", "fallocate")
	const size = 100e6
	s := newSubnet(t)
	k := s.b.kernel(datapath.Connected)
	server := s.a.start("exec iperf3 -s -i 0 --forceflush")
	server.Await(t, rig.Patience, "listening")
	s.a.leaveAvailable(40)
	d := s.a.daemon("--cm qp1")
	k.reach(d.ip4, large)

	k.start("exec iperf3 -c %v -P 16 -i 0 -t 0", d.ip4)
	defer func() { // ib_ipoib warns, and leaks its QP, if it is unloaded with sends in flight
		_ = server.Stop(rig.Kill)
		rig.Finish(t, k.start("while ss -Htn dst %v | grep -q .; do sleep 0.2; done", d.ip4))
		k.reach(d.ip4, large)
	}()
	began := time.Now()
	for part := 1; part <= 10; part++ {
		rig.Finish(t, d.start("until read n </sys/class/net/ibcm0/statistics/rx_bytes && [ $n -gt %d ]; do sleep 0.2; done", part*size/10))
	}
	pinned := d.figure(`awk '/^VmPin:/ { print int($2 / 1024) }' /proc/%d/status`, d.pid())
	t.Logf("100 MB in %v, with %d MiB pinned, %d MiB available and %d RNR NAKs", time.Since(began).Round(time.Second), pinned, d.availableMiB(), d.rnrNaks())
	if pinned > 20 {
		t.Error("it has pinned more than half of what there was")
	}

	d.run("rm /run/hog/*")
	await(t, func() error {
		if s := d.status(); s.SRQ.Flows < 16 || s.SRQ.MemoryBytes < 20<<20 || s.Traffic[datapath.RC].Received.Bytes < size*9/10 {
			return fmt.Errorf("the flows should be on a connection, and have more buffers now: %+v, %+v", s.SRQ, s.Traffic)
		}
		return nil
	})
}

// A guest with little memory left writes through its page cache to NBD over the link, so reclaim depends on the daemon.
func TestLongWritebackOverTheLink(t *testing.T) {
	need.Tools(t, "nbd-server", "nbd-client", "fallocate", "cmp")
	const ramMiB, availableMiB, size = 256, 24, 3 * 256 << 20
	dir := filepath.Dir(lab.Binary)
	data, err := os.Create(dir + "/data")
	lab.Check(t, err)
	_, err = io.CopyN(data, rand.Reader, size)
	lab.Check(t, errors.Join(err, data.Close()))
	machine := rig.SmallGuest(t, ramMiB)
	machine.Run(t, "modprobe nbd")

	for _, c := range []struct{ name, device, serverCM, setUp string }{
		{"Soft-RoCE", "rxe0", "in-band", "true"},
		{"the embedded engine", "eth0", "qp1", "rdma link delete rxe0 && rmmod rdma_rxe"},
	} {
		t.Run(c.name, func(t *testing.T) {
			g, server, disk := &guest{Machine: machine, t: t, number: 1}, rig.Host(t), t.TempDir()+"/disk"
			g.run("%s", c.setUp)
			flags := fmt.Sprintf("--device eth0 --addr 198.51.100.2/24 --cm %s --keep --peer %v", c.serverCM, g.IPv4)
			peer := lab.Daemon(t, server.Host, flags)
			server.Start(t, `truncate -s %d %s; printf '[generic]\nlistenaddr=198.51.100.2\n[disk]\nexportname=%[2]s\n' >%[2]s.conf
				exec nbd-server --dont-fork -C %[2]s.conf`, size, disk)
			d := g.newIface("ibcm0", 1).runDaemon(fmt.Sprintf("--device %s --addr 198.51.100.1/24 --peer %v", c.device, server.IPv4))
			d.reach(netip.MustParseAddr("198.51.100.2"), large)
			g.run("nbd-client -N disk -b 4096 -t 600 198.51.100.2 /dev/nbd0")
			defer g.run("nbd-client -d /dev/nbd0") // while the daemons run
			// As much as the kernel allows may be dirty.
			g.run("echo 90 >/proc/sys/vm/dirty_ratio; echo 80 >/proc/sys/vm/dirty_background_ratio")
			g.leaveAvailable(availableMiB)
			majorFaults := func() int { return g.figure("cut -d' ' -f12 /proc/%d/stat", d.pid()) }
			faults, began := majorFaults(), time.Now()

			writer := g.start("exec dd if=%s of=/dev/nbd0 bs=256k conv=fsync", data.Name())
			for part := int64(1); part < 30; part++ {
				await(t, func() error {
					var stat unix.Stat_t
					if err := unix.Stat(disk, &stat); err != nil || stat.Blocks*512 < part*size/30 {
						return errors.Join(err, fmt.Errorf("%d MiB have been written", stat.Blocks>>11))
					}
					return nil
				})
				if part%10 == 0 { // which breaks every QP
					_ = peer.Stop(syscall.SIGKILL)
					peer = lab.Daemon(t, server.Host, flags)
				}
			}
			rig.Finish(t, writer)
			faults = majorFaults() - faults
			t.Logf("%d MiB in %v; the daemon had %d major faults", size>>20, time.Since(began).Round(time.Second), faults)
			server.Run(t, "cmp %s %s", data.Name(), disk)
			g.run("rm /run/hog/*")
			if n := lab.Status(t, server.Host).Traffic[datapath.RC].Received.Bytes; n < size/4 || faults > 0 {
				t.Errorf("%d bytes came on the last connections, and there were %d major faults", n, faults)
			}
			d.checkFlusher()
		})
	}
}
