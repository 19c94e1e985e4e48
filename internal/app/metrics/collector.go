package metrics

import (
	"runtime/debug"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/control"
	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

func buildInfo() prometheus.Collector {
	build, _ := debug.ReadBuildInfo()
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "ipoibd_build_info", Help: "Always 1, with the version of the daemon.",
		ConstLabels: prometheus.Labels{"version": build.Main.Version, "goversion": build.GoVersion},
	}, func() float64 { return 1 })
}

// collector turns a report into metrics. The network has no say in how many series there can be.
type collector func() (control.Report, error)

// Describe names nothing, since the metrics depend on the interfaces of the moment.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (report collector) Collect(out chan<- prometheus.Metric) {
	r, err := report()
	if err != nil {
		out <- prometheus.NewInvalidMetric(prometheus.NewInvalidDesc(err), err)
		return
	}
	if at := slices.IndexFunc(r.Interfaces, func(s datapath.Status) bool { return s.Memory.Source != "" }); at >= 0 {
		subject{out: out}.ofMemory(r.Interfaces[at].Memory)
	}
	names := map[string]int{}
	for _, s := range r.Interfaces {
		names[valid(s.Name)]++
	}
	type port struct {
		device string
		gid    verbs.GID
	}
	seen := map[port]bool{}

	for _, s := range r.Interfaces {
		name := valid(s.Name)
		if names[name] > 1 { // as when one has moved to another namespace
			name += "/" + s.MAC.String()
		}
		ifc := subject{out: out}.with("interface", name)
		ifc.ofLink(&s)
		if !s.OnPort() {
			continue
		}
		ifc.ofInterface(&s)

		device := subject{out: out}.with("device", s.Device)
		if p := (port{s.Device, s.GID}); !seen[p] {
			seen[p] = true
			device.with("gid", s.GID.String()).ofPort(&s)
		}
		if p := (port{device: s.Device}); s.PortCounters && !seen[p] { // a card has one count for all its GIDs
			seen[p] = true
			device.with("gid", "").ofTransport(s.Counters)
		}
	}
}

// subject is the labels that some metrics share.
type subject struct {
	out            chan<- prometheus.Metric
	labels, values []string
}

func valid(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

func (m subject) with(label, value string) subject {
	return subject{m.out, append(slices.Clip(m.labels), label), append(slices.Clip(m.values), valid(value))}
}

// put sends a counter if the name says so, and else a gauge.
func (m subject) put(name string, value float64, help string) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	m.out <- prometheus.MustNewConstMetric(prometheus.NewDesc("ipoibd_"+name, help, m.labels, nil), kind, value, m.values...)
}

func (m subject) putKnown(name string, value *uint64, help string) {
	if value != nil {
		m.put(name, float64(*value), help)
	}
}

