package bench_test

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

func TestMain(m *testing.M) { lab.Main(m) }

func emptyHost(t *testing.T) *host.Host {
	need.Root(t)
	h, err := host.New()
	lab.Check(t, err)
	t.Cleanup(h.Close)
	return h
}

func load(t *testing.T, path string) (r record.Result) {
	t.Helper()
	text, err := os.ReadFile(path)
	lab.Check(t, err)
	lab.Check(t, json.Unmarshal(text, &r))
	return r
}

// sweep runs the built binary once for each case. The table is logged.
func sweep(t *testing.T, flags string) []record.Row {
	t.Helper()
	path := filepath.Join(t.TempDir(), "result.json")
	out := lab.Run(t, emptyHost(t), lab.Binary+" bench rnr --repeats 1 --json "+path+" "+flags)
	t.Log(out[strings.LastIndexByte(out, '\r')+1:])
	rows := load(t, path).Rows
	for _, row := range rows {
		if lost := row.Figures[record.TCPLost]; lost != nil && lost.Max > 0 || row.Figures[record.Goodput].Min == 0 || strings.Contains(row.Note, "no probe") {
			t.Errorf("%+v lost connections, moved nothing, or left the receiver unreachable", row.Case)
		}
	}
	return rows
}

func expect(t *testing.T, row record.Row, f record.Figure, least, most float64) {
	t.Helper()
	if s := row.Figures[f]; s == nil || s.Min < least || s.Max > most {
		t.Errorf("%s under %s is %+v, want %v to %v", f, row.Case.Profile, s, least, most)
	}
}

const many, mib = 1e18, 1 << 20

func TestProfilesUnderAStall(t *testing.T) {
	const load = " --srq-memory 2GiB --senders 4 --stall 300ms --stall-gap 1s -D 1.5"
	rows := append(sweep(t, "--profile kernel,infinite --srq-size 16"+load), sweep(t, "--profile windows,credits"+load)...)
	kernel, infinite, windows, credits := rows[0], rows[1], rows[2], rows[3]
	expect(t, kernel, record.RNRErrors, 1, many)
	expect(t, kernel, record.Reconnect, 1e-6, many)
	expect(t, kernel, record.RNRWait, 0, 0)
	expect(t, kernel, record.PeakMemory, mib, mib)
	expect(t, infinite, record.RNRErrors, 0, 0)
	expect(t, infinite, record.RNRWait, 1e-4, many)
	expect(t, infinite, record.PeakBacklog, 1, 16)
	expect(t, windows, record.RNRNaks, 0, 0)
	expect(t, windows, record.PeakBacklog, 17, many)
	expect(t, windows, record.P999, 0.25, many)
	expect(t, credits, record.RNRNaks, 0, 0)
}

func TestCountEqualsTsharks(t *testing.T) {
	need.Tools(t, "tshark")
	pcap := filepath.Join(t.TempDir(), "rnr.pcap")
	counted := 0.0
	for _, row := range sweep(t, "--profile kernel,infinite --srq-size 8 --senders 3 -D 1 --pcap "+pcap) {
		counted += row.Figures[record.RNRNaks].Mean
	}
	out, err := exec.Command("tshark", "-r", pcap, "-Y", "infiniband.aeth.syndrome.opcode == 1").Output()
	lab.Check(t, err)
	if seen := bytes.Count(out, []byte("\n")); seen == 0 || float64(seen) != counted {
		t.Errorf("the harness counted %v RNR NAKs, and tshark %d", counted, seen)
	}
}

func TestClampKeepsWindowsWithinTheLimit(t *testing.T) {
	row := sweep(t, "--profile clamp --senders 4 --flows 16 --srq-memory 32MiB -D 1.5")[0]
	expect(t, row, record.PeakWindows, 1, 32*mib)
	expect(t, row, record.RNRNaks, 0, 0)
}

func TestLoadsThatNoWindowBounds(t *testing.T) {
	udp := sweep(t, "--profile windows --senders 2 -D 1 --traffic udp,small,request")[0]
	expect(t, udp, record.ProbesLost, 0, 0.9)
	if udp.Figures[record.TCPRetransmits] != nil || udp.Figures[record.PeakWindows] != nil {
		t.Error("a UDP flood has figures of TCP")
	}
	row := sweep(t, "--profile windows --senders 2 -D 1 --mss 1460 --rate 100Mbit")[0]
	expect(t, row, record.Goodput, 1, 100e6)
	if f := row.Figures; f[record.PeakBacklogBytes].Mean > 1504*f[record.PeakBacklog].Mean {
		t.Errorf("%v messages hold %v bytes", f[record.PeakBacklog].Mean, f[record.PeakBacklogBytes].Mean)
	}
}

func TestCreditsDrawNoNAKUnderAnyLoad(t *testing.T) {
	rows := sweep(t, "--profile credits --senders 2 -D 1 --traffic mixed,udp,small --srq-size 32")
	for _, row := range rows {
		expect(t, row, record.RNRNaks, 0, 0)
	}
	mixed := rows[0]
	all := mixed.Figures[record.Goodput].Mean
	expect(t, mixed, record.SmallGoodput, 1, all)
	expect(t, mixed, record.UDPGoodput, 1, all-mixed.Figures[record.SmallGoodput].Mean-1)
	expect(t, mixed, record.P50, 1e-6, many)
}

