package main

import (
	"errors"
	"io"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

var errExited = errors.New("the parser printed something and asked to exit")

// parse reads a command line, and runs nothing.
func parse(args ...string) (*commands, error) {
	var c commands
	var exited error
	parser := newParser(&c)
	parser.Stdout, parser.Stderr, parser.Exit = io.Discard, io.Discard, func(int) { exited = errExited }
	_, err := parser.Parse(args)
	return &c, errors.Join(err, exited)
}

func runConfig(t *testing.T, flags ...string) daemon.Config {
	t.Helper()
	c, err := parse(append([]string{"run", "--device", "eth0"}, flags...)...)
	if err != nil {
		t.Fatalf("%q: %v", flags, err)
	}
	return c.Run.config()
}

func defaultConfig() daemon.Config {
	return daemon.Config{Name: "ibcm0", Device: "eth0", Interface: datapath.Config{
		Mode: datapath.Connected, PKey: 0xffff, Tuning: datapath.Tuning{RNRTimer: 20, RNRRetry: 6, Retry: 6},
		SRQ: srq.Config{Policy: srq.Credits, Size: 256, MemoryLimit: 256 << 20},
	}}
}

func TestDefaults(t *testing.T) {
	got := runConfig(t)
	if want := defaultConfig(); !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
	// The doctor reckons with the zero Config.
	if run, doctor := datapath.MaxMemory(got.Interface), datapath.MaxMemory(datapath.Config{}); run != doctor {
		t.Errorf("run locks up to %d bytes, and the doctor expects %d", run, doctor)
	}
}

func TestSpellings(t *testing.T) {
	type c = daemon.Config
	v4, v6 := netip.MustParsePrefix("198.51.100.1/24"), netip.MustParsePrefix("2001:db8::a/64")
	far := arp.Address{Flags: arp.FlagRC, QPN: 0x48, GID: netip.MustParseAddr("fe80::2:c903:b:6521").As16()}
	for _, tc := range []struct {
		flag   string
		values []string
		change func(*c)
	}{
		{"--pkey", []string{"0x8001", "8001", "32769"}, func(c *c) { c.Interface.PKey = 0x8001 }},
		{"--pkey", []string{"0x7fff", "7fff", "32767"}, func(c *c) { c.Interface.PKey = 0x7fff }},
		{"--mode", []string{"datagram"}, func(c *c) { c.Interface.Mode = datapath.Datagram }},
		{"--mtu", []string{"2044"}, func(c *c) { c.MTU = 2044 }},
		{"--mtu", []string{"68"}, func(c *c) { c.MTU = 68 }},
		{"--mtu", []string{"65520"}, func(c *c) { c.MTU = 65520 }},
		{"--path-mtu", []string{"4096", "4k"}, func(c *c) { c.Interface.PathMTU = verbs.MTU4096 }},
		{"--path-mtu", []string{"256"}, func(c *c) { c.Interface.PathMTU = verbs.MTU256 }},
		{"--rnr-timer", []string{"12", "0.64ms", "640us", "640µs", "0.64 ms", "500us"}, func(c *c) { c.Interface.RNRTimer = 12 }},
		{"--rnr-timer", []string{"0", "655ms"}, func(c *c) { c.Interface.RNRTimer = verbs.RNRTimerFromCode(0) }},
		{"--ack-timeout", []string{"14", "67ms"}, func(c *c) { c.Interface.AckTimeout = 14 }},
		{"--rnr-retry", []string{"0"}, func(c *c) { c.Interface.RNRRetry = 0 }},
		{"--retry", []string{"3", "03"}, func(c *c) { c.Interface.Retry = 3 }},
		{"--srq-policy", []string{"fixed"}, func(c *c) { c.Interface.SRQ.Policy = srq.Fixed }},
		{"--queues", []string{"4"}, func(c *c) { c.Interface.Workers = 4 }},
		{"--srq-size", []string{"4096"}, func(c *c) { c.Interface.SRQ.Size = 4096 }},
		{"--srq-memory", []string{"1GiB", "1g", "1gb", "1 GiB", "1  GiB", "1024m", "1073741824"}, func(c *c) { c.Interface.SRQ.MemoryLimit = 1 << 30 }},
		{"--srq-memory", []string{"1MiB"}, func(c *c) { c.Interface.SRQ.MemoryLimit, c.Interface.SRQ.Size = 1<<20, 16 }},
		{"--gid-index", []string{"0"}, func(c *c) { c.GIDIndex = new(0) }},
		{"--gid-index", []string{"255"}, func(c *c) { c.GIDIndex = new(255) }},
		{"--cm", []string{"qp1", "umad"}, func(c *c) { c.CM = datapath.QP1 }},
		{"--cm", []string{"in-band", "inband"}, func(c *c) { c.CM = datapath.InBand }},
		{"--pathd", []string{"fe80::2:c903:b:6521", "fe80:0000:0000:0000:0002:c903:000b:6521"}, func(c *c) { c.Pathd = far.GID }},
		{"--neighbor", []string{"198.51.100.1=" + far.String(), "198.51.100.1 = " + far.String()}, func(c *c) {
			c.Interface.Neighbors = map[netip.Addr]arp.Address{v4.Addr(): far}
		}},
		{"--addr", []string{"198.51.100.1/24,2001:db8::a/64", "198.51.100.1/24, 2001:0db8:0:0:0:0:0:a/64"}, func(c *c) { c.Addrs = []netip.Prefix{v4, v6} }},
		{"--peer", []string{"192.0.2.1,192.0.2.2", "192.0.2.1, 192.0.2.2", "192.0.2.1,192.0.2.2,"}, func(c *c) { c.Peers = []string{"192.0.2.1", "192.0.2.2"} }},
	} {
		want := defaultConfig()
		tc.change(&want)
		for _, v := range tc.values {
			for _, flags := range [][]string{{tc.flag, v}, {tc.flag + "=" + v}, {tc.flag, strings.ToUpper(v)}, {tc.flag, " \t" + v + " \r\n"}} {
				t.Run(strings.Join(flags, " "), func(t *testing.T) {
					if got := runConfig(t, flags...); !reflect.DeepEqual(got, want) {
						t.Errorf("got  %+v\nwant %+v", got, want)
					}
				})
			}
		}
	}
}

func TestNamesKeepTheirCase(t *testing.T) {
	c, err := parse("run", " Storage\r", "--device", " enP5s0\r", "--peer", "a", "--peer", "b", "--keep", "--no-udp-offload")
	got := c.Run.config()
	if err != nil || got.Name != "Storage" || got.Device != "enP5s0" || len(got.Peers) != 2 || !got.Keep || !got.NoOffload {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestDemoSpellings(t *testing.T) {
	for _, args := range [][]string{
		{"--flows", "10", "--duration", "3s", "--stall", "50ms"},
		{"--flows", " 10\r", "--duration", " 3s\r", "--stall", " 50ms\r"},
		{"--flows", "010", "--duration", "3S", "--stall", "50 MS"},
	} {
		c, err := parse(append([]string{"demo"}, args...)...)
		if d := c.Demo; err != nil || d.Flows != 10 || time.Duration(d.Duration) != 3*time.Second || d.Stall != 50*time.Millisecond {
			t.Errorf("%q: got %+v, %v", args, d, err)
		}
	}
}

func TestRefusalsNameFlagAndCure(t *testing.T) {
	const run = "run --device eth0 "
	for line, cure := range map[string]string{
		run + "--pkey 0":                                  "0x8001 to 0xffff",
		run + "--pkey 0x8000":                             "0x8001 to 0xffff",
		run + "--pkey 10":                                 "0x0010 or 0x000a",
		run + "--pkey 0x10000":                            "like 0x8001",
		run + "--mode yes":                                "connected or datagram",
		run + "--mtu 5":                                   "--path-mtu 4096",
		run + "--mtu 67":                                  "68 to 65520",
		run + "--mtu 65521":                               "68 to 65520",
		run + "--mtu -1":                                  "68 to 65520",
		run + "--mtu 99999999999999999999":                "68 to 65520",
		run + "--mtu jumbo":                               "is not a number",
		run + "--path-mtu 5":                              "write the size, 4096",
		run + "--path-mtu 1500":                           "256, 512, 1024, 2048 or 4096",
		run + "--rnr-timer 32":                            "code up to 31",
		run + "--rnr-timer 1s":                            "the most is 655.36ms",
		run + "--ack-timeout 0":                           "1 to 31",
		run + "--rnr-retry 7":                             "forever",
		run + "--retry 8":                                 "0 to 6",
		run + "--retry -1":                                "0 to 6",
		run + "--srq-policy auto":                         "use credits",
		run + "--srq-size 0":                              "1 to 262144",
		run + "--srq-size 4097":                           "above --srq-memory 256MiB",
		run + "--srq-memory 256":                          "like 256MiB",
		run + "--srq-memory 17GiB":                        "64KiB to 16GiB",
		run + "--srq-memory 1e30GiB":                      "64KiB to 16GiB",
		run + "--gid-index 256":                           "0 to 255",
		run + "--cm rdma_cm":                              "in-band",
		run + "--addr 198.51.100.1":                       "like 198.51.100.1/24",
		run + "--addr 224.0.0.1/24":                       "like 198.51.100.1/24",
		run + "--addr 198.51.100.1/33":                    "like 198.51.100.1/24",
		run + "--neighbor 198.51.100.2":                   "IP=ADDRESS",
		run + "--neighbor 198.51.100.2=02:00:00:00:00:01": "its 20 bytes",
		run + "--neighbor 198.51.100.2=00ffffffff12401bffff000000000000ffffffff": "one interface's address",
		run + "--pathd 192.0.2.1":                 "not an InfiniBand GID",
		run + "--pathd-key-file key":              "--pathd GID",
		run + "--peer --keep":                     "expected a value",
		run + "--mtu":                             "expected a value",
		run + "--mut 9000":                        `did you mean "--mtu"`,
		run + "--mtu --keep":                      "expected a value",
		run + "--mtu=-1":                          "68 to 65520",
		"demo --flows 0":                          "1 to 256",
		"demo --flows many":                       "1 to 256",
		"demo --duration 11m":                     "1s to 10m",
		"demo --duration six":                     "like 50ms",
		"demo --stall 1s":                         "500ms",
		"demo --srq-size 17 --srq-memory 1048576": "above --srq-memory 1MiB",
	} {
		_, flag, _ := strings.Cut(strings.TrimPrefix(line, run), "--")
		flag, _, _ = strings.Cut(strings.ReplaceAll(flag, "=", " "), " ")
		_, err := parse(strings.Fields(line)...)
		if err == nil || !strings.Contains(err.Error(), "--"+flag) || !strings.Contains(err.Error(), cure) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%s: got %v, want one line with the flag and %q", line, err, cure)
		}
	}
}

// FuzzCommandLine checks that whatever `run` accepts is in range. Arguments end at NULs, as the kernel's do.
func FuzzCommandLine(f *testing.F) {
	for _, line := range []string{
		"run --device eth0 --addr 198.51.100.1/24,2001:db8::1/64 --peer a,b --mtu 9000 --path-mtu 4K --pkey 8001 --keep",
		"run x --device=mlx5_0:1 --gid-index 3 --cm umad --mode datagram --srq-size 16 --srq-memory 1.5g --srq-policy fixed",
		"run --device 192.0.2.1 --rnr-timer 0 --ack-timeout 5ms --retry 0 --rnr-retry 6",
		"demo --flows 4 --stall 50ms", "status x --json", "doctor eth0", "--version", "run --help", "",
	} {
		f.Add(strings.ReplaceAll(line, " ", "\x00"))
	}
	f.Fuzz(func(t *testing.T, line string) {
		c, err := parse(strings.Split(line, "\x00")...)
		if err != nil || c.Run.Device == "" {
			return
		}
		config := c.Run.config()
		i := config.Interface
		for what, good := range map[string]bool{
			"MTU":      config.MTU == 0 || config.MTU >= 68 && config.MTU <= 65520,
			"path MTU": i.PathMTU == 0 || i.PathMTU.Valid(),
			"mode":     i.Mode == datapath.Connected || i.Mode == datapath.Datagram,
			"P_Key":    i.PKey&0x7fff != 0,
			"timers":   i.RNRTimer.Valid() && i.AckTimeout <= 31,
			"retries":  i.Retry < 7 && i.RNRRetry < 7,
			"SRQ":      i.SRQ.Size >= 1 && int64(i.SRQ.Size)<<16 <= i.SRQ.MemoryLimit && i.SRQ.MemoryLimit <= 16<<30,
			"GID":      config.GIDIndex == nil || *config.GIDIndex >= 0 && *config.GIDIndex <= 255,
		} {
			if !good {
				t.Errorf("%s out of range in %+v", what, config)
			}
		}
	})
}
