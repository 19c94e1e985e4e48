package daemon

import "testing"

func TestRatesAsSysfsWritesThem(t *testing.T) {
	for text, mbps := range map[string]int{
		"2.5 Gb/sec (1X SDR)\n": 2500, "56 Gb/sec (4X FDR)\n": 56000, "400 Gb/sec (4X NDR)\n": 400000, "10 Gb/sec (4X)\n": 10000,
		"": 0, "100 Mb/sec\n": 0,
	} {
		if got := parseRate(text); got.Mbps != mbps || got.HalfDuplex {
			t.Errorf("%q gave %+v: want %d Mb/s", text, got, mbps)
		}
	}
}
