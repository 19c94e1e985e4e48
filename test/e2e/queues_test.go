package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestSeveralQueues(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 3)
	hub := nodes[0].start("--queues 5")
	contains(t, hub.run("ip -d link show ibcm0"), "numqueues 4")
	spokes := []*node{nodes[1].start("--queues 2 --mtu 1500"), nodes[2].start("")}
	var all sync.WaitGroup
	for _, spoke := range spokes {
		all.Go(func() { transfer(hub, spoke, spoke.v4, 16*units.MiB) })
		all.Go(func() { transfer(spoke, hub, hub.v6, 16*units.MiB) })
	}
	all.Wait()

	// Deleting it under traffic ends its threads, and the daemon.
	flows := startFlows(spokes[1], hub, 1)
	defer flows.close()
	flows.resume()
	hub.run("ip link del ibcm0")
	if err := hub.daemon.Wait(); err != nil {
		t.Errorf("the daemon ended with %v", err)
	}
}

func TestQueuesNeedATAPThatCanHaveThem(t *testing.T) {
	t.Parallel()
	n := jumbo.hosts(t, 1)[0]
	n.run("ip tuntap add ibcm0 mode tap")
	out, err := n.try(fmt.Sprintf("%s run --device eth0 --queues 2", lab.Binary))
	if err == nil {
		t.Error("it ran")
	}
	contains(t, out, "one queue", "multi_queue")
}

func TestReloadKeepsTheQueuesOfATAPThatIsOutOfReach(t *testing.T) {
	t.Parallel()
	need.Tools(t, "setpriv")
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0].start(""), nodes[1]
	path := filepath.Join(t.TempDir(), "ipoibd.toml")
	write := func(keys string) {
		lab.Check(t, os.WriteFile(path, []byte("[[interface]]\ndevice = \"eth0\"\n"+keys), 0o600))
	}
	write("queues = 2")
	b.daemon = lab.Start(t, b.Host, "setpriv", "--bounding-set", "-all,+net_admin,+bpf", "--inh-caps", "-all", lab.Binary, "run", "--config", path)
	b.logs("msg=ready")
	inside := b.container()
	b.handOver("ibcm0", inside)

	for _, step := range []struct{ keys, says string }{
		{"queues = 4", "line 3: interface ibcm0: the interface is in another network namespace"},
		{"queues = 2\nno-tcp-offload = true", "msg=reloaded"},
	} {
		write(step.keys)
		lab.Check(t, b.daemon.Cmd.Process.Signal(syscall.SIGHUP))
		b.logs(step.says)
		contains(t, inside.run("ip -d link show ibcm0"), "numqueues 2")
		transfer(inside, a, a.v4, units.MiB)
	}
}
