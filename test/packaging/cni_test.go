//go:build packaging

package packaging

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"testing"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const plugins = "/usr/lib/cni"

// sandbox is the network namespace of a user's pod.
type sandbox struct {
	*host.Host
	node *node
	path string
	addr netip.Addr
}

// withOwnRun is the start of a command that has the node's /run, where the plug-ins keep their socket.
func (n *node) withOwnRun() string {
	return fmt.Sprintf(`unshare --mount sh -c 'mount --bind %s /run && exec "$@"' sh`, n.run)
}

// attach makes a sandbox, and calls the plug-in of a configuration for it as Multus does, with the addresses that the pod asks for.
func (n *node) attach(t *testing.T, configuration string, ips ...string) *sandbox {
	t.Helper()
	need.Tools(t, plugins+"/macvlan")
	h, err := host.New()
	lab.Check(t, err)
	t.Cleanup(h.Close)
	var namespace *os.File
	lab.Check(t, h.Do(func() (err error) { namespace, err = os.Open("/proc/thread-self/ns/net"); return err }))
	t.Cleanup(func() { _ = namespace.Close() })
	s := &sandbox{Host: h, node: n, path: fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), namespace.Fd())}

	known := decode[struct {
		Type         string
		Capabilities struct{ IPs bool }
	}](t, configuration)
	request := decode[map[string]json.RawMessage](t, configuration)
	if known.Capabilities.IPs {
		request["runtimeConfig"], err = json.Marshal(map[string][]string{"ips": ips})
		lab.Check(t, err)
	}
	text, err := json.Marshal(request)
	lab.Check(t, err)
	result := decode[struct {
		IPs []struct{ Address netip.Prefix }
	}](t, n.Run(t, "echo '%s' | CNI_COMMAND=ADD CNI_CONTAINERID=pod%d CNI_NETNS=%s CNI_IFNAME=net1 CNI_PATH=%s %s %[4]s/%[6]s",
		text, namespace.Fd(), s.path, plugins, n.withOwnRun(), known.Type))
	s.addr = result.IPs[0].Address.Addr()
	return s
}

// start runs a shell command in a container of the pod, whose files are those of root and busybox.
func (s *sandbox) start(t *testing.T, root, command string) *container {
	t.Helper()
	c := newSpec(t, root, "/busybox", "sh", "-c", command)
	c.Linux.Namespaces[c.network()].Path = s.path
	return c.start(t, s.node.Machine, s.node.runtime)
}
