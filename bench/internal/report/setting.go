package report

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/verbs"
)

// setting is how one field of a case is shown.
type setting struct {
	head head
	// phrase puts the value into running text. Its "(s)" is a plural ending.
	phrase string
	value  func(record.Case) string
	// idle, if set, says that the setting does nothing in this case, so a heading can do without it.
	idle func(record.Case) bool
	// ofProfile says that a profile's name stands for the setting.
	ofProfile bool
	// namesLoad says that no load is described without it.
	namesLoad bool
}

var (
	sizeSetting  = &setting{head: head{"SRQ", "size"}, phrase: "SRQ size %s", ofProfile: true, value: func(c record.Case) string { return strconv.Itoa(c.SRQSize) }}
	timerSetting = &setting{head: head{"RNR", "timer"}, phrase: "RNR timer %s", ofProfile: true, value: func(c record.Case) string { return timerText(c.RNRTimer) }}
	retrySetting = &setting{head: head{"RNR", "retry"}, phrase: "RNR retry %s", ofProfile: true, value: func(c record.Case) string { return retryText(c.RNRRetry) }}
)

// settings has every field of a case but its group and profile.
var settings = []*setting{
	{head: head{"", "traffic"}, phrase: "%s traffic", namesLoad: true, value: func(c record.Case) string { return name(c.Traffic) }},
	{head: head{"", "senders"}, phrase: "%s sender(s)", namesLoad: true, value: func(c record.Case) string { return strconv.Itoa(c.Senders) }},
	{head: head{"flows", "each"}, phrase: "%s flow(s) each", value: func(c record.Case) string { return strconv.Itoa(c.Flows) }},
	optional(head{"congestion", "control"}, "congestion %s", "default", func(c record.Case) string { return c.Congestion }, name),
	optional(head{"", "MSS"}, "MSS %s", "auto", func(c record.Case) int { return c.MSS }, strconv.Itoa),
	optional(head{"link", "rate"}, "link %s", "unlimited", func(c record.Case) int64 { return c.Rate }, rateText),
	optional(head{"message", "bytes"}, "message size %s", "none", func(c record.Case) int { return c.Message }, strconv.Itoa),
	optional(head{"send", "depth"}, "send depth %s", "none", func(c record.Case) int { return c.SendDepth }, strconv.Itoa),
	optional(head{"", "iterations"}, "iterations %s", "none", func(c record.Case) int { return c.Iterations }, strconv.Itoa),
	{head: head{"", "stall"}, phrase: "stall %s", namesLoad: true, value: func(c record.Case) string { return timeText(c.Stall) }},
	{
		head: head{"stall", "gap"}, phrase: "%s between stalls", value: func(c record.Case) string { return timeText(c.StallGap) },
		idle: func(c record.Case) bool { return c.Stall == 0 },
	},
	optional(head{"load", "for"}, "load %s", "none", func(c record.Case) record.Seconds { return c.Duration }, timeText),
	optional(head{"", "pause"}, "pause %s", "none", func(c record.Case) record.Seconds { return c.Pause }, timeText),
	{
		head: head{"", "bursts"}, phrase: "%s burst(s)", value: func(c record.Case) string { return strconv.Itoa(c.Bursts) },
		idle: func(c record.Case) bool { return c.Bursts <= 1 },
	},
	{
		head: head{"between", "bursts"}, phrase: "connections %s between bursts", value: betweenText,
		idle: func(c record.Case) bool { return c.Between == "" || c.Pause == 0 },
	},
	{head: head{"SRQ", "policy"}, phrase: "policy %s", ofProfile: true, value: func(c record.Case) string { return name(c.Policy) }},
	sizeSetting,
	optional(head{"SRQ", "limit"}, "SRQ limit %s", "default", func(c record.Case) int64 { return c.SRQMemory }, sizeText),
	timerSetting,
	retrySetting,
	optional(head{"ACK", "timeout"}, "ACK timeout %s", "auto", func(c record.Case) verbs.Timeout { return c.AckTimeout }, verbs.Timeout.String),
	{head: head{"ACK", "retry"}, phrase: "ACK retry %s", ofProfile: true, value: func(c record.Case) string { return strconv.Itoa(int(c.Retry)) }},
	optional(head{"path", "MTU"}, "path MTU %s", "auto", func(c record.Case) int { return c.PathMTU }, strconv.Itoa),
	{head: head{"", "repeats"}, phrase: "%s run(s)", value: func(c record.Case) string { return strconv.Itoa(c.Repeats) }},
}

// optional returns a setting that is idle at its zero value, which reads as unset.
func optional[T comparable](h head, phrase, unset string, field func(record.Case) T, text func(T) string) *setting {
	var zero T
	idle := func(c record.Case) bool { return field(c) == zero }
	return &setting{head: h, phrase: phrase, idle: idle, value: func(c record.Case) string {
		if idle(c) {
			return unset
		}
		return text(field(c))
	}}
}

func (s *setting) say(c record.Case) string {
	value, ending := s.value(c), "s"
	if value == "1" {
		ending = ""
	}
	return fmt.Sprintf(strings.Replace(s.phrase, "(s)", ending, 1), value)
}

func (s *setting) idleIn(c record.Case) bool { return s.idle != nil && s.idle(c) }

// varies reports whether s differs among the cases.
func (s *setting) varies(among []record.Case) bool {
	return slices.ContainsFunc(among, func(c record.Case) bool { return s.value(c) != s.value(among[0]) })
}

// Label returns a short name for c: its profile, and the settings in which it
// differs among these. It leaves out those that the profile's name stands for.
func Label(c record.Case, among []record.Case) string {
	return label(c, distinguishing(append([]record.Case{c}, among...)))
}

func label(c record.Case, keys []*setting) string {
	parts := []string{name(c.Profile)}
	for _, s := range settings {
		// The size is what the profile Smallest finds out.
		if slices.Contains(keys, s) || s == sizeSetting && c.Profile == record.Smallest && c.SRQSize > 0 {
			parts = append(parts, s.say(c))
		}
	}
	return strings.Join(parts, ", ")
}

// distinguishing returns the settings that it takes, beside the profile, to tell the cases apart.
func distinguishing(cases []record.Case) []*setting {
	byProfile := map[record.Profile][]record.Case{}
	for _, c := range cases {
		byProfile[c.Profile] = append(byProfile[c.Profile], c)
	}
	return slices.DeleteFunc(slices.Clone(settings), func(s *setting) bool {
		if !s.ofProfile {
			return !s.varies(cases)
		}
		for profile, same := range byProfile {
			if s.varies(same) && (s != sizeSetting || profile != record.Smallest) {
				return false
			}
		}
		return true
	})
}

func name[T ~string](s T) string { return cmp.Or(clip(string(s), nameLength), unknown) }

func timerText(code uint8) string {
	if timer := verbs.RNRTimerFromCode(code); timer.Code() == code {
		return timer.String()
	}
	return fmt.Sprintf("%d (invalid)", code)
}

func retryText(n verbs.Retries) string {
	if n == verbs.RetryForever {
		return "forever"
	}
	return strconv.Itoa(int(n))
}

func timeText(s record.Seconds) string {
	if s == 0 {
		return "none"
	}
	return s.Duration().String()
}

func sizeText(bytes int64) string { return units.BytesSize(float64(bytes)) }

func rateText(bits int64) string {
	return units.CustomSize("%.4g%s", float64(bits), 1000, []string{"b/s", "kb/s", "Mb/s", "Gb/s"})
}

func betweenText(c record.Case) string {
	if c.Between == record.Close {
		return "closed"
	}
	return name(c.Between)
}
