package plan

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/arg"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

var (
	readProfile = arg.OneOf(map[string]record.Profile{
		"credits": record.Credits, "flight": record.Flight, "windows": record.Windows, "clamp": record.Clamp,
		"kernel": record.Kernel, "infinite": record.Infinite, "smallest": record.Smallest,
	}, "credits, windows, clamp, kernel, infinite or smallest")
	readTraffic = arg.OneOf(map[string]record.Traffic{
		"bulk": record.Bulk, "small": record.Small, "request": record.Request, "rr": record.Request, "udp": record.UDP, "mixed": record.Mixed,
	}, "bulk, small, udp, request or mixed")
	readBetween = arg.OneOf(map[string]record.Between{"close": record.Close, "closed": record.Close, "open": record.Open}, "close or open")
)

func readRNRTimer(text string) (uint8, error) {
	t, err := verbs.ParseRNRTimer(text)
	return t.Code(), err
}

func readRNRRetry(text string) (verbs.Retries, error) {
	switch strings.ToLower(text) {
	case "forever", "infinite", "inf":
		return verbs.RetryForever, nil
	}
	return arg.Between[verbs.Retries](0, int(verbs.RetryForever))(text)
}

func readPathMTU(text string) (int, error) {
	m, err := verbs.ParseMTU(text)
	return m.Bytes(), err
}

func readMessageSize(text string) (int, error) {
	n, err := units.RAMInBytes(text)
	if err != nil || n < 1 || n > srq.SlotSize {
		return 0, fmt.Errorf("%q is not a size from 1 to 65536 bytes", text)
	}
	return int(n), nil
}

var congestionName = regexp.MustCompile(`^[a-z0-9_]{1,15}$`)

func readCongestion(text string) (string, error) {
	if name := strings.ToLower(text); congestionName.MatchString(name) {
		return name, nil
	}
	return "", fmt.Errorf("%q is not the name of a congestion control: use one like cubic or bbr", text)
}

// bitRate leaves out "Mbps" and "MB/s", which tc reads as bytes and most people as bits.
var bitRate = regexp.MustCompile(`^([0-9.]+[kmg])(bits?|bits?/s)?$`)

func readRate(text string) (int64, error) {
	s := arg.Squeeze(text)
	if s == "0" || s == "unlimited" {
		return 0, nil
	}
	if m := bitRate.FindStringSubmatch(s); m != nil {
		if n, err := units.FromHumanSize(m[1]); err == nil && n >= 1e6 && n <= 100e9 {
			return n, nil
		}
	}
	return 0, fmt.Errorf("%q is not clearly a rate in bits from 1Mbit to 100Gbit: write it like 500Mbit, or unlimited", text)
}

// seconds returns a reader of times from low to high.
func seconds(low, high string) func(string) (record.Seconds, error) {
	from, _ := time.ParseDuration(low)
	to, _ := time.ParseDuration(high)
	return func(text string) (record.Seconds, error) {
		d, err := arg.Duration(text)
		if err == nil && (d < from || d > to) {
			err = fmt.Errorf("%q is out of range: use %s to %s", text, low, high)
		}
		return record.Seconds(d.Seconds()), err
	}
}

// bareSeconds lets read take a number without a unit, as perftest's -D does.
func bareSeconds(read func(string) (record.Seconds, error)) func(string) (record.Seconds, error) {
	return func(text string) (record.Seconds, error) {
		if _, err := strconv.ParseFloat(text, 64); err == nil {
			text += "s"
		}
		return read(text)
	}
}
