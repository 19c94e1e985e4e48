//go:build packaging

package packaging

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// shipped is the image, and the manifests as a real API server and controller have them.
type shipped struct {
	manifests
	image *image
}

func TestKubernetes(t *testing.T) {
	var s shipped
	t.Run("a cluster takes the manifests", func(t *testing.T) { s.manifests = newCluster(t).apply() })
	if s.cardPod == "" {
		t.Skip("the rest runs what the cluster made")
	}
	s.image = loadImage(t)
	t.Run("the libraries load", s.image.librariesLoad)
	t.Run("pods exchange TCP", s.podsExchangeTCP)
	t.Run("a pod that waits is alive and not ready", s.probesFollowTheDevice)
	t.Run("each right is needed", s.eachRightIsNeeded)
	t.Run("on a card", s.onACard)
}

func (s *shipped) node(t *testing.T, m *rig.Machine, runtime ociRuntime) *node {
	return &node{Machine: m, runtime: runtime, image: s.image, run: newDir(t)}
}

// ready starts the DaemonSet's pod on a node, and waits until it is ready.
func (s *shipped) ready(t *testing.T, n *node) runningPod {
	t.Helper()
	p := n.start(t, decode[*pod](t, s.pod))
	p.await(t, true, "ok")
	return p
}

// sendFile has a container of one pod send random bytes to a container of another, which prints their digest.
func sendFile(t *testing.T, from, to *sandbox) {
	t.Helper()
	need.Tools(t, "/bin/busybox")
	root, data := newDir(t), make([]byte, 16<<20)
	_, _ = rand.Read(data)
	lab.Check(t, os.WriteFile(root+"/data", data, 0o600))
	run(t, "cp", "/bin/busybox", root)
	receiver := to.start(t, root, "/busybox nc -l -p 5001 -e /busybox sha256sum")
	sender := from.start(t, root, fmt.Sprintf("until /busybox nc %v 5001 </data; do /busybox sleep 0.1; done", to.addr))
	contains(t, rig.Finish(t, sender.Process), fmt.Sprintf("%x", sha256.Sum256(data)))
	lab.Check(t, receiver.ended(t))
}

func (s *shipped) podsExchangeTCP(t *testing.T) {
	need.Tools(t, "dnsmasq", "ping")
	a, b := s.node(t, rig.Host(t), crun), s.node(t, rig.Host(t), runc)
	daemons := map[*node]runningPod{a: s.ready(t, a), b: s.ready(t, b)}
	first, second := a.attach(t, s.networks["static"], "198.51.100.1/24"), b.attach(t, s.networks["static"], "198.51.100.2/24")
	sendFile(t, first, second)
	sendFile(t, second, first)
	lab.Run(t, first.Host, "ping -c 1 -w 30 -M do -s 65492 198.51.100.2")
	for _, d := range daemons {
		if got := lab.ParseStatus(t, d.exec(t, "ipoibd status --json")).Traffic["rc"].Received.Bytes; got < 8<<20 {
			t.Errorf("only %d bytes came by connections", got)
		}
	}

	// A connection between pods outlasts a rollout, and a daemon that is killed.
	flows := stream(t, first.Host, second.Host)
	flows()
	lab.Check(t, daemons[a].Stop(syscall.SIGTERM))
	s.ready(t, a)
	flows()
	b.Run(t, "%s kill it KILL", daemons[b].runtime)
	if daemons[b].ended(t) == nil {
		t.Error("the daemon was not killed")
	}
	s.ready(t, b)
	flows()

	lab.Start(t, first.Host, "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--leasefile-ro", "--no-ping", "--interface=net1",
		"--dhcp-range=198.51.100.100,198.51.100.199").Await(t, patience, "IP range")
	b.Start(t, "exec %s %s/dhcp daemon", b.withOwnRun(), plugins)
	lab.Eventually(t, patience, func() error { _, err := os.Stat(b.run + "/cni/dhcp.sock"); return err })
	sendFile(t, first, b.attach(t, s.networks["dhcp"]))
}

func (s *shipped) probesFollowTheDevice(t *testing.T) {
	n := s.node(t, rig.Host(t), crun)
	manifest := decode[*pod](t, s.pod)
	manifest.setDevice("late0")
	p := n.start(t, manifest)
	p.await(t, false, "late0")
	n.Run(t, "ip link add late0 up type veth peer name far0 && ip addr add 203.0.113.1/24 dev late0 && ip link set far0 up")
	p.await(t, true, "ok")
	n.Run(t, "ip link set far0 down")
	p.await(t, false, "ibcm0 is waiting: late0 has no carrier")
}

