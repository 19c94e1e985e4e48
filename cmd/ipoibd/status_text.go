package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// printStatus lays an interface out as ibstat does a port.
func printStatus(out io.Writer, s datapath.Status, width int) error {
	text := bufio.NewWriter(out)
	line := func(label, value string) { printField(text, fmt.Sprintf("    %-14s", label+":"), value, width) }

	engine := "libibverbs"
	if s.Provider == verbs.Soft {
		engine = "embedded RoCEv2 engine"
	}
	_, _ = fmt.Fprintf(text, "Interface '%s'\n", plain(s.Name))
	line("State", describeState(s))
	for _, p := range s.UnresolvedPeers {
		line("Unresolved", p.Name+": "+p.Error)
	}
	if !s.OnPort() {
		line("Device", s.Device)
		line("MAC", s.MAC.String())
		return text.Flush()
	}
	if s.Loop != "" {
		line("Loop", s.Loop)
	}
	line("Device", fmt.Sprintf("%s (%s)", s.Device, engine))
	line("Mode", fmt.Sprintf("%s, MTU %d (datagrams %d)", s.Mode, s.MTU, s.DatagramMTU))
	line("MAC", s.MAC.String())
	line("Address", s.Address.String())
	line("GID", fmt.Sprintf("%v, QPN %v, P_Key %v", s.GID, s.QPN, s.PKey))
	if class := describeQoS(s); class != "" {
		line("QoS", class)
	}
	if n := s.Subnet; n != nil {
		line("Subnet", fmt.Sprintf("LID %d, SM LID %d, P_Key %v, Q_Key %#x", n.LID, n.SMLID, n.PKey, n.QKey))
		line("SA", describeSA(n))
		if n.Pathd != (verbs.GID{}) {
			line("pathd", fmt.Sprintf("%v: %s", n.Pathd, cmp.Or(n.PathdError, "in use")))
		}
	}
	if s.Mode == datapath.Connected {
		q, r, c := s.SRQ, s.Retries, s.Counters
		line("CM", describeCM(s))
		line("SRQ", describeSRQ(q))
		if s.SRQError != "" {
			line("SRQ error", s.SRQError)
		}
		line("TCP windows", describeWindows(q))
		if q.Policy == srq.Clamp || q.ClampedFlows > 0 {
			line("Clamp", fmt.Sprintf("%d flows held back, %s in excess", q.ClampedFlows, size(q.ExcessBytes)))
		}
		line("RNR", fmt.Sprintf("timer %v, retry %d", verbs.RNRTimerFromCode(r.RNRTimer), r.RNRRetry))
		line("ACK", fmt.Sprintf("timeout %v, retry %d", r.AckTimeout, r.Retry))
		scope := ""
		if s.PortCounters {
			scope = " (the whole port's)"
		}
		line("RNR NAKs", fmt.Sprintf("%s sent, %s received%s", count(c.RNRNaksSent), count(c.RNRNaksReceived), scope))
		line("Retransmits", count(c.Retransmits)+scope)
		line("QP failures", fmt.Sprintf("%d %v, %d %v; reconnects %d", c.RNRRetryExceeded, verbs.RNRRetryExceeded, c.RetryExceeded, verbs.RetryExceeded, c.Reconnects))
	}
	for _, transport := range slices.Sorted(maps.Keys(s.Traffic)) {
		t := s.Traffic[transport]
		line(strings.ToUpper(plain(transport))+" packets", fmt.Sprintf("%d sent (%s), %d received (%s)",
			t.Sent.Packets, size(t.Sent.Bytes), t.Received.Packets, size(t.Received.Bytes)))
	}
	for n, w := range s.Workers {
		line(fmt.Sprint("Worker ", n), fmt.Sprintf("busy %.1f s; %s sent, %s received; %d QPs", w.BusySeconds, size(w.Sent.Bytes), size(w.Received.Bytes), w.Connections))
	}
	if s.Memory.Source != "" {
		line("Memory", describeMemory(s.Memory))
	}
	line("Drops", describeDrops(s.Drops))
	if len(s.Guests) > 0 {
		line("Guests", strconv.Itoa(len(s.Guests)))
	}
	for _, g := range s.Guests {
		_, _ = fmt.Fprintf(text, "        %v  %s\n", g.MAC, plain(g.IP.String()))
	}
	line("Peers", strconv.Itoa(len(s.Peers)))
	for _, p := range s.Peers {
		printPeer(text, p, width)
	}
	return text.Flush()
}

