package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const monitoring = "../../packaging/monitoring/"

// startPrometheus has a real one scrape the node's daemon, with the rules that we ship. The result counts the series that a query gives.
func (n *node) startPrometheus() (query func(string) (int, error)) {
	need.Tools(n.t, "prometheus")
	dir := n.t.TempDir()
	rules, err := filepath.Abs(monitoring + "alerts.yml")
	lab.Check(n.t, err)
	lab.Check(n.t, os.WriteFile(dir+"/config", fmt.Appendf(nil, `{global: {scrape_interval: 1s, evaluation_interval: 1s}, rule_files: [%q],
		scrape_configs: [{job_name: ipoibd, static_configs: [{targets: ["127.0.0.1:9791"]}]}]}`, rules), 0o600))
	lab.Start(n.t, n.Host, "prometheus", "--config.file="+dir+"/config", "--storage.tsdb.path="+dir+"/data", "--web.listen-address=127.0.0.1:9090")
	client := http.Client{Transport: &http.Transport{DialContext: func(_ context.Context, network, address string) (conn net.Conn, _ error) {
		err := n.Do(func() (err error) { conn, err = net.Dial(network, address); return err })
		return conn, err
	}}}
	n.t.Cleanup(client.CloseIdleConnections)
	return func(expr string) (int, error) {
		response, err := client.Get("http://127.0.0.1:9090/api/v1/query?query=" + url.QueryEscape(expr))
		if err != nil {
			return 0, err
		}
		defer func() { _ = response.Body.Close() }()
		var answer struct {
			Error string
			Data  struct{ Result []json.RawMessage }
		}
		if err := json.NewDecoder(response.Body).Decode(&answer); err != nil || answer.Error != "" {
			return 0, errors.Join(err, errors.New(answer.Error))
		}
		return len(answer.Data.Result), nil
	}
}

func TestTheDashboardAndTheAlertsOnARunningDaemon(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "--metrics 127.0.0.1:9791", "")
	a.ping("-s 60000 " + b.v4)
	query := a.startPrometheus()
	gives := func(expr string) {
		t.Helper()
		lab.Eventually(t, 3*patience, func() error {
			if n, err := query(expr); n == 0 {
				return errors.Join(fmt.Errorf("%s gives nothing", expr), err)
			}
			return nil
		})
	}

	text, err := os.ReadFile(monitoring + "dashboard.json")
	lab.Check(t, err)
	var dashboard struct {
		Templating struct{ List []struct{ Query string } }
		Panels     []struct{ Targets []struct{ Expr string } }
	}
	lab.Check(t, json.Unmarshal(text, &dashboard))
	fill, queries := strings.NewReplacer("$instance", "127.0.0.1:9791", "$interface", "ibcm0", "$__rate_interval", "1m"), 0
	for _, variable := range dashboard.Templating.List {
		if m := regexp.MustCompile(`^label_values\((.*), (\w+)\)$`).FindStringSubmatch(variable.Query); m != nil {
			gives(fmt.Sprintf(`label_replace(%s, "has", "yes", %q, ".+") and on (has) label_replace(vector(1), "has", "yes", "", "")`, fill.Replace(m[1]), m[2]))
		}
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			gives(fill.Replace(target.Expr))
			queries++
		}
	}
	if queries == 0 || queries != strings.Count(string(text), `"expr"`) {
		t.Errorf("%d queries were found", queries)
	}

	// Not even pending, but for a scrape that a busy machine has made late.
	if n, err := query(`count_over_time(ALERTS{alertname!="IpoibdGone"}[1h])`); n > 0 || err != nil {
		t.Errorf("%d alerts on a healthy link: %v", n, err)
	}
	setCable("down")(a)
	gives(`ALERTS{alertname="IpoibdNoCarrier"}`)
}

func TestCountersNameTheOneBadPeer(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 3)
	a, good, bad := nodes[0].start("--metrics 127.0.0.1:9791"), nodes[1].start(""), nodes[2].start("")
	transfer(a, good, good.v4, 8<<20)
	a.ping("-s 60000 " + bad.v4)
	mac := bad.status().MAC
	lab.Check(t, bad.daemon.Cmd.Process.Signal(syscall.SIGSTOP))
	a.awaitOutput(fmt.Sprintf("grep State: /proc/%d/status", bad.daemon.Cmd.Process.Pid), "stopped")
	_, _ = a.try("ping -n -c 25 -i 0.05 -W 0.2 -s 60000 " + bad.v4)
	a.awaitStatus("the stopped peer's losses", func(s datapath.Status) bool {
		return slices.ContainsFunc(s.Peers, func(p datapath.PeerStatus) bool { return p.MAC == mac && p.Dropped > 0 && p.RetryExceeded > 0 })
	})
	of := func(metric string, n *node) int64 {
		_, line, _ := strings.Cut(regexp.MustCompile(metric+`\{.*peer="`+n.outer+`"\} .*`).FindString(a.scrape()), "} ")
		value, err := strconv.ParseFloat(line, 64)
		lab.Check(t, err)
		return int64(value)
	}
	if sent, back := of("peer_transmit_bytes_total", good), of("peer_receive_bytes_total", good); sent < 8<<20 || back == 0 || back > 4<<20 {
		t.Errorf("8 MiB to the good peer count as %d sent and %d received", sent, back)
	}
	if of("peer_drops_total", bad) == 0 {
		t.Error("the stopped peer has no drop")
	}
}
