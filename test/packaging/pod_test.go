//go:build packaging

package packaging

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// pod is the part of a pod that bears on how its container runs.
type pod struct {
	Metadata struct{ Annotations map[string]string }
	Spec     struct {
		HostNetwork bool
		Containers  []podContainer
		Volumes     []volume
	}
}

type volume struct {
	Name     string
	HostPath struct{ Path, Type string }
}

type podContainer struct {
	Image string
	Args  []string
	Env   []variable
	Ports []struct {
		Name          string
		ContainerPort uint16
	}
	LivenessProbe, ReadinessProbe probe
	Resources                     struct{ Limits map[string]string }
	SecurityContext               securityContext
	VolumeMounts                  []struct{ Name, MountPath string }
}

type variable struct {
	Name, Value string
	ValueFrom   struct{ FieldRef struct{ FieldPath string } }
}

type probe struct{ HTTPGet struct{ Path, Port string } }

type securityContext struct {
	RunAsUser                                        uint32
	Capabilities                                     struct{ Add, Drop []string }
	AllowPrivilegeEscalation, ReadOnlyRootFilesystem bool
	SeccompProfile                                   struct{ Type string }
}

// UnmarshalJSON refuses a right or a restriction that the tests would not apply.
func (s *securityContext) UnmarshalJSON(text []byte) error {
	type plain securityContext
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	return decoder.Decode((*plain)(s))
}

func (p *pod) container() *podContainer { return &p.Spec.Containers[0] }

// node stands in for a kubelet and the container engine beneath it: CRI-O if the runtime is crun, and containerd if it is runc.
type node struct {
	*rig.Machine
	runtime ociRuntime
	image   *image
	// run is the node's /run.
	run string
}

// runningPod is a pod on a node.
type runningPod struct {
	*container
	*podContainer
}

func (n *node) start(t *testing.T, p *pod) runningPod {
	t.Helper()
	c := p.container()
	if c.Image != n.image.name {
		t.Fatalf("the pod asks for the image %s, and the node has %s", c.Image, n.image.name)
	}
	s := newSpec(t, n.image.root, n.image.Entrypoint...)
	n.setArguments(s, c)
	n.setDevices(t, s, p)
	if p.Spec.HostNetwork {
		s.useHostNetwork()
	}
	rights := c.SecurityContext
	if !slices.Equal(rights.Capabilities.Drop, []string{"ALL"}) || rights.SeccompProfile.Type != "RuntimeDefault" {
		t.Fatalf("the container has more rights than it lists: %+v", rights)
	}
	s.grant(rights.Capabilities.Add...)
	s.Process.User.UID, s.Process.NoNewPrivileges, s.Root.Readonly = rights.RunAsUser, !rights.AllowPrivilegeEscalation, rights.ReadOnlyRootFilesystem
	s.Linux.Seccomp = defaultSeccomp(t, s.Process.Capabilities.Bounding)
	const memlock = 8 << 20 // what an engine inherits from systemd
	s.Process.Rlimits = append(s.Process.Rlimits, specs.POSIXRlimit{Type: "RLIMIT_MEMLOCK", Soft: memlock, Hard: memlock})
	return runningPod{s.start(t, n.Machine, n.runtime), c}
}

// setArguments expands $(NAME), for which a variable may use only those before it.
func (n *node) setArguments(s *spec, c *podContainer) {
	s.Process.Env = slices.Clone(n.image.Env)
	var known []string
	for _, v := range c.Env {
		value := strings.NewReplacer(known...).Replace(v.Value)
		if v.ValueFrom.FieldRef.FieldPath == "status.hostIP" {
			value = n.IPv4.String()
		}
		s.Process.Env, known = append(s.Process.Env, v.Name+"="+value), append(known, "$("+v.Name+")", value)
	}
	for _, arg := range c.Args {
		s.Process.Args = append(s.Process.Args, strings.NewReplacer(known...).Replace(arg))
	}
}

