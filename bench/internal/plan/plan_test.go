package plan

import (
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kong"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// plan reads a command line whose arguments are between bars or, if it has none, spaces.
func plan(level record.Level, line string) ([]record.Case, error) {
	args := strings.Fields(line)
	if strings.Contains(line, "|") {
		args = strings.Split(line, "|")
	}
	var f Flags
	if _, err := kong.Must(&f, kong.NoDefaultHelp()).Parse(args); err != nil {
		return nil, err
	}
	return f.Cases(level)
}

func mustPlan(t *testing.T, level record.Level, line string) []record.Case {
	t.Helper()
	cases, err := plan(level, line)
	if err != nil {
		t.Fatalf("%s: %v", line, err)
	}
	return cases
}

var ample = Room{Time: time.Hour, Memory: 16 << 30, Files: 1 << 16}

func TestSweepIsEveryCombination(t *testing.T) {
	type point struct {
		senders int
		stall   record.Seconds
		profile record.Profile
	}
	var got []point
	for _, c := range mustPlan(t, record.IP, "--profile kernel,windows --stall 0,20ms --senders 1 --senders 32") {
		got = append(got, point{c.Senders, c.Stall, c.Profile})
	}
	want := []point{
		{1, 0, "kernel"}, {1, 0, "windows"}, {1, 0.02, "kernel"}, {1, 0.02, "windows"},
		{32, 0, "kernel"}, {32, 0, "windows"}, {32, 0.02, "kernel"}, {32, 0.02, "windows"},
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestProfiles(t *testing.T) {
	c := mustPlan(t, record.IP, "--profile kernel,infinite,clamp")
	if k := c[0]; k.Policy != srq.Fixed || k.SRQSize != 256 || k.RNRRetry != 0 {
		t.Errorf("kernel is %+v", k)
	}
	if i := c[1]; i.Policy != srq.Fixed || i.SRQSize != 256 || i.RNRRetry != verbs.RetryForever {
		t.Errorf("infinite is %+v", i)
	}
	if c := c[2]; c.Policy != srq.Clamp || c.RNRRetry == verbs.RetryForever || c.RNRTimer == 0 {
		t.Errorf("clamp is %+v", c)
	}
}

func TestCreditsIsTheDefaultAndFlightItsOtherName(t *testing.T) {
	for _, line := range []string{"--profile credits", "--profile flight", "--srq-policy flight", "--srq-size 32", "--senders 2"} {
		if cases := mustPlan(t, record.IP, line); cases[len(cases)-1].Policy != srq.Credits {
			t.Errorf("%s gives %+v", line, cases)
		}
	}
}

func TestTwoHostsMeasureCreditsButASizeAloneIsFixed(t *testing.T) {
	for line, want := range map[string]record.Case{
		"--stall 0": {Policy: srq.Credits, SRQSize: 256, SRQMemory: 256 << 20},
		"--srq-policy credits --srq-memory 8MiB -r 32": {Policy: srq.Credits, SRQSize: 32, SRQMemory: 8 << 20},
		"--profile smallest --srq-memory 64MiB":        {Policy: srq.Fixed, SRQSize: 1024, SRQMemory: 64 << 20},
		"-r 8192":                                      {Policy: srq.Fixed, SRQSize: 8192},
	} {
		cases := mustPlan(t, record.Verbs, line)
		if c := cases[len(cases)-1]; c.Policy != want.Policy || c.SRQSize != want.SRQSize || c.SRQMemory != want.SRQMemory {
			t.Errorf("%s gives %+v", line, c)
		}
	}
}

func TestDefaultSetHasCreditsAndItsRivalsUnderEachLoad(t *testing.T) {
	profiles := map[record.Case][]record.Profile{}
	for _, c := range mustPlan(t, record.IP, "") {
		profiles[c.Load()] = append(profiles[c.Load()], c.Profile)
	}
	var compared []record.Traffic
	for load, have := range profiles {
		if slices.Contains(have, record.Credits) && slices.Contains(have, record.Smallest) && slices.Contains(have, record.Kernel) {
			compared = append(compared, load.Traffic)
		}
	}
	if slices.Sort(compared); !slices.Equal(compared, []record.Traffic{record.Bulk, record.Mixed, record.Small, record.UDP}) {
		t.Errorf("they are compared under %v", compared)
	}
}

func TestSpellings(t *testing.T) {
	for clean, typed := range map[string]string{
		"--profile kernel,windows":           "--profile| Kernel , WINDOWS,kernel,\r",
		"--stall 50ms --duration 3s":         "--stall|50 MS|-D|3",
		"--rate 1500Mbit,unlimited":          "--rate|1.5 Gbit/s, 0",
		"--rnr-retry 7 --rnr-timer 12":       "--rnr-retry|Forever|--rnr-timer|640us",
		"--srq-memory 32MiB --traffic rr":    "--srq-memory|32 m|--traffic|REQUEST",
		"--flows 4 --path-mtu 1024":          "-q 4 -m 1K",
		"--traffic udp":                      "--traffic udp --congestion bbr,cubic",
		"--pause 25s --between close -D 5.0": "--pause 25 -D 5s",
	} {
		if want, got := mustPlan(t, record.IP, clean), mustPlan(t, record.IP, typed); !reflect.DeepEqual(got, want) {
			t.Errorf("%q gives\n%+v, and %q\n%+v", typed, got, clean, want)
		}
	}
}

func TestRefusals(t *testing.T) {
	many := "1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20"
	for _, c := range []struct {
		level      record.Level
		line, says string
	}{
		{record.IP, "--jitter 1,2", "unknown flag"},
		{record.IP, "--senders|", "empty list"},
		{record.IP, "--profile| , ", "empty list"},
		{record.IP, "--senders 33", "1 to 32"},
		{record.IP, "--rate 100Mbps", "500Mbit"},
		{record.IP, "--stall 50", "like 50ms"},
		{record.IP, "--stall 3s", "does not fit"},
		{record.IP, "--repeats 1,2", "one number"},
		{record.IP, "--between open", "--pause"},
		{record.IP, "-s 4096", "--device"},
		{record.IP, "--profile kernel --srq-policy fixed", "its own policy"},
		{record.IP, "--profile smallest -r 8", "its own size"},
		{record.IP, "-r 1024 --srq-memory 32MiB", "takes 64MiB"},
		{record.IP, "--senders " + many + " --flows " + many + " --rnr-timer " + many, "8000 cases"},
		{record.IP, "--senders 32 --flows 1024", "GiB of memory"},
		{record.IP, "-D 10m --repeats 10", "about 6h40m"},
		{record.Verbs, "--senders 2", "between two hosts"},
		{record.Verbs, "--profile windows", "needs TCP windows"},
		{record.Verbs, "-n 5 -D 5", "give one"},
	} {
		cases, err := plan(c.level, c.line)
		if err == nil {
			err = Fit(cases, c.level, ample)
		}
		if err == nil || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%s: %v, want %q", c.line, err, c.says)
		}
	}
}

func TestDefaultSetsAreShort(t *testing.T) {
	for _, level := range []record.Level{record.IP, record.Verbs} {
		if err := Fit(mustPlan(t, level, ""), level, Room{Time: 80 * time.Second, Memory: 2 << 30, Files: 1024}); err != nil {
			t.Errorf("%s: %v", level, err)
		}
	}
}

func FuzzFlags(f *testing.F) {
	f.Add("--profile kernel,smallest --stall 0,1ms --rate 1Gbit -D 1e0 --pause 1", false)
	f.Add("-r 4,64 -s 1k -n 1000000000 -q 1024 -u 14 --rnr-retry forever", true)
	f.Fuzz(func(t *testing.T, line string, twoHosts bool) {
		level := record.IP
		if twoHosts {
			level = record.Verbs
		}
		cases, _ := plan(level, line)
		for _, c := range cases {
			if c.Senders < 1 || c.Flows < 1 || c.Bursts < 1 || c.Repeats < 1 || c.SRQSize < 1 ||
				!twoHosts && int64(c.SRQSize)*srq.SlotSize > c.SRQMemory || !(RunTime(c) > 0) {
				t.Fatalf("%q gives %+v", line, c)
			}
		}
	})
}