func oneIf(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

// ofLink sends what an interface has with or without a port.
func (m subject) ofLink(s *datapath.Status) {
	cause, _, _ := strings.Cut(s.CarrierReason, ": ") // without its cure
	m.with("reason", cause).put("waiting", oneIf(s.Waiting), "Whether the interface waits for something beneath it, and for what.")
	if s.Parent != "" && !s.OnPort() { // a TAP with an unlucky name is to page nobody
		return
	}
	m.put("carrier", oneIf(s.Carrier), "Whether the interface has carrier.")
	m.put("mtu_bytes", float64(s.MTU), "IP MTU of the interface.")
	m.put("unresolved_peers", float64(len(s.UnresolvedPeers)), "Listed peers whose names have no address yet.")
}

func (m subject) ofInterface(s *datapath.Status) {
	m.with("provider", string(s.Provider)).with("device", s.Device).with("gid", s.GID.String()).with("mac", s.MAC.String()).
		with("pkey", s.PKey.String()).with("mode", string(s.Mode)).with("cm", string(s.CM)).with("srq_policy", string(s.SRQ.Policy)).
		put("interface_info", 1, "Always 1, with what an interface runs on.")
	m.put("datagram_mtu_bytes", float64(s.DatagramMTU), "Largest IP packet that one datagram carries.")
	m.put("guests", float64(len(s.Guests)), "IP addresses of stations behind the interface.")

	peers := map[datapath.PeerState]int{}
	queued := 0
	for i := range s.Peers {
		peers[s.Peers[i].State]++
		queued += s.Peers[i].Queued
	}
	for _, state := range []datapath.PeerState{datapath.PeerIdle, datapath.PeerConnecting, datapath.PeerConnected, datapath.PeerBackoff, datapath.PeerDatagram} {
		m.with("state", string(state)).put("peers", float64(peers[state]), "Peers, by the state of the connection toward them.")
	}
	m.put("queued_packets", float64(queued), "Packets that wait for a peer's connection.")
	m.ofPeers(s.Peers)

	for transport, t := range s.Traffic {
		m := m.with("transport", string(transport))
		m.put("transmit_packets_total", float64(t.Sent.Packets), "Packets sent.")
		m.put("transmit_bytes_total", float64(t.Sent.Bytes), "Bytes of IP and ARP sent.")
		m.put("receive_packets_total", float64(t.Received.Packets), "Packets received.")
		m.put("receive_bytes_total", float64(t.Received.Bytes), "Bytes of IP and ARP received.")
	}
	for n, w := range s.Workers {
		m := m.with("worker", strconv.Itoa(n))
		m.put("worker_busy_seconds_total", w.BusySeconds, "Time that a worker has spent on packets, those of the port's other interfaces too.")
		m.put("worker_packets_total", float64(w.Sent.Packets+w.Received.Packets), "Packets that a worker has sent and received.")
		m.put("worker_bytes_total", float64(w.Sent.Bytes+w.Received.Bytes), "Their bytes of IP and ARP.")
		m.put("worker_connections", float64(w.Connections), "RC QPs that a worker has.")
	}
	for reason, n := range s.Drops {
		m.with("reason", reason).put("drops_total", float64(n-s.PortDrops[reason]), "Packets that the interface dropped.")
	}
	if s.Mode == datapath.Connected {
		m.ofConnections(s.Counters)
		m.ofSRQ(s.SRQ, s.SRQError != "")
	}
}

func (m subject) ofConnections(c datapath.Counters) {
	const help = "QPs that ran out of retries."
	m.with("reason", "rnr_retry_exceeded").put("qp_failures_total", float64(c.RNRRetryExceeded), help)
	m.with("reason", "retry_exceeded").put("qp_failures_total", float64(c.RetryExceeded), help)
	m.put("reconnects_total", float64(c.Reconnects), "Connections that replaced a failed one.")
	m.put("reconnect_seconds_total", c.ReconnectSeconds, "Time from those failures until the new QPs could send.")
}

func (m subject) ofSRQ(q srq.Stats, failing bool) {
	m.put("srq_posted_buffers", float64(q.Posted), "Receive buffers that are posted.")
	m.put("srq_target_buffers", float64(q.Target), "Receive buffers that the policy wants posted.")
	m.put("srq_granted_buffers", float64(q.Granted), "Receive buffers that connections in use may fill by their credits.")
	m.put("srq_floor_buffers", float64(q.Floor), "The part of the target that no credit or TCP window accounts for.")
	m.put("srq_memory_bytes", float64(q.MemoryBytes), "Memory of the receive buffers.")
	m.put("srq_memory_limit_bytes", float64(q.MemoryLimitBytes), "Most memory for the receive buffers.")
	m.put("srq_open_window_bytes", float64(q.OpenWindowBytes), "What the open TCP windows let peers send.")
	m.put("srq_uncovered_bytes", float64(q.UncoveredBytes), "The part of the credits and windows for which no buffer is posted.")
	m.put("srq_excess_bytes", float64(q.ExcessBytes), "The part of the windows that the clamp had no room for and could not refuse.")
	m.put("srq_flows", float64(q.Flows), "TCP flows in the ledger.")
	m.put("srq_clamped_flows", float64(q.ClampedFlows), "TCP flows that the clamp holds back.")
	m.put("srq_refused_flows_total", float64(q.FlowsRefused), "TCP flows for which the ledger had no room.")
	m.put("srq_error", oneIf(failing), "Whether an error keeps the receive queue from growing or shrinking.")
}

// ofMemory sends what all the interfaces of the daemon report alike.
func (m subject) ofMemory(s budget.Status) {
	m.put("memory_budget_bytes", float64(s.BudgetBytes), "What all pools together may hold, by the memory that the host and the cgroup have left.")
	m.put("memory_held_bytes", float64(s.HeldBytes), "What the pools hold.")
	m.put("memory_limiting", oneIf(s.Limiting), "Whether a pool or a table can grow no further, for want of memory.")
}

// ofPort sends what all the interfaces of a port report alike.
func (m subject) ofPort(s *datapath.Status) {
	for reason, n := range s.PortDrops {
		m.with("reason", reason).put("port_drops_total", float64(n), "Packets that the port dropped, of no one interface.")
	}
	m.put("port_send_buffers", float64(s.SendBuffers), "Send buffers whose packets wait or are in flight.")
	if !s.PortCounters {
		m.ofTransport(s.Counters)
	}
	if n := s.Subnet; n != nil {
		m.put("sa_up", oneIf(n.SAAnswers), "Whether the subnet administrator answers.")
		m.put("sa_subscribed", oneIf(n.Subscribed), "Whether the subnet administrator sends this port its notices.")
		m.put("sa_paths", float64(n.Paths), "Paths that the port knows.")
		m.put("sa_groups", float64(n.Groups), "Multicast groups that the port has joined.")
		m.put("sa_path_queries_total", float64(n.PathQueries), "Paths asked for.")
		m.put("sa_timeouts_total", float64(n.Timeouts), "Requests that the subnet administrator did not answer.")
		m.put("sa_notices_total", float64(n.Notices), "Notices from the subnet administrator.")
		m.put("sa_reregistrations_total", float64(n.Reregistrations), "Times that the port had to register again.")
		if n.Pathd != (verbs.GID{}) {
			m.put("pathd_up", oneIf(n.PathdError == ""), "Whether the path cache service is in use.")
		}
	}
}

func (m subject) ofTransport(c datapath.Counters) {
	m.putKnown("port_rnr_naks_sent_total", c.RNRNaksSent, "Times that the port had no receive buffer for a message.")
	m.putKnown("port_rnr_naks_received_total", c.RNRNaksReceived, "Times that a peer had no receive buffer for a message.")
	m.putKnown("port_retransmits_total", c.Retransmits, "Retransmissions on the port's connections.")
	m.putKnown("port_congestion_marks_total", c.CongestionMarks, "Packets that reached the port with ECN's mark of congestion.")
}
