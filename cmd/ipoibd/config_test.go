package main

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
	"unicode"

	"github.com/pelletier/go-toml/v2"
	encoding "golang.org/x/text/encoding/unicode"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/conffile"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	frozenFile  = "testdata/version1.toml"
	exampleFile = "../../packaging/ipoibd.toml"
	oneTable    = "[[interface]]\ndevice = \"eth0\"\n"
)

func settingsIn(text string) (*settings, error) {
	file, err := conffile.Parse("test.toml", []byte(text))
	if err != nil {
		return nil, err
	}
	return interpret(file)
}

func mustMean(t testing.TB, text string) *settings {
	t.Helper()
	s, err := settingsIn(text)
	if err != nil {
		t.Fatalf("%v, in\n%s", err, text)
	}
	return s
}

func contentsOf(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestFirstFormatOpens(t *testing.T) {
	p := netip.MustParsePrefix
	far := arp.Address{Flags: arp.FlagRC, QPN: 0x48, GID: netip.MustParseAddr("fe80::2:c903:b:6521").As16()}
	storage := daemon.Config{
		Name: "storage", Device: "eth0", Addrs: []netip.Prefix{p("198.51.100.1/24"), p("2001:db8::1/64")}, MTU: 9000, Keep: true,
		Peers: []string{"192.0.2.2", "node3.example"}, Allow: []netip.Prefix{p("203.0.113.0/24"), p("192.0.2.7/32")}, NoOffload: true,
		Interface: datapath.Config{
			Mode: datapath.Connected, PKey: 0x8001, Tuning: datapath.Tuning{PathMTU: verbs.MTU2048, RNRTimer: 12, RNRRetry: 3, AckTimeout: 14, Retry: 5},
			SRQ: srq.Config{Policy: srq.Fixed, Size: 512, MemoryLimit: 64 << 20},
		},
	}
	fabric, plain := defaultConfig(), defaultConfig()
	fabric.Name, fabric.Device, fabric.GIDIndex, fabric.CM = "fabric", "mlx5_0:1", new(0), datapath.InBand
	fabric.Pathd, fabric.PathdKeyFile = far.GID, "/etc/ipoibd/pathd.key"
	fabric.Interface.Mode, fabric.Interface.Neighbors = datapath.Datagram, map[netip.Addr]arp.Address{netip.MustParseAddr("198.51.100.9"): far}
	plain.Device, plain.MTU = "192.0.2.1", 65520

	s := mustMean(t, contentsOf(t, frozenFile))
	if got, want := s.configs(), []daemon.Config{storage, fabric, plain}; !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
	if want := (daemonFlags{[]listenAddress{"127.0.0.1:9791"}, 30 * time.Second, logFlags{jsonLog, slog.LevelWarn}}); !reflect.DeepEqual(s.daemon, want) {
		t.Errorf("got %+v, want %+v", s.daemon, want)
	}
}

func TestFileAsPeopleSaveIt(t *testing.T) {
	clean := contentsOf(t, frozenFile)
	utf16 := func(order encoding.Endianness) string {
		text, _ := encoding.UTF16(order, encoding.UseBOM).NewEncoder().String(clean)
		return text
	}
	var decoded map[string]any
	var inline strings.Builder
	err := toml.Unmarshal([]byte(clean), &decoded)
	if err = errors.Join(err, toml.NewEncoder(&inline).SetTablesInline(true).Encode(decoded)); err != nil {
		t.Fatal(err)
	}
	const metricsLine = "metrics = \"127.0.0.1:9791\"\n"
	for name, text := range map[string]string{
		"CRLF":                    strings.ReplaceAll(clean, "\n", "\r\n"),
		"byte-order mark":         "\ufeff" + clean,
		"UTF-16LE":                utf16(encoding.LittleEndian),
		"UTF-16BE":                utf16(encoding.BigEndian),
		"Latin-1 comment":         "# M\xfcller\n" + clean,
		"no last newline":         strings.TrimSpace(clean),
		"indented":                strings.ReplaceAll(clean, "\n", " \n\t"),
		"no-break spaces":         strings.ReplaceAll(clean, " ", "\u00a0"),
		"single quotes":           strings.ReplaceAll(clean, `"`, "'"),
		"single brackets":         strings.ReplaceAll(clean, "[[interface]]", "[Interface]"),
		"written by a program":    inline.String(),
		"daemon's key at the end": strings.Replace(clean, metricsLine, "", 1) + metricsLine,
		"daemon's key repeated":   clean + "log-level = \"WARNING\"\n" + metricsLine,
		"as large as may be":      clean + strings.Repeat("#", conffile.MaxSize-len(clean)),
	} {
		path := filepath.Join(t.TempDir(), "file")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := readSettings(path); err != nil || !reflect.DeepEqual(got, mustMean(t, clean)) {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}

func TestKeysMeanWhatFlagsMean(t *testing.T) {
	for flags, lines := range map[string][]string{
		"":              {"", "keep = false", `keep = "No"`, "addr = []", `peer = ""`, "srq-size = 256", `cm = "AUTO"`},
		"--keep":        {"keep = true", `keep = "true"`, "Keep = TRUE", `KEEP = " Yes "`, "keep = 1"},
		"--pkey 0x8001": {"pkey = 0x8001", "pkey = 32769", "pkey = 8001", `pkey = "8001"`, `pkey = "0X8001"`, "P_Key = 0X8001", `pkey = "32769"`},
		"--pkey 0x7fff": {"pkey = 0x7fff", "pkey = 0x7FFF", "pkey = 7fff", "pkey = 32767"},
		"--pkey 0x80e1": {"pkey = 80e1", "pkey = 80E1"}, // a float to TOML
		"--pkey 0x0010": {"pkey = 0x10", "pkey = 0x0010"},
		"--srq-memory 64MiB": {
			`srq-memory = "64M"`, `srq_memory = "64 MiB"`, `SRQMemory = "64mb"`, "srq-memory = 64M # bare", "srq-memory=64 MiB\r", "srq-memory = 67_108_864",
		},
		"--path-mtu 4096":        {"path-mtu = 4096", `path_mtu = "4096"`, "path-mtu = 4K", `"path-mtu" = +4_096`},
		"--rnr-timer 12":         {"rnr-timer = 12", `rnr-timer = "12"`, `rnr-timer = "0.64 MS"`, "rnr-timer = 640µs"},
		"--mode datagram":        {`mode = "Datagram"`, "mode = datagram", `mode = """datagram"""`},
		"--addr 2001:db8::a/64":  {`addr = ["2001:DB8::A/64"]`, `addr = "2001:db8::a/64"`, "addr = 2001:db8::a/64"},
		"--peer a --peer b":      {`peer = ["a", "b"]`, `peer = "a, b,"`, "peer = [\n'a', # one\n'b',\n]"},
		"--allow 192.0.2.7/32":   {`allow = "192.0.2.7"`, `allow = ["::ffff:192.0.2.7"]`},
		"--allow 203.0.113.0/24": {`allow = "203.0.113.9/24"`, `allow = "::ffff:203.0.113.0/120"`},
	} {
		want := runConfig(t, strings.Fields(flags)...)
		for _, line := range lines {
			got := mustMean(t, oneTable+line+"\n").configs()[0]
			if want.Interface.Mode == datapath.Connected {
				want.MTU = datapath.MaxMTU
			}
			if !reflect.DeepEqual(got, want) {
				t.Errorf("%s:\ngot  %+v\nwant %+v", line, got, want)
			}
		}
	}
}

func TestBadFileIsNamedWithItsLine(t *testing.T) {
	var many strings.Builder
	for i := range maxInterfaces + 1 {
		fmt.Fprintf(&many, "[[interface]]\nname = \"i%d\"\ndevice = \"eth%d\"\n", i, i)
	}
	for _, c := range []struct {
		text string
		line int
		says string
	}{
		{"", 0, "no interface"},
		{"[\x00[\x00i\x00", 0, "UTF-8"},
		{oneTable + "mut = 9000", 3, `unknown key "mut": did you mean "mtu"?`},
		{oneTable + `address = "198.51.100.1/24"`, 3, `did you mean "addr"?`},
		{oneTable + "srq.size = 16", 3, `did you mean "srq-size"?`},
		{oneTable + "frobnicate = 1", 3, "run --help"},
		{oneTable + `config = "other.toml"`, 3, "unknown key"},
		{oneTable + "help = true", 3, "unknown key"},
		{"\r\n" + oneTable + "\r\nmtu = 5\r\n", 5, "you may mean path-mtu 4096"},
		{oneTable + "pkey = 10", 3, "0x0010 or 0x000a"},
		{oneTable + "pkey = 0x8000", 3, "names no partition"},
		{oneTable + "retry = 7", 3, "forever"},
		{oneTable + "retry = -1", 3, "0 to 6"},
		{oneTable + "mtu = 9000.5", 3, "not a number"},
		{oneTable + "mtu = [9000]", 3, "one value"},
		{oneTable + "mtu = {a = 1}", 3, "plain values"},
		{oneTable + `keep = "perhaps"`, 3, "true"},
		{oneTable + "addr = [\n\"198.51.100.1/24\",\n\"198.51.100.2\",\n]", 5, "like 198.51.100.1/24"},
		{oneTable + `allow = "0.0.0.0"`, 3, "0.0.0.0/0"},
		{oneTable + "metrics = 9791", 3, ":9791 for all addresses"},
		{oneTable + "mtu = 9000\nMTU = 9000", 4, "set in line 3"},
		{"log-level = \"info\"\n" + oneTable + `log-level = "warn"`, 4, "line 1 gives it another value"},
		{oneTable + "\nsrq-size = 8192", 4, "above srq-memory 256MiB"},
		{oneTable + `pathd-key-file = "key"`, 3, "pathd GID"},
		{oneTable + `name = "a\u001b[2J"`, 3, `"a\x1b[2J"`},
		{oneTable + "name = \"m\xfcller\"", 3, "not UTF-8"},
		{oneTable + `name = "far-too-long-a-name"`, 3, "1 to 15 bytes"},
		{oneTable + `name = "open`, 3, "not TOML"},
		{oneTable + "mode: connected", 3, "`mode: connected` is not TOML"},
		{oneTable + "mtu =", 3, "not TOML"},
		{oneTable + `peer = "` + strings.Repeat("a,", maxListed+1) + `"`, 3, "up to 4096"},
		{oneTable + oneTable + "pkey = 8001", 3, "ibcm0"},
		{oneTable + "\n" + oneTable + `name = "second"`, 4, "second"},
		{"\n[[interface]]\nmtu = 9000", 2, "missing device"},
		{"\n[[interfaces]]", 2, "the only one is [[interface]]"},
		{`device = "eth0"`, 1, "put the line [[interface]] above it"},
		{many.String(), 3*maxInterfaces + 1, "up to 256"},
	} {
		_, err := settingsIn(c.text)
		if bad, ok := errors.AsType[*conffile.Error](err); !ok || bad.Line != c.line || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%.90q: got %v, want line %d and %q", c.text, err, c.line, c.says)
		}
	}
}

func TestOnlyASmallFileIsRead(t *testing.T) {
	dir := t.TempDir()
	large, pipe := filepath.Join(dir, "large"), filepath.Join(dir, "pipe")
	if err := errors.Join(os.WriteFile(large, nil, 0o600), os.Truncate(large, conffile.MaxSize+1), syscall.Mkfifo(pipe, 0o600)); err != nil {
		t.Fatal(err)
	}
	for path, says := range map[string]string{
		large: "1 MiB", pipe: "not a regular file", "/dev/zero": "not a regular file", dir: "not a regular file", dir + "/none": "no such file",
	} {
		if _, err := readSettings(path); err == nil || !strings.HasPrefix(err.Error(), path+": ") || !strings.Contains(err.Error(), says) {
			t.Errorf("%s: got %v, want %q", path, err, says)
		}
	}
}

func TestFlagsBesideAConfigFile(t *testing.T) {
	for _, extra := range []string{"--device=eth0", "--pkey=0xffff", "--keep", "ibcm0"} {
		if _, err := parse("run", "--config", frozenFile, extra); err == nil || !strings.Contains(err.Error(), "cannot go with --config") {
			t.Errorf("%s: got %v", extra, err)
		}
	}
	c, err := parse("run", "--config", frozenFile, "--log-level", "info", "--metrics", "[0::1]:1")
	if err != nil {
		t.Fatal(err)
	}
	s, err := c.Run.load()
	if want := (daemonFlags{[]listenAddress{"[::1]:1"}, 30 * time.Second, logFlags{jsonLog, slog.LevelInfo}}); err != nil || !reflect.DeepEqual(s.daemon, want) {
		t.Errorf("got %v, %v, want %+v", s, err, want)
	}
}

func TestCheckShowsEveryKey(t *testing.T) {
	lines := strings.Split(mustMean(t, oneTable+`ack-timeout = "60ms"`).String(), "\n")
	for _, want := range []string{
		`name = "ibcm0"`, "mtu = 65520", `pkey = "0xffff"`, "srq-size = 256", `srq-memory = "256MiB"`, "keep = false", `cm = "auto"`,
		"rnr-timer = 20 # 10.24ms", "ack-timeout = 14 # 67.109ms", "# path-mtu is not set (what the device carries)", `log-level = "info"`,
	} {
		if !slices.Contains(lines, want) {
			t.Errorf("no line %q in %q", want, lines)
		}
	}
}

// FuzzConfigFile checks that a file is refused in one printable line, or else that what
// `check` prints for it is strict TOML that means the same.
func FuzzConfigFile(f *testing.F) {
	for _, text := range []string{
		contentsOf(f, frozenFile), contentsOf(f, exampleFile), "\ufeff" + oneTable + "pkey = 7fff\r\nsrq_memory = 1.5 g\nrnr-timer = 0",
		`interface = [{device = "a", name = "7", peer = 'b\,c,"d"'}]`, oneTable + "srq-memory = 100000\nmetrics = [':1', ':1']", oneTable + "addr = [[",
	} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s, err := settingsIn(text)
		if err != nil {
			if _, ok := errors.AsType[*conffile.Error](err); !ok || strings.ContainsFunc(err.Error(), unicode.IsControl) {
				t.Fatalf("refused with %q", err)
			}
			return
		}
		if err := toml.Unmarshal([]byte(s.String()), new(any)); err != nil {
			t.Errorf("%v, in\n%v", err, s)
		}
		if again := mustMean(t, s.String()); !reflect.DeepEqual(again, s) {
			t.Errorf("%v\nreads back as\n%v", s, again)
		}
	})
}
