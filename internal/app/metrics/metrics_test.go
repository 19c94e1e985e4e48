package metrics

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/control"
	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func gid(s string) verbs.GID { return verbs.GIDFromAddr(netip.MustParseAddr(s)) }

// sample has every metric, and no two figures alike.
func sample(name string) datapath.Status {
	return datapath.Status{
		Name: name, Provider: verbs.Soft, Device: "eth0", GID: gid("192.0.2.1"), MAC: packet.MAC{2, 0, 0, 0, 0, 1}, PKey: 0x8001,
		Mode: datapath.Connected, CM: datapath.QP1, MTU: 65520, DatagramMTU: 4092, Carrier: true, SendBuffers: 39,
		Memory: budget.Status{BudgetBytes: 41, Source: "the host", HeldBytes: 42, Limiting: true},
		SRQ: srq.Stats{
			Policy: srq.Clamp, Posted: 11, Granted: 9, Target: 12, Floor: 13, MemoryBytes: 14, MemoryLimitBytes: 15,
			OpenWindowBytes: 16, UncoveredBytes: 17, ExcessBytes: 18, Flows: 19, ClampedFlows: 20, FlowsRefused: 21,
		},
		Counters: datapath.Counters{
			RNRNaksSent: new(uint64(22)), RNRNaksReceived: new(uint64(23)), Retransmits: new(uint64(24)), CongestionMarks: new(uint64(25)),
			RNRRetryExceeded: 25, RetryExceeded: 26, Reconnects: 27, ReconnectSeconds: 0.25,
		},
		Subnet:    &datapath.SubnetStatus{SAAnswers: true, Paths: 28, Groups: 29, PathQueries: 30, Timeouts: 31, Notices: 32, Reregistrations: 33, Pathd: gid("fe80::1")},
		Traffic:   map[datapath.Transport]datapath.Traffic{datapath.RC: {Sent: datapath.Volume{Packets: 34, Bytes: 35}, Received: datapath.Volume{Packets: 36, Bytes: 37}}},
		Workers:   []datapath.WorkerStatus{{BusySeconds: 1.5, Connections: 2, Traffic: datapath.Traffic{Sent: datapath.Volume{Packets: 40, Bytes: 50}, Received: datapath.Volume{Packets: 1, Bytes: 2}}}},
		Drops:     map[string]uint64{"queue_full": 138},
		PortDrops: map[string]uint64{"queue_full": 100},
		Peers: []datapath.PeerStatus{{
			GID: gid("192.0.2.2"), State: datapath.PeerBackoff, Queued: 9, Dropped: 4, RNRRetryExceeded: 5, RetryExceeded: 6,
			Traffic: datapath.Traffic{Sent: datapath.Volume{Bytes: 7}, Received: datapath.Volume{Bytes: 8}},
		}},
		Guests: make([]datapath.GuestStatus, 3),
	}
}

func serve(t *testing.T, failure error, all ...datapath.Status) *Server {
	s, err := Listen("127.0.0.1:0")
	check(t, err)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		s.Serve(func() (control.Report, error) { return control.Report{Interfaces: all}, failure }, func() error { return failure })
	}()
	t.Cleanup(func() { s.Close(); <-ended })
	return s
}

