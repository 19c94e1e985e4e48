package main

import (
	"encoding/json"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/control"
	"github.com/ipoibd/ipoibd/srq"
)

func sampleAt(second int, all ...datapath.Status) jsonReport {
	return jsonReport{Time: time.Date(2030, 1, 2, 3, 4, second, 0, time.UTC), Report: control.Report{Interfaces: all}}
}

func TestWatchFrame(t *testing.T) {
	later := sampleStatus()
	later.Traffic[datapath.RC] = datapath.Traffic{
		Sent: datapath.Volume{Packets: 32 + 20_000, Bytes: 2<<20 + 1_250_000_000}, Received: datapath.Volume{Packets: 17, Bytes: 1<<10 + 52},
	}
	later.Counters.Retransmits, later.Counters.RNRNaksSent = new(uint64(108)), nil
	later.Drops["queue_full"] += 6
	later.Workers[0].BusySeconds += 1.5
	const want = `2030-01-02 03:04:02

Interface 'ibcm0' on eth0: Active
    RC:            out   5.0 Gb/s   10000 pkt/s  in  208.0 b/s     0.5 pkt/s
    UD:            out    0.0 b/s       0 pkt/s  in    0.0 b/s       0 pkt/s
    SRQ:           windows: 300 posted, target 310, floor 256; 20MiB of 256MiB
    TCP windows:   3MiB open, 640KiB uncovered; flows 2
    RNR NAKs/s:    unknown sent, 0 received
    Retransmits/s: 50
    QP failures/s: 0; reconnects 0
    Workers busy:  75% 0%
    Drops/s:       queue_full 3
    Peers:         2; guests 1
    PEER               VIA  STATE      MTU    QUEUED  LAST ERROR
    02:00:00:00:00:03  ud   backoff    1020   0       1m15s ago: no answer
    198.51.100.2       rc   connected  65520  0       -
`
	if got := watchFrame(sampleAt(0, sampleStatus()), sampleAt(2, later), 0); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
	for name, before := range map[string]jsonReport{"first": {}, "restarted": sampleAt(0, later)} {
		if got := watchFrame(before, sampleAt(2, sampleStatus()), 0); strings.Contains(got, "b/s") || !strings.Contains(got, "Drops/s:       -\n") {
			t.Errorf("the %s frame has rates:\n%s", name, got)
		}
	}
}

func TestWatchFitsTheScreen(t *testing.T) {
	s := sampleStatus()
	s.Peers = append(slices.Repeat(s.Peers[:1], 999), s.Peers[1])
	s.Peers[999].LastError = strings.Repeat("語", 100)
	both := sampleAt(0, s, s)
	if got := watchFrame(both, both, 40); strings.Count(got, "\n") != 40 || strings.Count(got, "ago: 語") != 2 || !strings.Contains(got, "and 994 more") {
		t.Errorf("got\n%s", got)
	}
	for _, screen := range [][2]int{{1, 1}, {20, 5}, {80, 24}, {80, 50}} {
		width, height := screen[0], screen[1]
		got := fitScreen(watchFrame(both, both, height), width, height)
		lines := strings.Split(strings.NewReplacer(cursorHome, "", clearLine, "", clearBelow, "", "語", "xx").Replace(got), "\n")
		if len(lines) > height || slices.ContainsFunc(lines, func(l string) bool { return len(l) >= width }) {
			t.Errorf("too much for %v:\n%s", screen, strings.Join(lines, "\n"))
		}
	}
}

func TestStatusWrapsAndLosesNothing(t *testing.T) {
	s := sampleStatus()
	s.SRQError = strings.Repeat("no more memory ", 20)
	s.Peers[0].IPs = slices.Repeat(s.Peers[0].IPs, 10)
	var text strings.Builder
	if err := printStatus(&text, s, 80); err != nil {
		t.Fatal(err)
	}
	for line := range strings.SplitSeq(text.String(), "\n") {
		if len(line) > 80 {
			t.Errorf("too long: %s", line)
		}
	}
	if !slices.Equal(strings.Fields(text.String()), strings.Fields(statusText(t, s))) {
		t.Errorf("other words than unwrapped:\n%s", text.String())
	}
}

func FuzzStatusSteersNoTerminal(f *testing.F) {
	f.Add("\x1b]0;title\a\u009b2J\u202e\x7f\r\t\xff\x9b", uint8(40))
	f.Fuzz(func(t *testing.T, text string, width uint8) {
		s := sampleStatus()
		s.Name, s.Device, s.SRQError, s.Carrier, s.CarrierReason, s.SRQ.Policy = text, text, text, false, text, srq.Policy(text)
		s.Subnet = &datapath.SubnetStatus{Pathd: s.GID, PathdError: text}
		s.Drops[text], s.Traffic[datapath.Transport(text)] = 1, datapath.Traffic{}
		s.Guests[0].IP = netip.IPv6Loopback().WithZone(text)
		s.Peers[0] = datapath.PeerStatus{IPs: []netip.Addr{s.Guests[0].IP}, Transport: datapath.Transport(text), State: datapath.PeerState(text), LastError: text}

		var out strings.Builder
		var back control.Report
		if err := printJSON(&out, sampleAt(0, s), " "); err != nil {
			t.Fatal(err)
		}
		if err := json.Unmarshal([]byte(out.String()), &back); err != nil || back.Interfaces[0].Name != string([]rune(text)) {
			t.Errorf("JSON has changed the name (%v): %s", err, out.String())
		}
		if err := printStatus(&out, s, int(width)); err != nil {
			t.Fatal(err)
		}
		out.WriteString(watchFrame(sampleAt(0, sampleStatus()), sampleAt(1, s), int(width)))
		all := out.String()
		if string([]rune(all)) != all || strings.ContainsFunc(all, func(r rune) bool { return r != '\n' && unicode.IsControl(r) || r == '\u202e' }) {
			t.Errorf("%q", all)
		}
	})
}

func TestWatchIntervalSpellings(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"2": 2 * time.Second, "0.5": 500 * time.Millisecond, "250 MS": 250 * time.Millisecond, "1m": time.Minute,
		"0": 0, "-1": 0, "99ms": 0, "soon": 0, "nan": 0, "": 0,
	} {
		var got watchInterval
		if err := got.UnmarshalText([]byte(text)); time.Duration(got) != want || (err == nil) != (want != 0) {
			t.Errorf("%q gave %v, %v", text, time.Duration(got), err)
		}
	}
}
