package rig

import (
	"fmt"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	"gonum.org/v1/gonum/floats"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/station"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/verbs"
)

// collect works out the figures, while the daemons still run.
func (u *run) collect() error {
	f := u.trial.Figures
	rate := func(bytes float64) float64 { return 8 * bytes / u.loaded.Seconds() }
	f[record.Goodput] = rate(floats.Sum(u.bySender))
	if u.Traffic == record.Mixed {
		f[record.SmallGoodput], f[record.UDPGoodput] = rate(u.byKind[record.Small]), rate(u.byKind[record.UDP])
	}
	if fairness, ok := record.Jain(u.bySender); ok {
		f[record.Fairness] = fairness
	}
	sent, latencies := u.prober.Result()
	u.trial.Latencies = latencies
	if sent > 0 {
		// RC can deliver a probe twice, when a QP is replaced.
		f[record.ProbesLost] = float64(max(0, sent-len(latencies))) / float64(sent)
	}
	if u.load != nil {
		f[record.TCPLost] += float64(u.load.lost())
	}
	u.collectSRQ()
	overflows, err := u.tapOverflows()
	if err != nil {
		return err
	}
	f[record.Drops] = float64(overflows - u.earlyOverflows)

	var reconnects, reconnecting float64
	for _, s := range u.all {
		status, err := s.Status()
		if err != nil {
			return err
		}
		c := status.Counters
		reconnects, reconnecting = reconnects+float64(c.Reconnects), reconnecting+c.ReconnectSeconds
		f[record.RNRErrors] += float64(c.RNRRetryExceeded)
		f[record.RetryErrors] += float64(c.RetryExceeded)
		f[record.Retransmits] += float64(*c.Retransmits)
		socketDrops := float64(status.Drops[drop.SocketOverflow.String()])
		f[record.SocketDrops] += socketDrops
		for why := range drop.OfIP {
			f[record.Drops] += float64(status.Drops[why.String()])
		}
		if err := u.collectKernel(s, socketDrops); err != nil {
			return err
		}
	}
	if reconnects > 0 {
		f[record.Reconnect] = reconnecting / reconnects
	}
	if u.Traffic == record.UDP {
		delete(f, record.TCPLost)
		delete(f, record.TCPRetransmits)
		delete(f, record.TCPTimeouts)
	}
	return nil
}

func (u *run) collectSRQ() {
	w, f := u.watch, u.trial.Figures
	u.trial.Timeline = w.timeline
	var elapsed, byteSeconds float64
	for _, s := range w.timeline {
		byteSeconds += float64(s.MemoryBytes) * (s.Seconds - elapsed)
		elapsed = s.Seconds
		u.keepMax(record.PeakMemory, float64(s.MemoryBytes))
		if u.Stall > 0 {
			u.keepMax(record.PeakBacklog, float64(s.Backlog))
			f[record.PeakBacklogBytes] = float64(w.peakWaiting)
		}
	}
	if elapsed > 0 {
		f[record.MeanMemory], f[record.PeakTarget] = byteSeconds/elapsed, float64(w.peakTarget)
	}
}

// tapOverflows returns how many frames the hosts sent that their daemons did not read in time.
func (n *network) tapOverflows() (sum uint64, _ error) {
	for _, s := range n.all {
		tap, err := s.Host.Netlink().LinkByName(station.Interface)
		if err != nil {
			return 0, err
		}
		sum += tap.Attrs().Statistics.TxDropped
	}
	return sum, nil
}

// collectKernel adds what a host's kernel has counted. Its count of UDP overflows includes the engine's socketDrops.
func (u *run) collectKernel(s *station.Station, socketDrops float64) error {
	f := u.trial.Figures
	return s.Host.Do(func() error {
		threads, err := procfs.NewFS("/proc/self/task")
		if err != nil {
			return err
		}
		thread, err := threads.Proc(unix.Gettid())
		if err != nil {
			return err
		}
		snmp, err := thread.Snmp()
		if err != nil {
			return err
		}
		netstat, err := thread.Netstat()
		if err != nil {
			return fmt.Errorf("read TCP's counters: %w", err)
		}
		if _, flooded := u.byKind[record.UDP]; flooded {
			f[record.UDPOverflows] += max(0, *snmp.Udp.RcvbufErrors-socketDrops)
		}
		f[record.TCPRetransmits] += *snmp.RetransSegs
		f[record.TCPTimeouts] += *netstat.TCPTimeouts
		return nil
	})
}

// countRNR follows the end of the daemons.
func (u *run) countRNR() {
	timer := verbs.RNRTimerFromCode(u.RNRTimer).Duration().Seconds()
	for _, s := range u.all {
		c := s.Last().Counters
		u.trial.Figures[record.RNRNaks] += float64(*c.RNRNaksSent)
		// The NAK that uses up a QP's retries is not waited for.
		u.trial.Figures[record.RNRWait] += timer * float64(*c.RNRNaksReceived-c.RNRRetryExceeded)
	}
}
