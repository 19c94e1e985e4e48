//go:build packaging

package packaging

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// system is a scratch copy of this machine, whose changes stay in memory. It runs systemd, and none of the machine's services.
type system struct {
	*container
	t *testing.T
}

// boot starts a system on a host's network. It has the packages in /media.
func boot(t *testing.T, m *rig.Machine) *system {
	t.Helper()
	need.Tools(t, "/lib/systemd/systemd", "dpkg")
	root := newDir(t)
	s := newSpec(t, root, "/lib/systemd/systemd", "--unit=multi-user.target")
	s.Root.Readonly, s.Process.NoNewPrivileges, s.Process.Rlimits = false, false, nil
	s.Process.Env = append(s.Process.Env, "container=oci")
	s.useHostNetwork()
	s.addDevice(t, m, "/dev/net/tun")
	s.grant(strings.Fields(`CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP MKNOD SYS_ADMIN SYS_CHROOT SYS_PTRACE
		NET_ADMIN NET_BROADCAST NET_RAW BPF PERFMON`)...)
	cgroups := &s.Mounts[slices.IndexFunc(s.Mounts, func(m specs.Mount) bool { return m.Type == "cgroup" })]
	cgroups.Options = []string{"rw"}
	for _, path := range []string{"/run", "/tmp", "/etc/systemd/system"} {
		s.Mounts = append(s.Mounts, specs.Mount{Destination: path, Type: "tmpfs", Source: "tmpfs", Options: []string{"mode=755"}})
	}
	s.bind(scratch, "/media")
	for _, units := range []string{"system-generators", "system/sysinit.target.wants", "system/multi-user.target.wants", "system/timers.target.wants"} {
		s.Linux.MaskedPaths = append(s.Linux.MaskedPaths, "/lib/systemd/"+units)
	}

	overlay := fmt.Sprintf(`unshare --mount sh -ec 'mount -t tmpfs tmpfs %s; cd %[1]s; mkdir upper work
		mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work overlay %[2]s; exec "$@"' sh`, newDir(t), root)
	sys := &system{s.start(t, m, runc, overlay), t}
	lab.Eventually(t, rig.Patience, func() error {
		if sys.Ended() {
			t.Fatalf("systemd has ended: %v", sys.Wait())
		}
		_, err := sys.try(t, "systemctl is-active multi-user.target")
		return err
	})
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(sys.try(t, "journalctl --no-pager"))
		}
	})
	return sys
}

// sh runs a script, which has no single quote, and must succeed.
func (s *system) sh(script string) string {
	s.t.Helper()
	return strings.TrimSpace(s.exec(s.t, "sh -ec '"+script+"'"))
}

func (s *system) expect(script, want string) {
	s.t.Helper()
	if got := s.sh(script); got != want {
		s.t.Errorf("%s: %q, want %q", script, got, want)
	}
}

// dpkg has nobody to answer a question, as in an unattended upgrade. The triggers that it leaves are other packages'.
func (s *system) dpkg(arguments string) string {
	s.t.Helper()
	return s.sh("dpkg --no-triggers " + strings.ReplaceAll(arguments, scratch, "/media") + " </dev/null")
}

const (
	showState = "systemctl show ipoibd --value -p LoadState -p ActiveState -p UnitFileState | sort | xargs"
	showPID   = "systemctl show ipoibd --value -p MainPID"
)

// serve installs a deb, changes its config, and starts the service. The result waits for more TCP from a peer.
func serve(t *testing.T, deb string) (s *system, flows func()) {
	t.Helper()
	own, peer := network(t, unpacked(t, runtime.GOARCH))
	s = boot(t, &rig.Machine{Host: own})
	s.dpkg("--install " + deb)
	s.expect(showState, "disabled inactive loaded")
	s.sh(`sed -i s/256MiB/128MiB/ ` + configPath + `; systemctl enable --now ipoibd`)
	s.expect("ps -o user= -p $("+showPID+")", "ipoibd")
	flows = stream(t, own, peer)
	flows()
	return s, flows
}

func TestInstallAndRemove(t *testing.T) {
	deb := built(t, runtime.GOARCH+".deb")
	s, flows := serve(t, deb)
	s.sh("systemctl reload ipoibd")
	flows()
	files := s.sh("dpkg --listfiles ipoibd | grep ipoibd")

	// Tools that build images run the scripts without a chroot. That must change their root, and not the running system.
	const inOtherRoot = "--root /tmp/other --force-script-chrootless --force-depends "
	s.sh("mkdir -p /tmp/other/etc /tmp/other/var/lib/dpkg")
	s.dpkg(inOtherRoot + "--install " + deb)
	s.expect("cut -d: -f1 /tmp/other/etc/passwd || true", "ipoibd")
	s.dpkg(inOtherRoot + "--purge ipoibd")
	s.expect(showState, "active enabled loaded")

	s.dpkg("--remove ipoibd")
	s.expect(showState, "inactive not-found")
	s.expect("find /etc/systemd/system -name ipoibd.service", "")
	s.expect("grep -c 128MiB "+configPath, "1")

	if out := s.dpkg("--purge ipoibd"); strings.Contains(out, "warning") {
		t.Errorf("dpkg warns:\n%s", out)
	}
	s.expect(fmt.Sprintf("for file in %s; do [ ! -e $file ] || echo $file; done", strings.Join(strings.Fields(files), " ")), "")
}

// releasedDeb builds the package of the Makefile's RELEASE, as its own Makefile does.
func releasedDeb(t *testing.T) string {
	t.Helper()
	need.Tools(t, "git", "make")
	source, dir := inCheckout(t, "."), newDir(t)
	release := regexp.MustCompile(`RELEASE \?= (\w+)`).FindStringSubmatch(run(t, "cat", source+"/Makefile"))[1]
	if exec.Command("git", "-C", source, "cat-file", "-e", release).Run() != nil {
		t.Skipf("this copy has no history, and so not the release %s", release)
	}
	run(t, "git", "clone", "--quiet", "--no-checkout", source, dir)
	run(t, "git", "-C", dir, "checkout", "--quiet", release)
	run(t, "make", "-C", dir, "package", "ARCHES="+runtime.GOARCH, "VERSION=0.0.0-0") // older than this tree, whatever the clock said
	debs, _ := filepath.Glob(dir + "/dist/*.deb")
	return debs[0]
}

// dpkg asks what to do if both the operator and the package have changed the config file. So this fails if the example is edited.
func TestUpgradeKeepsTheConfigAndTheLink(t *testing.T) {
	s, flows := serve(t, releasedDeb(t))
	config, pid, version := s.sh("cat "+configPath), s.sh(showPID), s.sh("ipoibd --version")

	if out := s.dpkg("--install " + built(t, runtime.GOARCH+".deb")); strings.Contains(out, "warning") {
		t.Errorf("dpkg warns:\n%s", out)
	}
	if s.sh("ipoibd --version") == version {
		t.Errorf("the program is still %s", version)
	}
	s.expect("cat "+configPath, config)
	s.expect(showPID, pid)
	s.expect("systemctl show ipoibd --value -p NeedDaemonReload", "no")
	contains(t, s.sh("systemctl reload ipoibd; ipoibd status"), "192.0.2.2")
	flows()

	s.sh("systemctl restart ipoibd")
	s.expect(showState, "active enabled loaded")
	s.expect("readlink /proc/$("+showPID+")/exe", binaryPath)
	flows()
}
