package compare

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// transfer is what iperf3's server received.
type transfer struct{ Bytes, Seconds float64 }

func (t transfer) bitsPerSecond() float64 { return 8 * t.Bytes / t.Seconds }

// parseIperf3 reads the output of --json, which warnings may stand around.
func parseIperf3(out string) (transfer, error) {
	var result struct {
		Error string
		End   struct {
			Received *transfer `json:"sum_received"`
		}
	}
	err := json.NewDecoder(strings.NewReader(out[max(0, strings.IndexByte(out, '{')):])).Decode(&result)
	switch got := result.End.Received; {
	case result.Error != "":
		return transfer{}, errors.New("iperf3: " + outputTail(result.Error))
	case err != nil:
		return transfer{}, errors.New("iperf3 gave no result: " + outputTail(out))
	case got == nil || got.Bytes < 0 || got.Seconds < 1e-3:
		return transfer{}, errors.New("iperf3 does not say what was received: use version 3.11 or later")
	default:
		return *got, nil
	}
}

var sockperfPercentile = regexp.MustCompile(`percentile (50|99)\.000 = +(\d{1,12}\.\d+)`)

// parseSockperf reads the round trips of `ping-pong --full-rtt`.
func parseSockperf(out string) (figures, error) {
	found := figures{}
	for _, match := range sockperfPercentile.FindAllStringSubmatch(out, -1) {
		micros, _ := strconv.ParseFloat(match[2], 64) // the pattern is of a number
		found[map[string]record.Figure{"50": record.P50, "99": record.P99}[match[1]]] = micros / 1e6
	}
	if len(found) < 2 {
		return nil, errors.New("sockperf gave no round trips: " + outputTail(out))
	}
	return found, nil
}

var (
	pingReply = regexp.MustCompile(`(?m) time=(\d{1,9}(?:\.\d+)?) ms$`) // a duplicate has more after it
	pingSent  = regexp.MustCompile(`(?m)^(\d{1,12}) packets transmitted`)
)

// parsePing reads the output of iputils' ping.
func parsePing(out string) (figures, error) {
	var trips []time.Duration
	for _, match := range pingReply.FindAllStringSubmatch(out, -1) {
		trip, _ := time.ParseDuration(match[1] + "ms") // the pattern is of a number
		trips = append(trips, trip)
	}
	sent := 0
	if match := pingSent.FindStringSubmatch(out); match != nil {
		sent, _ = strconv.Atoi(match[1])
	}
	if len(trips) == 0 || len(trips) > sent {
		return nil, errors.New("ping gave no round trips: " + outputTail(out))
	}
	return figures{
		record.P50: record.Percentile(0.5, trips), record.P99: record.Percentile(0.99, trips),
		record.ProbesLost: float64(sent-len(trips)) / float64(sent),
	}, nil
}

// status is the little that is read of `ipoibd status --json`, so that any version's will do.
type status struct {
	qpErrors  uint64
	connected int
	busy      []float64 // each worker's seconds, if this version reports them
}

func parseStatus(out string) (s status, err error) {
	var report struct {
		Interfaces []struct {
			Counters struct {
				RNR   uint64 `json:"rnr_retry_exceeded"`
				Retry uint64 `json:"retry_exceeded"`
			}
			Peers   []struct{ State string }
			Workers []struct {
				BusySeconds float64 `json:"busy_seconds"`
			}
		}
	}
	if err := json.Unmarshal([]byte(out), &report); err != nil || len(report.Interfaces) != 1 {
		return s, fmt.Errorf("this is not the status of one interface: %s", outputTail(out))
	}
	ifc := report.Interfaces[0]
	s.qpErrors = ifc.Counters.RNR + ifc.Counters.Retry
	for _, w := range ifc.Workers {
		s.busy = append(s.busy, w.BusySeconds)
	}
	for _, p := range ifc.Peers {
		if p.State == "connected" {
			s.connected++
		}
	}
	return s, nil
}