func (n *node) setDevices(t *testing.T, s *spec, p *pod) {
	t.Helper()
	for _, mount := range p.container().VolumeMounts {
		source := p.Spec.Volumes[slices.IndexFunc(p.Spec.Volumes, func(v volume) bool { return v.Name == mount.Name })].HostPath
		if source.Type == "DirectoryOrCreate" {
			source.Path = strings.Replace(source.Path, "/run", n.run, 1)
			n.Run(t, "mkdir -p %s", source.Path)
		}
		s.bind(source.Path, mount.MountPath)
	}
	if path := p.Metadata.Annotations["io.kubernetes.cri-o.Devices"]; path != "" && n.runtime != runc {
		s.addDevice(t, n.Machine, path)
	}
	for resource := range p.container().Resources.Limits {
		if strings.HasPrefix(resource, "rdma/") { // as the device plug-in does
			for path := range strings.FieldsSeq(n.Run(t, "ls /dev/infiniband/u*")) {
				s.addDevice(t, n.Machine, path)
			}
		}
	}
}

// defaultSeccomp returns CRI-O's and podman's profile, for a container with these capabilities.
func defaultSeccomp(t *testing.T, capabilities []string) *specs.LinuxSeccomp {
	t.Helper()
	need.Tools(t, "skopeo") // the file comes with it
	type condition struct{ Caps, Arches []string }
	profile := decodeFile[struct {
		specs.LinuxSeccomp
		Syscalls []struct {
			specs.LinuxSyscall
			Includes, Excludes condition
		}
	}](t, "/usr/share/containers/seccomp.json")

	held := func(c string) bool { return slices.Contains(capabilities, c) }
	result := &profile.LinuxSeccomp
	for _, rule := range profile.Syscalls {
		if slices.Contains(rule.Names, "bpf") {
			rule.Names = slices.DeleteFunc(rule.Names, func(name string) bool { return name == "bpf" })
		}
		if len(rule.Names) > 0 && !slices.ContainsFunc(rule.Excludes.Caps, held) &&
			(rule.Includes.Caps == nil || slices.ContainsFunc(rule.Includes.Caps, held)) &&
			(rule.Includes.Arches == nil || slices.Contains(rule.Includes.Arches, runtime.GOARCH)) {
			result.Syscalls = append(result.Syscalls, rule.LinuxSyscall)
		}
	}
	// Debian 12's copy is older than the rule, which containerd has too, that CAP_BPF allows this call.
	if held("CAP_BPF") {
		result.Syscalls = append(result.Syscalls, specs.LinuxSyscall{Names: []string{"bpf"}, Action: specs.ActAllow})
	}
	return result
}

// probe does what the kubelet does for a pod on the host's network, and returns the answer's text.
func (p runningPod) probe(how probe) (passed bool, text string) {
	var address netip.AddrPort
	for _, port := range p.Ports {
		if port.Name == how.HTTPGet.Port {
			address = netip.AddrPortFrom(p.machine.IPv4, port.ContainerPort)
		}
	}
	client := http.Client{Timeout: patience, Transport: &http.Transport{
		DialContext: func(_ context.Context, network, address string) (conn net.Conn, err error) {
			err = p.machine.Host.Do(func() (err error) { conn, err = net.DialTimeout(network, address, patience); return err })
			return conn, err
		},
	}}
	response, err := client.Get("http://" + address.String() + how.HTTPGet.Path)
	if err != nil {
		return false, err.Error()
	}
	defer func() { _ = response.Body.Close() }()
	body, _ := io.ReadAll(response.Body)
	return response.StatusCode < http.StatusBadRequest, string(body)
}

// await waits until the pod is alive, and ready or not, with these words in the answer.
func (p runningPod) await(t *testing.T, ready bool, words string) {
	t.Helper()
	lab.Eventually(t, rig.Patience, func() error {
		if p.Ended() {
			t.Fatalf("the container has ended: %v", p.Wait())
		}
		if alive, why := p.probe(p.LivenessProbe); !alive {
			return fmt.Errorf("the pod is not alive: %s", why)
		}
		if got, text := p.probe(p.ReadinessProbe); got != ready || !strings.Contains(text, words) {
			return fmt.Errorf("the pod's readiness is %v: %s", got, text)
		}
		return nil
	})
}