func printPeer(out io.Writer, p datapath.PeerStatus, width int) {
	line := func(label, value string) { printField(out, fmt.Sprintf("        %-11s", label+":"), value, width) }
	_, _ = fmt.Fprintf(out, "    Peer %v\n", p.MAC)
	line("IPs", cmp.Or(describeIPs(p.IPs), "none seen"))
	address := fmt.Sprintf("%v, QPN %v", p.GID, p.QPN)
	if p.LID != 0 {
		address += fmt.Sprintf(", LID %d", p.LID)
	}
	line("GID", address)
	state := fmt.Sprintf("%s, %s; MTU %d, path MTU %d", p.Transport, p.State, p.MTU, p.PathMTU)
	if p.Queued > 0 {
		state += fmt.Sprintf("; %d packets wait", p.Queued)
	}
	line("Transport", state)
	if p.Traffic != (datapath.Traffic{}) || p.Dropped > 0 {
		line("Traffic", fmt.Sprintf("%s sent, %s received; %d packets dropped, %d QPs failed", size(p.Sent.Bytes), size(p.Received.Bytes), p.Dropped, p.RNRRetryExceeded+p.RetryExceeded))
	}
	if p.Outbound != nil {
		line("Outbound", describeRetries(p.Outbound))
	}
	if p.Inbound != nil {
		line("Inbound", describeRetries(p.Inbound))
	}
	if p.LastError != "" {
		line("Last error", describeError(p))
	}
}

// printField writes a value after its label, and goes on beneath itself past width, unless that is 0.
func printField(out io.Writer, label, value string, width int) {
	const minRoom = 20
	rest, room := plain(value), max(width-len(label)-1, minRoom)
	for width > 0 && len(rest) > room {
		fits := rest[:room+1]
		end := strings.LastIndex(fits, "; ") + 1
		end = cmp.Or(end, strings.LastIndex(fits, ", ")+1, strings.LastIndex(fits, " "))
		if end <= 0 {
			break
		}
		_, _ = fmt.Fprintln(out, label, rest[:end])
		label, rest = strings.Repeat(" ", len(label)), rest[end+1:]
	}
	_, _ = fmt.Fprintln(out, label, rest)
}

func size[T int64 | uint64](n T) string { return units.BytesSize(float64(n)) }

func describeState(s datapath.Status) string {
	switch {
	case s.Carrier:
		return "Active"
	case s.CarrierReason != "":
		return "Waiting: " + s.CarrierReason
	}
	return "Down"
}

func describeSRQ(q srq.Stats) string {
	granted := ""
	if q.Policy == srq.Credits {
		granted = fmt.Sprintf(" %d granted,", q.Granted)
	}
	return fmt.Sprintf("%s: %d posted,%s target %d, floor %d; %s of %s", q.Policy, q.Posted, granted, q.Target, q.Floor, size(q.MemoryBytes), size(q.MemoryLimitBytes))
}

func describeWindows(q srq.Stats) string {
	return fmt.Sprintf("%s open, %s uncovered; flows %d", size(q.OpenWindowBytes), size(q.UncoveredBytes), q.Flows)
}

func describeIPs(ips []netip.Addr) string {
	var parts []string
	for _, ip := range ips {
		parts = append(parts, ip.String())
	}
	return strings.Join(parts, ", ")
}

func describeRetries(r *datapath.ConnRetries) string {
	timer, timeout := "unknown", "unknown"
	if r.RNRTimer != nil {
		timer = verbs.RNRTimerFromCode(*r.RNRTimer).String()
	}
	if r.AckTimeout != nil {
		timeout = r.AckTimeout.String()
	}
	return fmt.Sprintf("RNR timer %s, retry %d; ACK timeout %s, retry %d", timer, r.RNRRetry, timeout, r.Retry)
}

func describeError(p datapath.PeerStatus) string {
	if p.LastErrorAgeSeconds == nil {
		return p.LastError
	}
	return fmt.Sprintf("%v ago: %s", time.Duration(*p.LastErrorAgeSeconds)*time.Second, p.LastError)
}

// plain keeps a daemon's text from breaking the layout, or from steering the terminal.
func plain[T ~string](text T) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsGraphic(r) {
			return ' '
		}
		return r
	}, string(text))
}

func describeCM(s datapath.Status) string {
	switch {
	case s.CM == datapath.InBand:
		return "in-band: ipoibd peers get RC, kernel peers get datagrams"
	case s.Provider == verbs.Soft:
		return "QP 1: all peers can get RC"
	}
	return "QP 1, through umad: kernel peers can get RC too"
}

func describeSA(n *datapath.SubnetStatus) string {
	text := fmt.Sprintf("%d paths, %d groups; %d path queries, %d timeouts, %d notices, %d reregistrations",
		n.Paths, n.Groups, n.PathQueries, n.Timeouts, n.Notices, n.Reregistrations)
	if !n.SAAnswers {
		return "silent; " + text
	}
	return text
}

func count(n *uint64) string {
	if n == nil {
		return "unknown"
	}
	return strconv.FormatUint(*n, 10)
}

func describeDrops(drops map[string]uint64) string {
	var parts []string
	for _, reason := range slices.Sorted(maps.Keys(drops)) {
		if n := drops[reason]; n > 0 {
			parts = append(parts, fmt.Sprintf("%s %d", reason, n))
		}
	}
	if len(parts) == 0 {
		return "none"
	}
	return strings.Join(parts, ", ")
}
