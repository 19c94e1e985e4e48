package main

import (
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

func TestQoSFlags(t *testing.T) {
	given := func(n uint8) verbs.Optional { return verbs.Optional{Value: n, Given: true} }
	for flags, want := range map[string]verbs.QoS{
		"--dscp 26":                     {TrafficClass: given(104)},
		"--dscp AF31":                   {TrafficClass: given(104)},
		"--dscp cs6":                    {TrafficClass: given(192)},
		"--dscp 0 --sl 0":               {TrafficClass: given(0), SL: given(0)},
		"--tclass=0x6a -S 3":            {TrafficClass: given(106), SL: given(3)},
		"--dscp 26 --traffic-class 106": {TrafficClass: given(106)},
		"--sl 15":                       {SL: given(15)},
	} {
		if got := runConfig(t, strings.Fields(flags)...).Interface.QoS; got != want {
			t.Errorf("%s gives %+v, want %+v", flags, got, want)
		}
	}
	for flags, says := range map[string]string{
		"--dscp 106":                   `--dscp: "106" is out of range: use a number from 0 to 63, or --traffic-class 106`,
		"--dscp -1":                    `--dscp: "-1" is out of range`,
		"--dscp af51":                  `--dscp: "af51" is not a number`,
		"--traffic-class 256":          `--traffic-class: "256" is out of range`,
		"-S 16":                        `--sl: "16" is out of range`,
		"--dscp 26 --traffic-class 26": "--traffic-class 26 means DSCP 6, which disagrees with --dscp 26",
	} {
		if _, err := parse(strings.Fields("run --device eth0 " + flags)...); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s: got %v, want %q", flags, err, says)
		}
	}
}
