package main

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

func sampleStatus() datapath.Status {
	gid := func(s string) verbs.GID { return verbs.GIDFromAddr(netip.MustParseAddr(s)) }
	return datapath.Status{
		Name: "ibcm0", Provider: verbs.Soft, Device: "eth0", MAC: packet.MAC{2, 0, 0, 0, 0, 1},
		Address: arp.Address{Flags: arp.FlagRC, QPN: 0x48, GID: gid("192.0.2.1")}, GID: gid("192.0.2.1"), QPN: 0x48, PKey: 0x8001,
		Mode: datapath.Connected, MTU: 65520, DatagramMTU: 4092, Carrier: true, CM: datapath.QP1,
		Retries: datapath.Retries{RNRTimer: 18, RNRRetry: 6, AckTimeout: 14, Retry: 5},
		SRQ: srq.Stats{
			Policy: srq.Windows, Posted: 300, Target: 310, Floor: 256, Flows: 2,
			MemoryBytes: 20 << 20, MemoryLimitBytes: 256 << 20, OpenWindowBytes: 3 << 20, UncoveredBytes: 640 << 10,
		},
		Counters: datapath.Counters{
			RNRNaksSent: new(uint64(0)), RNRNaksReceived: new(uint64(7)), Retransmits: new(uint64(8)),
			RNRRetryExceeded: 1, RetryExceeded: 2, Reconnects: 3,
		},
		Traffic: map[datapath.Transport]datapath.Traffic{
			datapath.RC: {Sent: datapath.Volume{Packets: 32, Bytes: 2 << 20}, Received: datapath.Volume{Packets: 16, Bytes: 1 << 10}},
			datapath.UD: {},
		},
		Workers: []datapath.WorkerStatus{{BusySeconds: 1, Connections: 2, Traffic: datapath.Traffic{Sent: datapath.Volume{Bytes: 2 << 20}}}, {}},
		Guests:  []datapath.GuestStatus{{IP: netip.MustParseAddr("198.51.100.77"), MAC: packet.MAC{2, 0, 0, 0, 0, 0x77}}},
		Drops:   map[string]uint64{"queue_full": 4, "bad_mad": 1, "stray_mad": 0},
		Peers: []datapath.PeerStatus{
			{
				MAC: packet.MAC{2, 0, 0, 0, 0, 2}, GID: gid("192.0.2.2"), QPN: 0x11, Transport: datapath.RC, State: datapath.PeerConnected, PathMTU: 4096, MTU: 65520,
				IPs:      []netip.Addr{netip.MustParseAddr("198.51.100.2"), netip.MustParseAddr("2001:db8::2")},
				Outbound: &datapath.ConnRetries{RNRRetry: 4, AckTimeout: new(verbs.Timeout(14)), Retry: 5},
				Inbound:  &datapath.ConnRetries{RNRTimer: new(uint8(18)), RNRRetry: 4, AckTimeout: new(verbs.Timeout(12)), Retry: 3},
			},
			{MAC: packet.MAC{2, 0, 0, 0, 0, 3}, GID: gid("192.0.2.30"), QPN: 0x12, Transport: datapath.UD, State: datapath.PeerBackoff, PathMTU: 1024, MTU: 1020, LastError: "no answer", LastErrorAgeSeconds: new(75.4)},
		},
	}
}

func statusText(t *testing.T, s datapath.Status) string {
	t.Helper()
	var text strings.Builder
	if err := printStatus(&text, s, 0); err != nil {
		t.Fatal(err)
	}
	return text.String()
}

