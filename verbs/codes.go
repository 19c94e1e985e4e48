package verbs

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// MTU is a path MTU, as its code on the wire. The zero value is not valid.
type MTU uint8

// The path MTUs.
const (
	MTU256 MTU = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// Valid reports whether m is one of the five path MTUs.
func (m MTU) Valid() bool { return m >= MTU256 && m <= MTU4096 }

// Bytes returns the most payload that one packet carries, or 0 if m is not valid.
func (m MTU) Bytes() int {
	if !m.Valid() {
		return 0
	}
	return 128 << m
}

func (m MTU) String() string { return strconv.Itoa(m.Bytes()) }

// ParseMTU reads a path MTU in bytes: 1024, or 1K.
func ParseMTU(text string) (MTU, error) {
	s := strings.ToLower(strings.TrimSpace(text))
	for m := MTU256; m <= MTU4096; m++ {
		if s == m.String() || m >= MTU1024 && s == fmt.Sprintf("%dk", m.Bytes()>>10) {
			return m, nil
		}
		if s == strconv.Itoa(int(m)) {
			return 0, fmt.Errorf("%s looks like an MTU code: write the size, %v", s, m)
		}
	}
	return 0, fmt.Errorf("%q is not a path MTU: use 256, 512, 1024, 2048 or 4096", text)
}

// RNRTimer is the wait that an RNR NAK asks for. Values 1 to 31 are the codes on
// the wire. Code 0 is the longest wait of all, so it is 32 here, and the zero
// value is not valid: a forgotten field cannot turn into 655 ms.
type RNRTimer uint8

const maxRNRTimer RNRTimer = 32

// RNRTimerFromCode returns the timer for the low five bits of code.
func RNRTimerFromCode(code uint8) RNRTimer { return RNRTimer((code-1)&31 + 1) }

// Code returns t as it is written on the wire and given to libibverbs.
func (t RNRTimer) Code() uint8 { return uint8(t) & 31 }

// Valid reports whether t is set.
func (t RNRTimer) Valid() bool { return t >= 1 && t <= maxRNRTimer }

// Duration returns the wait. In units of 10 µs the series runs 1, 2, 3, 4, 6,
// 8, 12, 16 and so on, doubling every second step.
func (t RNRTimer) Duration() time.Duration {
	const unit = 10 * time.Microsecond
	if t < 2 {
		return time.Duration(t) * unit
	}
	return time.Duration(2+t&1) * unit << (t/2 - 1)
}

func (t RNRTimer) String() string { return fmt.Sprintf("%d (%v)", t.Code(), t.Duration()) }

// ParseRNRTimer reads a code from 0 to 31, or a duration, which it rounds up.
func ParseRNRTimer(text string) (RNRTimer, error) {
	step, err := parseCode(text, uint8(maxRNRTimer), func(s uint8) time.Duration { return RNRTimer(s).Duration() })
	if err != nil {
		return 0, err
	}
	return RNRTimerFromCode(step), nil
}

// Timeout is a five-bit code t for 4.096 µs × 2^t.
type Timeout uint8

// MaxTimeout is the largest code.
const MaxTimeout Timeout = 31

// Duration returns the time that t stands for.
func (t Timeout) Duration() time.Duration { return 4096 * time.Nanosecond << t }

func (t Timeout) String() string {
	return fmt.Sprintf("%d (%v)", uint8(t), t.Duration().Round(time.Microsecond))
}

// ParseAckTimeout reads a code from 1 to 31, or a duration, which it rounds up.
func ParseAckTimeout(text string) (Timeout, error) {
	code, err := parseCode(text, uint8(MaxTimeout), func(c uint8) time.Duration { return Timeout(c).Duration() })
	if err == nil && code == 0 {
		err = fmt.Errorf("code 0 turns the timer off, so one lost packet would hang a connection: use 1 to %d", uint8(MaxTimeout))
	}
	return Timeout(code), err
}

// parseCode reads a bare number as a five-bit code, and anything else as a
// duration, for which it returns the first of steps 1 to last that is as long.
func parseCode(text string, last uint8, length func(step uint8) time.Duration) (uint8, error) {
	s := strings.ToLower(strings.Join(strings.Fields(text), ""))
	if code, err := strconv.ParseUint(s, 10, 5); err == nil {
		return uint8(code), nil
	}
	d, err := time.ParseDuration(s)
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("%q is neither a code up to 31 nor a time like 5ms", text)
	}
	for step := uint8(1); step <= last; step++ {
		if length(step) >= d {
			return step, nil
		}
	}
	return 0, fmt.Errorf("%v is too long: the most is %v", d, length(last))
}

// Retries is a three-bit retry count.
type Retries uint8

// RetryForever as an RNR retry count never gives up. As a plain retry count it
// means seven on cards and forever on Linux's rxe.
const RetryForever Retries = 7
