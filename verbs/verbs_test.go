package verbs

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// spellings checks that each input gives the wanted text, or an error that contains it after "!".
func spellings[T fmt.Stringer](t *testing.T, parse func(string) (T, error), cases map[string]string) {
	t.Helper()
	for in, want := range cases {
		v, err := parse(in)
		if part, refused := strings.CutPrefix(want, "!"); refused {
			if err == nil || !strings.Contains(err.Error(), part) {
				t.Errorf("%q: got %v, %v; want an error with %q", in, v, err, part)
			}
		} else if err != nil || v.String() != want {
			t.Errorf("%q: got %v, %v; want %s", in, v, err, want)
		}
	}
}

func TestParsePKey(t *testing.T) {
	spellings(t, ParsePKey, map[string]string{
		"0x8001": "0x8001", "8001": "0x8001", "32769": "0x8001",
		" 0X8001\r\n": "0x8001", //nolint:gocritic // the spaces are the test
		"0x7fff":      "0x7fff", "7FFF": "0x7fff", "ffff": "0xffff", "65535": "0xffff", "5": "0x0005",
		"10": "!0x0010 or 0x000a", "1234": "!0x1234 or 0x04d2",
		"0": "!no partition", "8000": "!no partition", "32768": "!no partition",
		"65536": "!not a P_Key", "0x10000": "!not a P_Key", "": "!not a P_Key", "-1": "!not a P_Key",
	})
}

func TestParseMTU(t *testing.T) {
	spellings(t, ParseMTU, map[string]string{
		"256": "256", "4096": "4096", "4K": "4096", " 1k ": "1024", //nolint:gocritic // the spaces are the test
		"5": "!write the size, 4096", "1500": "!not a path MTU", "0k": "!not a path MTU",
	})
}

func TestParseTimers(t *testing.T) {
	spellings(t, ParseRNRTimer, map[string]string{
		"0": "0 (655.36ms)", "1": "1 (10µs)", "12": "12 (640µs)", "31": "31 (491.52ms)",
		"0.64ms": "12 (640µs)", "1 MS": "14 (1.28ms)", "600ms": "0 (655.36ms)",
		"32": "!neither", "0s": "!neither", "1s": "!too long",
	})
	spellings(t, ParseAckTimeout, map[string]string{
		"14": "14 (67.109ms)", "1s": "18 (1.073742s)", "0": "!timer off", "soon": "!neither",
	})
}

func TestRNRTimerTable(t *testing.T) {
	micros := []time.Duration{
		655360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920,
		2560, 3840, 5120, 7680, 10240, 15360, 20480, 30720, 40960, 61440, 81920, 122880, 163840, 245760, 327680, 491520,
	}
	for code, want := range micros {
		timer := RNRTimerFromCode(uint8(code))
		if !timer.Valid() || timer.Code() != uint8(code) || timer.Duration() != want*time.Microsecond {
			t.Errorf("code %d gives %v", code, timer)
		}
	}
	if RNRTimer(0).Valid() {
		t.Error("the zero value is a valid timer")
	}
}

func TestPKeyAdmits(t *testing.T) {
	for pair, want := range map[[2]PKey]bool{
		{0xffff, 0xffff}: true, {0x7fff, 0xffff}: true, {0x7fff, 0x7fff}: false, {0x8001, 0x8002}: false, {0x8000, 0x8000}: false,
	} {
		if pair[0].Admits(pair[1]) != want || pair[1].Admits(pair[0]) != want {
			t.Errorf("%v: want %v", pair, want)
		}
	}
}

func TestPSNWraps(t *testing.T) {
	if p := PSN(0xfffffe).Add(3); p != 1 || p.Sub(0xfffffe) != 3 || PSN(0xfffffe).Sub(p) != -3 || PSN(0).Add(-1) != 0xffffff {
		t.Errorf("0xfffffe + 3 = %#x", p)
	}
}

func FuzzParse(f *testing.F) {
	for _, s := range []string{"0x8001", "4K", "5ms", "12", "fe80::1"} {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		if k, err := ParsePKey(s); err == nil && !k.Admits(k.Full()) {
			t.Errorf("P_Key %v", k)
		}
		if m, err := ParseMTU(s); err == nil && !m.Valid() {
			t.Errorf("MTU code %d", m)
		}
		if r, err := ParseRNRTimer(s); err == nil && !r.Valid() {
			t.Errorf("RNR timer %d", r)
		}
		if a, err := ParseAckTimeout(s); err == nil && (a == 0 || a > MaxTimeout) {
			t.Errorf("ACK timeout %d", a)
		}
	})
}