func (p *pod) setDevice(name string) {
	env := p.container().Env
	env[slices.IndexFunc(env, func(v variable) bool { return v.Name == "DEVICE" })].Value = name
}

func (p *pod) drop(capability string) {
	add := &p.container().SecurityContext.Capabilities.Add
	*add = slices.DeleteFunc(*add, func(c string) bool { return c == capability })
}

// requireCapabilities keeps a capability out of the manifest until there is a trial without it.
func (p *pod) requireCapabilities(t *testing.T, tried ...string) {
	t.Helper()
	if got := p.container().SecurityContext.Capabilities.Add; !slices.Equal(got, tried) {
		t.Errorf("the pod has %v, and only %v are shown to be needed", got, tried)
	}
}

func (p runningPod) requireFailure(t *testing.T, reason string) {
	t.Helper()
	if p.ended(t) == nil {
		t.Error("the container does not fail")
	}
	contains(t, p.Output(), reason)
}

func (s *shipped) eachRightIsNeeded(t *testing.T) {
	decode[*pod](t, s.pod).requireCapabilities(t, "NET_ADMIN", "BPF")
	for right, c := range map[string]struct {
		runtime ociRuntime
		remove  func(*pod)
		want    string
	}{
		"NET_ADMIN": {crun, func(p *pod) { p.drop("NET_ADMIN") }, "CAP_NET_ADMIN"},
		"root": {crun, func(p *pod) {
			p.container().SecurityContext.RunAsUser = 65534
			p.container().VolumeMounts = nil // without udev, the node's file is root's alone, which would be another fault
		}, "CAP_NET_ADMIN"},
		"the host network": {crun, func(p *pod) { p.Spec.HostNetwork = false }, "cannot assign requested address"},
		"the mount":        {runc, func(p *pod) { p.container().VolumeMounts = nil }, "/dev/net/tun: no such file"},
	} {
		t.Run(right, func(t *testing.T) {
			manifest := decode[*pod](t, s.pod)
			c.remove(manifest)
			s.node(t, rig.Host(t), c.runtime).start(t, manifest).requireFailure(t, c.want)
		})
	}
	t.Run("BPF", func(t *testing.T) {
		for dropped, want := range map[string]int{"": 2, "BPF": 1} {
			manifest := decode[*pod](t, s.pod)
			manifest.drop(dropped)
			manifest.container().Args = append(manifest.container().Args, "--queues=2")
			p := s.node(t, rig.Host(t), crun).start(t, manifest)
			p.await(t, true, "ok")
			if got := len(lab.ParseStatus(t, p.exec(t, "ipoibd status --json")).Workers); got != want {
				t.Errorf("without %q there are %d workers, want %d", dropped, got, want)
			}
		}
	})
}

// onACard runs the pod for cards on Linux's Soft-RoCE, through the image's libibverbs and its provider.
func (s *shipped) onACard(t *testing.T) {
	card, peer := s.node(t, rig.Guest(t), crunInGuest), s.node(t, rig.Host(t), crun)
	onRXE := func() *pod {
		manifest := decode[*pod](t, s.cardPod)
		manifest.setDevice("rxe0")
		return manifest
	}
	onRXE().requireCapabilities(t, "NET_ADMIN", "BPF", "IPC_LOCK")
	p := card.start(t, onRXE())
	s.ready(t, peer)
	p.await(t, true, "ok")
	card.Run(t, "ip addr add 198.51.100.1/24 dev ibcm0")
	t.Cleanup(func() { card.Run(t, "ip link del ibcm0") })
	other := peer.attach(t, s.networks["static"], "198.51.100.2/24")
	lab.Eventually(t, rig.Patience, func() error {
		_, _ = other.Run("ping", "-c", "1", "-W", "2", "-s", "60000", "198.51.100.1") // the first may go as datagrams
		status := lab.ParseStatus(t, p.exec(t, "ipoibd status --json"))
		if rc := status.Traffic["rc"]; status.Provider != "ibv" || min(rc.Sent.Bytes, rc.Received.Bytes) < 60000 {
			return fmt.Errorf("the connections of %v have carried %+v", status.Provider, rc)
		}
		return nil
	})
	lab.Check(t, p.Stop(syscall.SIGTERM))
	if record := card.Run(t, "ls %s/ipoibd", card.run); !strings.HasPrefix(record, "neighbors-") {
		t.Errorf("the node keeps %q for the next pod", record)
	}

	for want, remove := range map[string]func(*pod){
		"too little lockable memory":         func(p *pod) { p.drop("IPC_LOCK") },
		"no permission to open /dev/net/tun": func(p *pod) { clear(p.Metadata.Annotations) },
	} {
		manifest := onRXE()
		remove(manifest)
		card.start(t, manifest).requireFailure(t, want)
	}
}
