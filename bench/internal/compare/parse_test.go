package compare

import (
	"maps"
	"math"
	"os"
	"reflect"
	"strings"
	"testing"
	"unicode"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// sample returns what a tool of Debian 12 wrote on loopback.
func sample(t testing.TB, name string) string {
	text, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func near(a, b float64) bool { return math.Abs(a-b) <= 1e-6*math.Abs(b) }

func TestIperf3CountsWhatWasReceived(t *testing.T) {
	// The rates are those that iperf3 gives for its receiver. It sent 22.0 Mb/s of UDP.
	for file, want := range map[string]float64{"iperf3-tcp.json": 6962671140.06643, "iperf3-udp.json": 15259411.170915242} {
		got, err := parseIperf3("warning: before\n" + sample(t, file) + "\niperf3: after")
		if err != nil || !near(got.bitsPerSecond(), want) {
			t.Errorf("%s gives %+v (%v), want %v bits a second", file, got, err, want)
		}
	}
	for out, says := range map[string]string{
		`{"end": {}, "error": "unable to connect"}`: "unable to connect",
		`{"end": {"sum": {"bytes": 1}}}`:            "3.11 or later",
		"Segmentation fault":                        "Segmentation fault",
	} {
		if _, err := parseIperf3(out); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s gives %v, want %q", out, err, says)
		}
	}
}

func TestRoundTripsAreRead(t *testing.T) {
	const lossy = "a: time=12.5 ms\nb: time=900 ms (DUP!)\nc: time=104 ms\nd: time=1.25 ms\n\n4 packets transmitted, 3 received, +1 duplicates, time 21ms\n"
	for _, c := range []struct {
		parse func(string) (figures, error)
		out   string
		want  figures
	}{
		{parseSockperf, sample(t, "sockperf.txt"), figures{record.P50: 21.520e-6, record.P99: 120.004e-6}},
		{parseSockperf, "sockperf: No messages were received from the server. Is the server down?", nil},
		{parsePing, sample(t, "ping.txt"), figures{record.P50: 46e-6, record.P99: 62e-6, record.ProbesLost: 0}},
		{parsePing, lossy, figures{record.P50: 12.5e-3, record.P99: 104e-3, record.ProbesLost: 0.25}},
		{parsePing, "4 packets transmitted, 0 received", nil},
	} {
		if got, err := c.parse(c.out); !maps.EqualFunc(got, c.want, near) || (err != nil) != (c.want == nil) {
			t.Errorf("got %v (%v), want %v, from:\n%s", got, err, c.want, c.out)
		}
	}
}

const sampleStatus = `{"interfaces": [{"counters": {"rnr_retry_exceeded": 2, "retry_exceeded": 3, "reconnects": 9, "retransmits": null},
	"peers": [{"state": "connected"}, {"state": "backoff"}], "workers": [{"busy_seconds": 1.5}, {"busy_seconds": 2}]}]}`

func TestStatusIsRead(t *testing.T) {
	if got, err := parseStatus(sampleStatus); !reflect.DeepEqual(got, status{qpErrors: 5, connected: 1, busy: []float64{1.5, 2}}) {
		t.Errorf("got %+v (%v)", got, err)
	}
	if _, err := parseStatus(`{"interfaces": []}`); err == nil {
		t.Error("no interface is taken for no loss")
	}
}

func TestUsageFigures(t *testing.T) {
	got := transfer{Bytes: 1000, Seconds: 2}
	want := figures{record.Goodput: 4000, record.SentPerCPU: 8000, record.ReceivedPerCPU: 2000}
	if found := usageFigures(got, []usage{{cpu: 1}, {cpu: 2}}, []usage{{cpu: 2}, {cpu: 6}}); !maps.Equal(found, want) {
		t.Errorf("without workers, got %v, want %v", found, want)
	}
	want[record.BusiestWorker] = 0.75 // what the first worker did before the transfer does not count
	before, after := []usage{{1, []float64{9, 0}}, {2, []float64{0, 0}}}, []usage{{2, []float64{10, 3}}, {6, []float64{2, 2}}}
	if found := usageFigures(got, before, after); !maps.Equal(found, want) {
		t.Errorf("got %v, want %v", found, want)
	}
}

// FuzzParsers checks that any output gives sound figures, or a short error that is safe to print.
func FuzzParsers(f *testing.F) {
	for _, file := range []string{"iperf3-tcp.json", "iperf3-udp.json", "sockperf.txt", "ping.txt"} {
		f.Add(sample(f, file))
	}
	f.Add(sampleStatus)
	f.Fuzz(func(t *testing.T, out string) {
		got, iperf3Err := parseIperf3(out)
		if iperf3Err == nil && !(got.bitsPerSecond() >= 0) {
			t.Errorf("iperf3 received %+v", got)
		}
		requests, sockperfErr := parseSockperf(out)
		pings, pingErr := parsePing(out)
		for _, found := range []figures{requests, pings} {
			for name, v := range found {
				if !(v >= 0) || math.IsInf(v, 0) {
					t.Errorf("%s is %v", name, v)
				}
			}
		}
		_, statusErr := parseStatus(out)
		for _, err := range []error{iperf3Err, sockperfErr, pingErr, statusErr} {
			if err != nil && (len(err.Error()) > 2*maxQuoted || strings.ContainsFunc(err.Error(), unicode.IsControl)) {
				t.Errorf("the error is %q", err)
			}
		}
	})
}
