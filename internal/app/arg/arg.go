// Package arg reads the kinds of value that several commands take. An error says what to write instead.
package arg

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/srq"
)

// MaxSRQMemory is the largest memory limit that an SRQ may be given.
const MaxSRQMemory = 16 * units.GiB

// Between returns a reader of whole numbers from low to high.
func Between[T ~int | ~uint8](low, high int) func(string) (T, error) {
	return func(text string) (T, error) {
		n, err := strconv.Atoi(text)
		if errors.Is(err, strconv.ErrSyntax) {
			return 0, fmt.Errorf("%q is not a number: use one from %d to %d", text, low, high)
		}
		if err != nil || n < low || n > high {
			return 0, fmt.Errorf("%q is out of range: use a number from %d to %d", text, low, high)
		}
		return T(n), nil
	}
}

// OneOf returns a reader of the names in values, in any letter case.
func OneOf[T any](values map[string]T, choices string) func(string) (T, error) {
	return func(text string) (T, error) {
		v, ok := values[strings.ToLower(text)]
		if !ok {
			return v, fmt.Errorf("%q is not known: use %s", text, choices)
		}
		return v, nil
	}
}

// SRQMemory reads an SRQ's memory limit.
func SRQMemory[T ~int64](text string) (T, error) {
	n, err := units.RAMInBytes(Squeeze(text))
	if err != nil || n < srq.SlotSize || n > MaxSRQMemory {
		return 0, fmt.Errorf("%q is not a size from 64KiB to 16GiB: write it like 256MiB", text)
	}
	return T(n), nil
}

// Squeeze makes "50 MS" into "50ms".
func Squeeze(text string) string { return strings.ToLower(strings.Join(strings.Fields(text), "")) }

// Duration reads a length of time.
func Duration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(Squeeze(text))
	if err != nil {
		return 0, fmt.Errorf("%q is not a time: write it like 50ms or 6s", text)
	}
	return d, nil
}