func TestSlowLinkIsNotBeaten(t *testing.T) {
	path := filepath.Join(t.TempDir(), "result.json")
	lab.Run(t, emptyHost(t), lab.Binary+" bench rnr --repeats 1 --profile windows --senders 1 --traffic udp --rate 2Mbit -D 1 --json "+path)
	expect(t, load(t, path).Rows[0], record.Goodput, 0, 2e6)
}

func TestTimerCodeZero(t *testing.T) {
	row := sweep(t, "--srq-policy fixed --srq-size 4 --rnr-timer 0 --senders 2 -D 1.5")[0]
	expect(t, row, record.P999, 0.655, many)
}

func TestQueueRestsBetweenBursts(t *testing.T) {
	row := sweep(t, "--profile windows --senders 2 -D 1 --bursts 1 --pause 12s")[0]
	expect(t, row, record.PeakTarget, 257, many)
	expect(t, row, record.RestPosted, 256, 256)
}

func TestInterruptKeepsFinishedRows(t *testing.T) {
	dir := t.TempDir()
	saved, again := filepath.Join(dir, "saved.json"), filepath.Join(dir, "again.json")
	h := emptyHost(t)
	p := lab.Start(t, h, lab.Binary, strings.Fields("bench rnr --profile windows --senders 2 --repeats 1 -D 0.5,600 --json "+saved)...)
	p.Await(t, time.Minute, "load 10m")
	if err := p.Stop(syscall.SIGINT); err == nil || !strings.Contains(p.Output(), "interrupted after 1 of 2") {
		t.Fatalf("it ended with %v", err)
	}
	if r := load(t, saved); len(r.Rows) != 1 || r.Planned != 2 || !r.Receiver.Emulated {
		t.Errorf("%d rows of %d were saved, from %+v", len(r.Rows), r.Planned, r.Receiver)
	}

	lab.Run(t, h, lab.Binary+" bench rnr --from "+saved+" --json "+again+" --html "+dir+"/page.html --csv "+dir+"/rows.csv --plots "+dir)
	first, _ := os.ReadFile(saved)
	second, _ := os.ReadFile(again)
	if files, _ := os.ReadDir(dir); !bytes.Equal(first, second) || len(files) < 5 {
		t.Errorf("drawn again, the result differs, or made only %v", files)
	}
}

func TestFilesOutliveThePipeline(t *testing.T) {
	h, path := emptyHost(t), filepath.Join(t.TempDir(), "result.json")
	gone, pipe, err := os.Pipe()
	lab.Check(t, err)
	lab.Check(t, gone.Close())
	cmd := exec.Command(lab.Binary, strings.Fields("bench rnr --repeats 1 --profile windows --senders 1 -D 0.5 --json "+path)...)
	cmd.Stdout, cmd.Stderr = pipe, pipe
	lab.Check(t, h.Start(cmd))
	lab.Check(t, pipe.Close())
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 1 || len(load(t, path).Rows) != 1 {
		t.Errorf("with nowhere to write its table, it ended with %v", err)
	}
}

func TestNamedPipeGetsTheResult(t *testing.T) {
	h, path := emptyHost(t), filepath.Join(t.TempDir(), "pipe")
	lab.Check(t, syscall.Mkfifo(path, 0o600))
	reader := lab.Start(t, h, "cat", path)
	lab.Start(t, h, lab.Binary, strings.Fields("bench rnr --repeats 1 --profile windows --senders 1 -D 0.5 --csv "+path)...)
	reader.Await(t, time.Minute, "windows")
}

func TestRefusedBeforeItStarts(t *testing.T) {
	h, pcap := emptyHost(t), filepath.Join(t.TempDir(), "old.pcap")
	lab.Check(t, os.WriteFile(pcap, []byte("precious"), 0o600))
	for flags, says := range map[string]string{
		"--congestion nonesuch":     "tcp_available_congestion_control",
		"--json /nonesuch/r.json":   "could not be saved",
		"--json - --csv -":          "its own file",
		"--senders 2 4":             "between commas",
		"-D 1h":                     "--time-limit",
		"--from /dev/null":          "/dev/null",
		"--from r.json --stall 1s":  "measures nothing",
		"-x 1":                      "--device",
		"--plots /dev/null/plots":   "could not be saved",
		"--pcap -":                  "its own file",
		"--pcap OLD --json OLD":     "its own file",
		"--pcap OLD --congestion x": "congestion control",
	} {
		out, err := h.Run(lab.Binary, strings.Fields("bench rnr "+strings.ReplaceAll(flags, "OLD", pcap))...)
		if err == nil || strings.Count(out, "\n") != 1 || !strings.Contains(out, says) {
			t.Errorf("%s: %q, want %q", flags, out, says)
		}
	}
	if left, _ := os.ReadFile(pcap); string(left) != "precious" {
		t.Errorf("a refused sweep left %q of an earlier capture", left)
	}
}
