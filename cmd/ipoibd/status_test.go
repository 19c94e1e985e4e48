package main

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/packet"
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
		Drops: map[string]uint64{"queue_full": 4, "bad_mad": 1, "stray_mad": 0},
		Peers: []datapath.PeerStatus{
			{MAC: packet.MAC{2, 0, 0, 0, 0, 2}, GID: gid("192.0.2.2"), QPN: 0x11, Transport: datapath.RC, State: datapath.PeerConnected, PathMTU: 4096, MTU: 65520},
			{MAC: packet.MAC{2, 0, 0, 0, 0, 3}, GID: gid("192.0.2.30"), QPN: 0x12, Transport: datapath.UD, State: datapath.PeerBackoff, PathMTU: 1024, MTU: 1020, LastError: "no answer"},
		},
	}
}

func statusText(t *testing.T, s datapath.Status) string {
	t.Helper()
	var text strings.Builder
	if err := printStatus(&text, s); err != nil {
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
    Drops:         bad_mad 1, queue_full 4
    Peers:         2
        MAC                GID                QPN       TRANSPORT  STATE      PATH MTU  MTU    LAST ERROR
        02:00:00:00:00:02  ::ffff:192.0.2.2   0x000011  rc         connected  4096      65520  -
        02:00:00:00:00:03  ::ffff:192.0.2.30  0x000012  ud         backoff    1024      1020   no answer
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
		{func(s *s) { s.Carrier = false }, "Down", "Active"},
		{func(s *s) { s.Carrier, s.CarrierReason = false, "no SM" }, "Down: no SM\n", "Active"},
		{func(s *s) { s.Subnet = &datapath.SubnetStatus{LID: 7, SMLID: 1, PKey: 1, QKey: 0xb1b, SAAnswers: true} }, "LID 7, SM LID 1, P_Key 0x0001, Q_Key 0xb1b", "silent"},
		{func(s *s) { s.Subnet = &datapath.SubnetStatus{Paths: 3} }, "silent; 3 paths", "pathd"},
		{func(s *s) { s.Subnet = &datapath.SubnetStatus{Pathd: s.GID, PathdError: "no answer"} }, "192.0.2.1: no answer", "in use"},
		{func(s *s) { s.Provider = verbs.IBV }, "through umad", "embedded"},
		{func(s *s) { s.CM = datapath.InBand }, "kernel peers get datagrams", "QP 1"},
		{func(s *s) { s.Counters = datapath.Counters{} }, "unknown sent, unknown received", "0 sent"},
		{func(s *s) { s.PortCounters = true }, "7 received (the whole port's)", "reconnects 3 (the"},
		{func(s *s) { s.Retries.RNRTimer = 0 }, "timer 0 (655.36ms)", "(0s)"},
		{func(s *s) { s.Mode = datapath.Datagram }, "datagram, MTU", "SRQ"},
		{func(s *s) { s.Drops, s.Peers = nil, nil }, "none", "TRANSPORT"},
		{func(s *s) { s.SRQError = "100% of\nthe memory" }, "SRQ error:     100% of the memory\n", "%!"},
		{func(s *s) { s.Peers[0].LastError = "first\nsecond\tthird" }, "65520  first second third\n", "\nsecond"},
		{func(s *s) { s.Name = "a\x1b[2Jb" }, "Interface 'a [2Jb'", "\x1b"},
	} {
		status := sampleStatus()
		tc.change(&status)
		if got := statusText(t, status); !strings.Contains(got, tc.has) || strings.Contains(got, tc.lacks) {
			t.Errorf("want %q and no %q in\n%s", tc.has, tc.lacks, got)
		}
	}
}
