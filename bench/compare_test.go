package bench_test

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func loadComparison(t *testing.T, path string) (r record.Comparison) {
	t.Helper()
	text, err := os.ReadFile(path)
	lab.Check(t, err)
	lab.Check(t, json.Unmarshal(text, &r))
	return r
}

// compare runs one short round, and requires that each measure has these figures of each path.
func compare(t *testing.T, flags string, want map[string][]record.Figure) record.Comparison {
	t.Parallel()
	need.Tools(t, "iperf3", "sockperf", "socat", "nft", "ping")
	path := filepath.Join(t.TempDir(), "result.json")
	out := lab.Run(t, emptyHost(t), lab.Binary+" bench compare --rounds 1 -D 1 --json "+path+" "+flags)
	t.Log(out[strings.LastIndexByte(out, '\r')+1:])
	r := loadComparison(t, path)
	if len(r.Measures) != len(want) {
		t.Fatalf("%d of %d measures ran", len(r.Measures), len(want))
	}
	for _, m := range r.Measures {
		for _, o := range m.Paths {
			for _, f := range want[m.Name] {
				if o.Figures[f].Median <= 0 {
					t.Errorf("%s of %s has no %s", m.Name, o.Path, f)
				}
			}
		}
	}
	return r
}

func TestCompareEveryPath(t *testing.T) {
	r := compare(t, "--measures flow --other-flags=--mtu=9000 -- --path-mtu 2048", map[string][]record.Figure{"flow": {record.Goodput, record.CPUPerGB}})
	for path, says := range map[record.Path]string{
		record.Underlay: "MTU 9000", record.TwoTAPs: "MTU 65520", record.Socat: "MTU 65000", record.Connected: "--path-mtu 2048; MTU 65520",
		record.MTU1500: "; MTU 1500", record.Datagram: "--mode datagram", record.Other: "/24 --mtu=9000; MTU 9000",
		record.VXLANInside: "MTU 65520; inside it, VXLAN with learning and UDP checksums; MTU 1450",
	} {
		if !slices.ContainsFunc(r.Measures[0].Paths, func(o record.Outcome) bool { return o.Path == path && strings.Contains(o.Settings, says) }) {
			t.Errorf("no path %s has %q", path, says)
		}
	}
}

func TestCompareOtherLoads(t *testing.T) {
	compare(t, "--measures request,udp,busy,ping,freeze --paths connected", map[string][]record.Figure{
		"request": {record.P50, record.P99}, "udp": {record.PacketRate}, "busy": {record.Goodput, record.P50, record.P99},
		"ping": {record.Goodput, record.P99, record.EchoP99}, "freeze": {record.Kept, record.CatchUp},
	})
}

func TestCompareWorkers(t *testing.T) {
	r := compare(t, "--measures workers,pinned-send,pinned-receive --paths workers2", map[string][]record.Figure{
		"workers":     {record.Goodput, record.SentPerCPU, record.ReceivedPerCPU, record.BusiestWorker},
		"pinned-send": {record.Goodput, record.SentPerCPU}, "pinned-receive": {record.Goodput, record.ReceivedPerCPU},
	})
	if settings := r.Measures[0].Paths[0].Settings; !strings.Contains(settings, "--queues 2") {
		t.Errorf("two workers were run as %q", settings)
	}
}

func TestCompareGoesOnWithoutATool(t *testing.T) {
	t.Parallel()
	need.Tools(t, "iperf3")
	h, dir := emptyHost(t), t.TempDir()
	iperf3, _ := exec.LookPath("iperf3")
	lab.Check(t, os.Symlink(iperf3, dir+"/iperf3"))
	command := strings.Fields("PATH=" + dir + " " + lab.Binary + " bench compare --rounds 1 -D 1 --measures flow,request --paths")
	out, err := h.Run("env", append(command, "underlay,socat,wireguard")...)
	lab.Check(t, err)
	for _, says := range []string{"apt install sockperf", "apt install socat", "go install golang.zx2c4.com/wireguard", "bare underlay"} {
		if !strings.Contains(out, says) {
			t.Errorf("no %q in:\n%s", says, out)
		}
	}
	if out, err := h.Run("env", append(command, "socat")...); err == nil || !strings.Contains(out, "nothing is left") {
		t.Errorf("with no path, it says (%v):\n%s", err, out)
	}
}

// session returns the programs of a session that still run.
func session(t *testing.T, id int) (names []string) {
	all, err := procfs.AllProcs()
	lab.Check(t, err)
	for _, p := range all {
		if s, err := p.Stat(); err == nil && s.Session == id && s.State != "Z" {
			names = append(names, s.Comm+" "+strconv.Itoa(s.PID))
		}
	}
	return names
}

func TestCompareInterrupted(t *testing.T) {
	t.Parallel()
	need.Tools(t, "iperf3", "setsid")
	h, dir := emptyHost(t), t.TempDir()
	saved, again := filepath.Join(dir, "saved.json"), filepath.Join(dir, "again.json")
	p := lab.Start(t, h, "setsid", strings.Fields(lab.Binary+" bench compare --measures flow --paths connected --rounds 100 -D 1 --json "+saved)...)
	p.Await(t, time.Minute, "round 2")
	leader := p.Cmd.Process.Pid
	for !strings.Contains(strings.Join(session(t, leader), " "), "iperf3") && !p.Ended() {
		time.Sleep(10 * time.Millisecond)
	}
	lab.Check(t, syscall.Kill(-leader, syscall.SIGINT)) // as a terminal does
	if err := p.Wait(); err == nil || !strings.Contains(p.Output(), "interrupted after") {
		t.Fatalf("it ended with %v", err)
	}
	// The hosts have no names, so they last only as long as a process.
	if left := session(t, leader); len(left) > 0 {
		t.Errorf("it left %v", left)
	}
	if r := loadComparison(t, saved); r.Finished == 0 || r.Planned != 100 || r.Failed() > 0 {
		t.Errorf("%d trials of %d were saved, and %d failed", r.Finished, r.Planned, r.Failed())
	}

	lab.Run(t, h, lab.Binary+" bench compare --from "+saved+" --json "+again+" --html "+dir+"/page.html --plots "+dir)
	first, _ := os.ReadFile(saved)
	second, _ := os.ReadFile(again)
	if _, err := os.Stat(dir + "/overview.svg"); err != nil || !bytes.Equal(first, second) {
		t.Errorf("drawn again, the result differs, or has no plot (%v)", err)
	}
}

func TestCompareRefuses(t *testing.T) {
	t.Parallel()
	need.Tools(t, "iperf3")
	h, missed := emptyHost(t), filepath.Join(t.TempDir(), "missed.json")
	lab.Check(t, os.WriteFile(missed, []byte(`{"version": 1, "benchmark": "compare", "targets": [{"met": true}, {"met": false}]}`), 0o600))
	for flags, says := range map[string]string{
		"--measures flow udp":           "between commas",
		"--rounds 101":                  "1 to 100",
		"-D 500ms":                      "whole seconds",
		"--congestion nonesuch":         "tcp_available_congestion_control",
		"--other /nonesuch":             "--other",
		"--json /nonesuch/r.json":       "could not be saved",
		"--from r.json --rounds 2":      "measures nothing",
		"--paths connected -- --nosuch": "unknown flag --nosuch",
		"--check --from " + missed:      "1 of 2 targets were missed",
	} {
		if out, err := h.Run(lab.Binary, strings.Fields("bench compare "+flags)...); err == nil || !strings.Contains(out, says) {
			t.Errorf("%s: %q, want %q", flags, out, says)
		}
	}
}
