package doctor_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
)

func writeFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	lab.Check(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

func TestVerdictOnFileAgreesWithRun(t *testing.T) {
	t.Parallel()
	const first = "[[interface]]\ndevice = 'eth0'\nqueues = 1\n"
	const second = first + "[[interface]]\nname = 'second'\nqueues = 1\n"
	for _, tc := range []struct {
		name, file string
		ready      bool
		says       string
	}{
		{"two partitions", second + "device = 'eth0'\npkey = '0x8001'\nmode = 'datagram'", true, "ok Settings: datagram mode, with P_Key 0x8001, on eth0"},
		{"its memory", first + "srq-memory = '2GiB'", true, "take up to 2.1"},
		{"one port by two names", second + "device = '192.0.2.1'", false, "both in partition 0xffff"},
		{"a missing device", second + "device = 'eth9'", false, "FAIL Settings: it would wait"},
		{"the name of another link", first + "name = 'lo'", false, "FAIL Name: lo already exists"},
		{"an address of the network beneath", first + "addr = '192.0.2.7/24'", false, "a subnet of its own"},
		{"a path MTU that is too large", "[[interface]]\ndevice = 'thin'\npath-mtu = 4096", false, "above the 1024"},
		{"a peer of another family", first + "peer = '2001:db8::2'", false, "address family"},
		{"a peer with no route", first + "peer = ['192.0.2.2', '203.0.113.2']", true, "warn Peers: there is no route to 203.0.113.2"},
		{"a peer with no address", first + "peer = 'nobody.invalid'", true, "warn Peers: nobody.invalid has no address"},
		{"a bad key", first + "mut = 1", false, "line 4"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			h, file := newPair(t).A, writeFile(t, tc.file)
			lab.Run(t, h, "ip link add thin up mtu 1500 type veth peer name far")
			lab.Run(t, h, "ip addr add 198.18.0.1/24 dev thin")
			out, ready := root.doctor(t, h, "--config", file)
			p := root.start(t, h, "run", "--config", file)
			lab.Eventually(t, time.Minute, func() error {
				if log := p.Output(); p.Ended() || strings.Contains(log, "msg=ready") && strings.Count(log, "msg=ready")+strings.Count(log, "waiting") >= strings.Count(tc.file, "[[") {
					return nil
				}
				return errors.New("run has neither started nor ended")
			})
			runs := !p.Ended() && !strings.Contains(p.Output(), "waiting")
			if ready != tc.ready || runs != tc.ready || !strings.Contains(out, tc.says) {
				t.Fatalf("ready: the doctor says %v and run %v; want %v, and the words %q", ready, runs, tc.ready, tc.says)
			}
			if _, ready := root.doctor(t, h, "--config", file); ready != tc.ready {
				t.Error("the verdict is another beside the daemon")
			}
		})
	}
}

func TestBesideADaemon(t *testing.T) {
	t.Parallel()
	h := newPair(t).A
	lab.Daemon(t, h, "first --device eth0")
	for _, u := range []user{root, nobody} {
		for _, args := range [][]string{nil, {"eth0"}, {"first"}} {
			if out, passed := u.doctor(t, h, args...); !passed || strings.Contains(out, "FAIL") || !strings.Contains(out, "held by the ipoibd that runs first") {
				t.Errorf("%v fails beside a healthy daemon", args)
			}
		}
	}
	if out, passed := root.doctor(t, h, "--config", writeFile(t, "[[interface]]\ndevice = 'eth0'")); passed || !strings.Contains(out, "FAIL UDP port") {
		t.Error("another daemon's file cannot have the same port")
	}
}

func TestPeerWithFile(t *testing.T) {
	t.Parallel()
	s := newSite(t, false)
	s.do(t, "there: run --device eth0 --pkey 0x8002")
	file := writeFile(t, "[[interface]]\ndevice = '2001:db8::1'\n[[interface]]\nname = 'one'\ndevice = 'eth0'\npkey = '0x8001'\n[[interface]]\nname = 'two'\ndevice = 'eth0'\npkey = '0x8002'")
	if out, passed := root.doctor(t, s.here, "--config", file, "--peer", "192.0.2.2"); !passed || !strings.Contains(out, "two lets it in") {
		t.Error("the interface that shares the peer's family and partition must be tested")
	}
}
