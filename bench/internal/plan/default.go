package plan

import (
	"strings"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// defaultSet is what runs when no axis is given. It must end within 90 s.
func defaultSet(level record.Level) []group {
	of := func(values ...string) list { return list{strings.Join(values, ",")} }
	timers := group{"RNR timer by retry count, when the SRQ is too small", Flags{
		SRQSize: of("64"), RNRTimer: of("0.64ms", "10.24ms", "40.96ms", "0"), RNRRetry: of("0", "6", "forever"), Duration: of("1.4s"),
	}, 1}
	if level == record.Verbs {
		return []group{{"The usual settings", Flags{Profile: of("kernel", "infinite", "credits"), Stall: of("0", "50ms")}, 3}, timers}
	}
	under := func(name, traffic, senders string) group {
		return group{name, Flags{
			Profile: of("kernel", "infinite", "windows", "credits", "smallest"), Traffic: of(traffic), Senders: of(senders), Duration: of("1s"),
		}, 1}
	}
	timers.flags.SRQPolicy, timers.flags.Duration = of("fixed"), of("1s")
	return []group{
		under("Bulk TCP", "bulk", "8"),
		under("Small writes", "small", "2"),
		under("A UDP flood", "udp", "2"),
		under("All loads at once", "mixed", "2"),
		{"More window than memory", Flags{
			Profile: of("windows", "clamp", "credits"), Flows: of("8"), SRQMemory: of("32MiB"), Stall: of("150ms"), Duration: of("1.7s"),
		}, 1},
		timers,
	}
}