func TestStatusText(t *testing.T) {
	const want = `Interface 'ibcm0'
    State:         Active
    Device:        eth0 (embedded RoCEv2 engine)
    Mode:          connected, MTU 65520 (datagrams 4092)
    MAC:           02:00:00:00:00:01
    Address:       80:00:00:48:00:00:00:00:00:00:00:00:00:00:ff:ff:c0:00:02:01
    GID:           ::ffff:192.0.2.1, QPN 0x000048, P_Key 0x8001
    CM:            QP 1: all peers can get RC
    SRQ:           windows: 300 posted, target 310, floor 256; 20MiB of 256MiB
    TCP windows:   3MiB open, 640KiB uncovered; flows 2
    RNR:           timer 18 (5.12ms), retry 6
    ACK:           timeout 14 (67.109ms), retry 5
    RNR NAKs:      0 sent, 7 received
    Retransmits:   8
    QP failures:   1 IBV_WC_RNR_RETRY_EXC_ERR, 2 IBV_WC_RETRY_EXC_ERR; reconnects 3
    RC packets:    32 sent (2MiB), 16 received (1KiB)
    UD packets:    0 sent (0B), 0 received (0B)
    Worker 0:      busy 1.0 s; 2MiB sent, 0B received; 2 QPs
    Worker 1:      busy 0.0 s; 0B sent, 0B received; 0 QPs
    Drops:         bad_mad 1, queue_full 4
    Guests:        1
        02:00:00:00:00:77  198.51.100.77
    Peers:         2
    Peer 02:00:00:00:00:02
        IPs:        198.51.100.2, 2001:db8::2
        GID:        ::ffff:192.0.2.2, QPN 0x000011
        Transport:  rc, connected; MTU 65520, path MTU 4096
        Outbound:   RNR timer unknown, retry 4; ACK timeout 14 (67.109ms), retry 5
        Inbound:    RNR timer 18 (5.12ms), retry 4; ACK timeout 12 (16.777ms), retry 3
    Peer 02:00:00:00:00:03
        IPs:        none seen
        GID:        ::ffff:192.0.2.30, QPN 0x000012
        Transport:  ud, backoff; MTU 1020, path MTU 1024
        Last error: 1m15s ago: no answer
`
	if got := statusText(t, sampleStatus()); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestStatusTextVaries(t *testing.T) {
	type s = datapath.Status
	for _, tc := range []struct {
		change     func(*s)
		has, lacks string
	}{
		{func(s *s) { s.Peers[0].Sent.Bytes, s.Peers[0].Dropped, s.Peers[0].RetryExceeded = 2048, 3, 4 }, "2KiB sent, 0B received; 3 packets dropped, 4 QPs failed", "Down"},
		{func(s *s) { s.Carrier = false }, "Down", "Active"},
		{func(s *s) { s.Carrier, s.CarrierReason = false, "no SM" }, "Waiting: no SM\n", "Active"},
		{func(s *s) { s.Subnet = &datapath.SubnetStatus{LID: 7, SMLID: 1, PKey: 1, QKey: 0xb1b, SAAnswers: true} }, "LID 7, SM LID 1, P_Key 0x0001, Q_Key 0xb1b", "silent"},
		{func(s *s) { s.Subnet = &datapath.SubnetStatus{Paths: 3} }, "silent; 3 paths", "pathd"},
		{func(s *s) { s.Subnet = &datapath.SubnetStatus{Pathd: s.GID, PathdError: "no answer"} }, "192.0.2.1: no answer", "in use"},
		{func(s *s) { s.Provider = verbs.IBV }, "through umad", "embedded"},
		{func(s *s) { s.CM = datapath.InBand }, "kernel peers get datagrams", "QP 1"},
		{func(s *s) { s.Counters = datapath.Counters{} }, "unknown sent, unknown received", "0 sent,"},
		{func(s *s) { s.PortCounters = true }, "7 received (the whole port's)", "reconnects 3 (the"},
		{func(s *s) { s.Retries.RNRTimer = 0 }, "timer 0 (655.36ms)", "(0s)"},
		{func(s *s) { s.Mode = datapath.Datagram }, "datagram, MTU", "SRQ"},
		{func(s *s) { s.Drops, s.Peers = nil, nil }, "none", "Transport"},
		{func(s *s) { s.SRQError = "100% of\nthe memory" }, "SRQ error:     100% of the memory\n", "%!"},
		{func(s *s) { s.Peers[0].LastError = "first\nsecond\tthird" }, "error: first second third\n", "\nsecond"},
		{func(s *s) { s.Name = "a\x1b[2Jb" }, "Interface 'a [2Jb'", "\x1b"},
	} {
		status := sampleStatus()
		tc.change(&status)
		if got := statusText(t, status); !strings.Contains(got, tc.has) || strings.Contains(got, tc.lacks) {
			t.Errorf("want %q and no %q in\n%s", tc.has, tc.lacks, got)
		}
	}
}
