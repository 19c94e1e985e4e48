package bench_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

// advised returns the flags that --from gives for each case, as if each had been a load of its own and drawn no NAK.
func advised(t *testing.T, cases []record.Case) (flags [][]string) {
	t.Helper()
	result := record.Result{Version: record.Version, Level: record.IP}
	for i, c := range cases {
		c.Flows = i + 1
		result.Rows = append(result.Rows, record.NewRow(c, []record.Trial{{Figures: map[record.Figure]float64{record.RNRNaks: 0, record.Goodput: 1}}}))
	}
	path := filepath.Join(t.TempDir(), "result.json")
	saved, err := json.Marshal(result)
	lab.Check(t, err)
	lab.Check(t, os.WriteFile(path, saved, 0o600))
	out, err := exec.Command(lab.Binary, "bench", "rnr", "--from", path, "--json", "-").Output()
	lab.Check(t, err)
	var shown struct{ Advice []struct{ Flags []string } }
	lab.Check(t, json.Unmarshal(out, &shown))
	for i := range cases {
		flags = append(flags, shown.Advice[i].Flags)
	}
	return flags
}

func TestCheckTakesAdviceForWhatWasMeasured(t *testing.T) {
	var cases []record.Case
	for i := range 32 {
		cases = append(cases, record.Case{
			Policy: []srq.Policy{srq.Fixed, srq.Credits, srq.Windows, srq.Clamp}[i%4], SRQSize: 1<<(i%19) - i%19%2, SRQMemory: 16 << 30,
			RNRTimer: uint8(i), RNRRetry: verbs.Retries(i % 8), AckTimeout: verbs.Timeout(i), Retry: verbs.Retries(i % 7),
		})
	}
	for i, flags := range advised(t, cases) {
		config, path := "[[interface]]\ndevice = \"eth0\"\n", filepath.Join(t.TempDir(), "ipoibd.toml")
		for pair := range slices.Chunk(flags, 2) {
			config += fmt.Sprintf("%s = %q\n", strings.TrimPrefix(pair[0], "--"), pair[1])
		}
		lab.Check(t, os.WriteFile(path, []byte(config), 0o600))
		out, err := exec.Command(lab.Binary, "check", path).CombinedOutput()
		c := cases[i]
		for _, want := range []string{
			fmt.Sprintf("srq-policy = %q", c.Policy), fmt.Sprintf("srq-size = %d\n", c.SRQSize),
			fmt.Sprintf("rnr-timer = %d #", c.RNRTimer), fmt.Sprintf("rnr-retry = %d\n", min(c.RNRRetry, 6)), fmt.Sprintf("\nretry = %d\n", c.Retry),
		} {
			if err != nil || !strings.Contains(string(out), want) {
				t.Fatalf("%v does not give %q (%v):\n%s", flags, want, err, out)
			}
		}
	}
}

func TestRunTakesAdvice(t *testing.T) {
	need.Root(t)
	p, err := host.NewPair(1500, lab.Prefixes("192.0.2.1/24"), lab.Prefixes("192.0.2.2/24"))
	lab.Check(t, err)
	t.Cleanup(p.Close)
	cases := []record.Case{
		{Policy: srq.Fixed, SRQSize: 37, RNRTimer: 12, RNRRetry: verbs.RetryForever, AckTimeout: 13, Retry: 2},
		{Policy: srq.Credits, SRQSize: 32, SRQMemory: 24 * mib, RNRTimer: 0, RNRRetry: 3, Retry: 6},
	}
	for i, flags := range advised(t, cases) {
		h, c := []*host.Host{p.A, p.B}[i], cases[i]
		lab.Daemon(t, h, "--device "+host.Device+" "+strings.Join(flags, " "))
		s := lab.Status(t, h)
		if s.SRQ.Policy != c.Policy || s.SRQ.MemoryLimitBytes != max(c.SRQMemory, int64(c.SRQSize)*srq.SlotSize) || s.Retries.RNRTimer != c.RNRTimer || s.Retries.Retry != c.Retry {
			t.Errorf("%v gives %+v and %+v", flags, s.SRQ, s.Retries)
		}
	}
}
