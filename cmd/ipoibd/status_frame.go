package main

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/datapath"
)

// watchFrame describes a report, with the rates since the one before. Unless
// height is 0, it leaves out the peers that would not fit in so many lines.
func watchFrame(before, now jsonReport, height int) string {
	var text strings.Builder
	fmt.Fprintln(&text, now.Time.Format(time.DateTime))
	if now.Error != "" {
		fmt.Fprintln(&text, now.Error)
	}
	heads := make([]string, len(now.Interfaces))
	room := height - strings.Count(text.String(), "\n")
	for n, s := range now.Interfaces {
		var then datapath.Status
		per := rates(0)
		if at := slices.IndexFunc(before.Interfaces, func(b datapath.Status) bool { return b.Address == s.Address }); at >= 0 {
			then = before.Interfaces[at]
			if !restarted(then, s) {
				per = rates(now.Time.Sub(before.Time))
			}
		}
		heads[n] = watchHead(then, s, per)
		room -= strings.Count(heads[n], "\n")
	}
	for n, s := range now.Interfaces {
		lines := math.MaxInt
		if height > 0 {
			lines = room / (len(heads) - n)
		}
		peers := watchPeers(s.Peers, lines)
		room -= strings.Count(peers, "\n")
		text.WriteString(heads[n] + peers)
	}
	return text.String()
}

// restarted reports whether the counters have begun again.
func restarted(then, now datapath.Status) bool {
	for transport, was := range then.Traffic {
		if is := now.Traffic[transport]; is.Sent.Packets < was.Sent.Packets || is.Received.Packets < was.Received.Packets {
			return true
		}
	}
	return false
}

// rates is the time between two readings of the counters, or 0 if there was only one.
type rates time.Duration

func (r rates) format(then, now uint64, text func(perSecond float64) string) string {
	if r <= 0 || now < then {
		return "-"
	}
	return text(float64(now-then) / time.Duration(r).Seconds())
}

func (r rates) events(then, now uint64) string {
	return r.format(then, now, func(n float64) string {
		if n > 0 && n < 10 {
			return fmt.Sprintf("%.2g", n)
		}
		return fmt.Sprintf("%.0f", n)
	})
}

func (r rates) known(then, now *uint64) string {
	if now == nil {
		return "unknown"
	}
	if then == nil {
		return "-"
	}
	return r.events(*then, *now)
}

func (r rates) volume(then, now datapath.Volume) string {
	bits := r.format(then.Bytes, now.Bytes, func(n float64) string {
		return units.CustomSize("%.1f %s", 8*n, 1000, []string{"b/s", "kb/s", "Mb/s", "Gb/s", "Tb/s"})
	})
	return fmt.Sprintf("%10s %7s pkt/s", bits, r.events(then.Packets, now.Packets))
}

// busy gives each worker's part of a core.
func (r rates) busy(then, now []datapath.WorkerStatus) string {
	if r <= 0 || len(then) != len(now) {
		return "-"
	}
	var parts []string
	for n, w := range now {
		parts = append(parts, fmt.Sprintf("%.0f%%", 100*max(w.BusySeconds-then[n].BusySeconds, 0)/time.Duration(r).Seconds()))
	}
	return strings.Join(parts, " ")
}

func watchHead(then, s datapath.Status, per rates) string {
	var text strings.Builder
	line := func(label, value string) { printField(&text, fmt.Sprintf("    %-14s", label+":"), value, 0) }
	fmt.Fprintf(&text, "\n%s\n", plain(fmt.Sprintf("Interface '%s' on %s: %s", s.Name, s.Device, describeState(s))))
	for _, transport := range slices.Sorted(maps.Keys(s.Traffic)) {
		was, is := then.Traffic[transport], s.Traffic[transport]
		line(strings.ToUpper(plain(transport)), fmt.Sprintf("out %s  in %s", per.volume(was.Sent, is.Sent), per.volume(was.Received, is.Received)))
	}
	if was, is := then.Counters, s.Counters; s.Mode == datapath.Connected {
		line("SRQ", describeSRQ(s.SRQ))
		line("TCP windows", describeWindows(s.SRQ))
		line("RNR NAKs/s", fmt.Sprintf("%s sent, %s received", per.known(was.RNRNaksSent, is.RNRNaksSent), per.known(was.RNRNaksReceived, is.RNRNaksReceived)))
		line("Retransmits/s", per.known(was.Retransmits, is.Retransmits))
		line("QP failures/s", fmt.Sprintf("%s; reconnects %s",
			per.events(was.RNRRetryExceeded+was.RetryExceeded, is.RNRRetryExceeded+is.RetryExceeded), per.events(was.Reconnects, is.Reconnects)))
	}
	if len(s.Workers) > 0 {
		line("Workers busy", per.busy(then.Workers, s.Workers))
	}
	var drops []string
	for _, reason := range slices.Sorted(maps.Keys(s.Drops)) {
		if was, is := then.Drops[reason], s.Drops[reason]; per > 0 && is > was {
			drops = append(drops, reason+" "+per.events(was, is))
		}
	}
	line("Drops/s", cmp.Or(strings.Join(drops, ", "), per.events(0, 0)))
	line("Peers", fmt.Sprintf("%d; guests %d", len(s.Peers), len(s.Guests)))
	return text.String()
}

// watchPeers is a table of at most so many lines, with the latest errors first.
func watchPeers(peers []datapath.PeerStatus, lines int) string {
	if len(peers) == 0 || lines < 2 {
		return ""
	}
	age := func(p datapath.PeerStatus) float64 {
		switch {
		case p.LastError == "":
			return math.Inf(1)
		case p.LastErrorAgeSeconds == nil:
			return 0
		}
		return *p.LastErrorAgeSeconds
	}
	peers = slices.Clone(peers)
	slices.SortStableFunc(peers, func(a, b datapath.PeerStatus) int { return cmp.Compare(age(a), age(b)) })
	more := ""
	if len(peers) > lines-1 {
		peers, more = peers[:lines-2], fmt.Sprintf("    and %d more\n", len(peers)-(lines-2))
	}

	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "    PEER\tVIA\tSTATE\tMTU\tQUEUED\tLAST ERROR")
	for _, p := range peers {
		name := p.MAC.String()
		if len(p.IPs) > 0 {
			name = p.IPs[0].String()
		}
		_, _ = fmt.Fprintf(table, "    %s\t%s\t%s\t%d\t%d\t%s\n", plain(name), plain(p.Transport), plain(p.State), p.MTU, p.Queued, plain(cmp.Or(describeError(p), "-")))
	}
	_ = table.Flush() // into memory
	return text.String() + more
}