func request(t *testing.T, s *Server, method, path string) (int, string) {
	t.Helper()
	r, err := http.NewRequest(method, "http://"+s.listener.Addr().String()+path, nil)
	check(t, err)
	response, err := (&http.Client{Timeout: 30 * time.Second}).Do(r)
	check(t, err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	check(t, err)
	return response.StatusCode, string(body)
}

func scrape(t *testing.T, all ...datapath.Status) string {
	t.Helper()
	code, text := request(t, serve(t, nil, all...), http.MethodGet, "/metrics")
	if code != http.StatusOK {
		t.Fatalf("%d: %s", code, text)
	}
	return text
}

func series(text, prefix string) []string {
	return slices.DeleteFunc(strings.Split(text, "\n"), func(l string) bool { return !strings.HasPrefix(l, prefix) })
}

func expect(t *testing.T, text, prefix string, want ...string) {
	t.Helper()
	if got := series(text, prefix); !slices.Equal(got, want) {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

// Dashboards depend on these names, so they are spelt out here.
func TestNamesAndValues(t *testing.T) {
	const want = `carrier{I} 1
datagram_mtu_bytes{I} 4092
drops_total{I,reason="queue_full"} 38
guests{I} 3
interface_info{cm="qp1",P,I,mac="02:00:00:00:00:01",mode="connected",pkey="0x8001",provider="soft",srq_policy="clamp"} 1
memory_budget_bytes 41
memory_held_bytes 42
memory_limiting 1
mtu_bytes{I} 65520
pathd_up{P} 1
peer_drops_total{I,H} 4
peer_qp_failures_total{I,H,reason="retry_exceeded"} 6
peer_qp_failures_total{I,H,reason="rnr_retry_exceeded"} 5
peer_receive_bytes_total{I,H} 8
peer_transmit_bytes_total{I,H} 7
peers{I,state="backoff"} 1
peers{I,state="connected"} 0
peers{I,state="connecting"} 0
peers{I,state="datagram"} 0
peers{I,state="idle"} 0
port_congestion_marks_total{P} 25
port_drops_total{P,reason="queue_full"} 100
port_retransmits_total{P} 24
port_rnr_naks_received_total{P} 23
port_rnr_naks_sent_total{P} 22
port_send_buffers{P} 39
qp_failures_total{I,reason="retry_exceeded"} 26
qp_failures_total{I,reason="rnr_retry_exceeded"} 25
queued_packets{I} 9
receive_bytes_total{I,transport="rc"} 37
receive_packets_total{I,transport="rc"} 36
reconnect_seconds_total{I} 0.25
reconnects_total{I} 27
sa_groups{P} 29
sa_notices_total{P} 32
sa_path_queries_total{P} 30
sa_paths{P} 28
sa_reregistrations_total{P} 33
sa_subscribed{P} 0
sa_timeouts_total{P} 31
sa_up{P} 1
srq_clamped_flows{I} 20
srq_error{I} 0
srq_excess_bytes{I} 18
srq_floor_buffers{I} 13
srq_flows{I} 19
srq_granted_buffers{I} 9
srq_memory_bytes{I} 14
srq_memory_limit_bytes{I} 15
srq_open_window_bytes{I} 16
srq_posted_buffers{I} 11
srq_refused_flows_total{I} 21
srq_target_buffers{I} 12
srq_uncovered_bytes{I} 17
transmit_bytes_total{I,transport="rc"} 35
transmit_packets_total{I,transport="rc"} 34
unresolved_peers{I} 0
waiting{I,reason=""} 0
worker_busy_seconds_total{I,worker="0"} 1.5
worker_bytes_total{I,worker="0"} 52
worker_connections{I,worker="0"} 2
worker_packets_total{I,worker="0"} 41`
	text := scrape(t, sample("ibcm0"))
	ours := series(text, "ipoibd_")
	short := strings.NewReplacer("ipoibd_", "", `interface="ibcm0"`, "I", `device="eth0",gid="::ffff:192.0.2.1"`, "P", `mac="00:00:00:00:00:00",peer="192.0.2.2"`, "H")
	if got := short.Replace(strings.Join(ours[1:], "\n")); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
	for _, prefix := range []string{`ipoibd_build_info{goversion="go1`, "process_resident_memory_bytes ", "go_goroutines "} {
		if len(series(text, prefix)) != 1 {
			t.Errorf("no %s", prefix)
		}
	}
}

func promtool(t *testing.T, input string, args ...string) {
	t.Helper()
	need.Tools(t, "promtool")
	cmd := exec.Command("promtool", args...)
	cmd.Stdin = strings.NewReader(input)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("promtool %s: %v: %s", args, err, out)
	}
}

func TestAnyNameMakesAScrapeThatPromtoolAccepts(t *testing.T) {
	var all []datapath.Status
	for n, name := range []string{"ib0", "ib0", "a\xff", "a\xfe", "\"\\\x1b{}"} {
		s := sample(name)
		s.MAC[5], s.Device = byte(n), "eth\xff"
		all = append(all, s)
	}
	text := scrape(t, all...)
	expect(t, text, "ipoibd_carrier",
		"ipoibd_carrier{interface=\"\\\"\\\\\x1b{}\"} 1",
		"ipoibd_carrier{interface=\"a\uFFFD/02:00:00:00:00:02\"} 1", "ipoibd_carrier{interface=\"a\uFFFD/02:00:00:00:00:03\"} 1",
		`ipoibd_carrier{interface="ib0/02:00:00:00:00:00"} 1`, `ipoibd_carrier{interface="ib0/02:00:00:00:00:01"} 1`)
	promtool(t, text, "check", "metrics")
}

func TestPortsFiguresStandOnceAndUnknownOnesNotAtAll(t *testing.T) {
	on := func(name, device, address string, card bool) datapath.Status {
		s := sample(name)
		s.Device, s.GID, s.PortCounters, s.Counters.RNRNaksSent = device, gid(address), card, nil
		return s
	}
	text := scrape(t,
		on("a", "eth0", "fe80::1", false), on("b", "eth0", "fe80::1", false), on("c", "eth0", "fe80::2", false),
		on("d", "mlx5_0:1", "fe80::3", true), on("e", "mlx5_0:1", "fe80::4", true))
	expect(t, text, "ipoibd_port_retransmits_total",
		`ipoibd_port_retransmits_total{device="eth0",gid="fe80::1"} 24`, `ipoibd_port_retransmits_total{device="eth0",gid="fe80::2"} 24`,
		`ipoibd_port_retransmits_total{device="mlx5_0:1",gid=""} 24`)
	expect(t, text, "ipoibd_port_rnr_naks_sent_total")
	if got := series(text, "ipoibd_port_drops_total"); len(got) != 4 {
		t.Errorf("four ports have %q", got)
	}
}

func TestOneBadPeerShowsAmongThousandsInFewSeries(t *testing.T) {
	crowded := sample("ibcm0")
	crowded.Peers, crowded.Guests = make([]datapath.PeerStatus, 16384), make([]datapath.GuestStatus, 4096)
	for n := range crowded.Peers {
		p := &crowded.Peers[n]
		p.MAC, p.Sent.Bytes = packet.MAC{2, 4: byte(n >> 8), 5: byte(n)}, uint64(n)
		if n%8 == 0 {
			p.LastErrorAgeSeconds = new(600.0)
		}
	}
	crowded.Peers[5].GID, crowded.Peers[5].LastErrorAgeSeconds = gid("192.0.2.5"), new(2.0)
	crowded.Peers[16383].GID = gid("192.0.2.99")
	text := scrape(t, crowded)
	if !strings.Contains(text, `peer="192.0.2.5"`) || !strings.Contains(text, `peer="192.0.2.99"`) {
		t.Error("the peer that has just failed, or the busiest, is left out")
	}
	if many, few := len(series(text, "ipoibd_")), len(series(scrape(t, sample("ibcm0")), "ipoibd_")); many != few+5*(maxPeers-1) {
		t.Errorf("%d series, and %d with one peer", many, few)
	}
}

func TestOtherRequests(t *testing.T) {
	good, ending := serve(t, nil), serve(t, errors.New("the port has stopped"))
	for _, tc := range []struct {
		server       *Server
		method, path string
		code         int
		has          string
	}{
		{good, http.MethodGet, "/", http.StatusOK, "ipoibd_build_info"},
		{good, http.MethodPost, "/metrics", http.StatusMethodNotAllowed, ""},
		{good, http.MethodGet, "/debug/pprof/", http.StatusNotFound, ""},
		{ending, http.MethodGet, "/metrics", http.StatusInternalServerError, "the port has stopped"},
	} {
		if code, text := request(t, tc.server, tc.method, tc.path); code != tc.code || !strings.Contains(text, tc.has) {
			t.Errorf("%s %.20s: %d: %s", tc.method, tc.path, code, text)
		}
	}
}

func TestLongRequestIsRefused(t *testing.T) {
	conn, err := net.Dial("tcp", serve(t, nil).listener.Addr().String())
	check(t, err)
	defer func() { _ = conn.Close() }()
	_, err = io.WriteString(conn, "GET /metrics?"+strings.Repeat("x", 2*maxHeader)+" HTTP/1.0\r\n\r\n")
	check(t, err)
	if answer, _ := io.ReadAll(conn); !strings.HasPrefix(string(answer), "HTTP/1.1 431 ") { // a reset follows
		t.Errorf("%.100s", answer)
	}
}

func TestSilentClientsAreBoundedAndTimeOut(t *testing.T) {
	t.Parallel()
	s, began := serve(t, nil), time.Now()
	for range maxClients {
		conn, err := net.Dial("tcp", s.listener.Addr().String())
		check(t, err)
		defer func() { _ = conn.Close() }()
	}
	if code, _ := request(t, s, http.MethodGet, "/metrics"); code != http.StatusOK || time.Since(began) < readTimeout {
		t.Errorf("%d after %v, though no place was free before %v", code, time.Since(began), readTimeout)
	}
}

func TestCloseBeforeServeFreesThePort(t *testing.T) {
	s, err := Listen("127.0.0.1:0")
	check(t, err)
	s.Close()
	again, err := Listen(s.listener.Addr().String())
	check(t, err)
	again.Close()
	s.Serve(nil, nil) // returns
}

func TestTheManualHasEveryMetric(t *testing.T) {
	page, err := os.ReadFile("../../../docs/reference/monitoring.md")
	check(t, err)
	names := func(text string) []string {
		return slices.Compact(slices.Sorted(slices.Values(regexp.MustCompile(`\bipoibd_\w+`).FindAllString(text, -1))))
	}
	if listed, served := names(string(page)), names(scrape(t, sample("ibcm0"))); !slices.Equal(listed, served) {
		t.Errorf("the manual names\n%s\nand the daemon\n%s", listed, served)
	}
}

func TestEachAlertFiresInItsTest(t *testing.T) {
	const file, cases = "../../../packaging/monitoring/alerts.yml", "testdata/alerts_test.yml"
	promtool(t, "", "check", "rules", file)
	promtool(t, "", "test", "rules", cases)
	rules, err := os.ReadFile(file)
	check(t, err)
	tested, err := os.ReadFile(cases)
	check(t, err)
	for _, match := range regexp.MustCompile(`alert: (\w+)`).FindAllSubmatch(rules, -1) {
		if !bytes.Contains(tested, fmt.Appendf(nil, `alertname="%s"`, match[1])) {
			t.Errorf("%s never fires", match[1])
		}
	}
	served := scrape(t, sample("ibcm0"))
	for _, name := range regexp.MustCompile(`ipoibd_\w+`).FindAllString(string(rules), -1) {
		if len(series(served, name+"{")) == 0 {
			t.Errorf("the daemon has no %s", name)
		}
	}
}
