package main

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"strconv"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// Values that are plain numbers or text to the packages, but have rules of their own as flags.
type (
	ipMTU       int
	bufferCount int
	byteSize    int64
	gidIndex    int
)

const (
	leastMTU      = 68 // RFC 791
	mostSRQMemory = 16 * units.GiB
)

// valueReaders tells kong how each type of flag is written.
func valueReaders() []kong.Option {
	return []kong.Option{
		reads(func(s string) (string, error) { return s, nil }),
		reads(verbs.ParsePKey), reads(verbs.ParseMTU), reads(verbs.ParseRNRTimer), reads(verbs.ParseAckTimeout),
		reads(srq.ParsePolicy), reads(parseRetries), reads(parseMTU), reads(parseSize), reads(parsePrefix),
		reads(between[bufferCount](1, mostSRQMemory/srq.SlotSize)), reads(between[gidIndex](0, 255)),
		reads(oneOf(map[string]datapath.Mode{"connected": datapath.Connected, "datagram": datapath.Datagram}, "connected or datagram")),
		reads(oneOf(map[string]datapath.Carrier{
			"auto": datapath.AutoCarrier, "qp1": datapath.QP1, "umad": datapath.QP1, "in-band": datapath.InBand, "inband": datapath.InBand,
		}, "auto, qp1 (umad, on a card) or in-band")),
	}
}

// reads has kong use parse for flags of type T, on text without the spaces around it.
func reads[T any](parse func(string) (T, error)) kong.Option {
	return kong.TypeMapper(reflect.TypeFor[T](), kong.MapperFunc(func(ctx *kong.DecodeContext, target reflect.Value) error {
		var text string
		if err := ctx.Scan.PopValueInto("value", &text); err != nil {
			return err
		}
		v, err := parse(strings.TrimSpace(text))
		target.Set(reflect.ValueOf(v))
		return err
	}))
}

func between[T ~int](least, most int) func(string) (T, error) {
	return func(text string) (T, error) {
		n, err := strconv.Atoi(text)
		if err != nil || n < least || n > most {
			return 0, fmt.Errorf("%q is out of range: use a number from %d to %d", text, least, most)
		}
		return T(n), nil
	}
}

func oneOf[T any](values map[string]T, choices string) func(string) (T, error) {
	return func(text string) (T, error) {
		v, ok := values[strings.ToLower(text)]
		if !ok {
			return v, fmt.Errorf("%q is not known: use %s", text, choices)
		}
		return v, nil
	}
}

func parseRetries(text string) (verbs.Retries, error) {
	n, err := between[int](0, int(verbs.RetryForever)-1)(text)
	if text == "7" {
		err = errors.New("7 can mean forever, which would hide a stuck peer instead of replacing its connection: use 0 to 6")
	}
	return verbs.Retries(n), err
}

func parseMTU(text string) (ipMTU, error) {
	if code, err := between[int](int(verbs.MTU256), int(verbs.MTU4096))(text); err == nil {
		return 0, fmt.Errorf("%d looks like the code of a path MTU, and this is the IP MTU: you may mean --path-mtu %v", code, verbs.MTU(code))
	}
	return between[ipMTU](leastMTU, datapath.MaxMTU)(text)
}

func parseSize(text string) (byteSize, error) {
	n, err := units.RAMInBytes(text)
	if err != nil || n < srq.SlotSize || n > mostSRQMemory {
		return 0, fmt.Errorf("%q is not a size from 64KiB to 16GiB: write it like 256MiB", text)
	}
	return byteSize(n), nil
}

func parsePrefix(text string) (netip.Prefix, error) {
	p, err := netip.ParsePrefix(text)
	if err != nil || p.Addr().IsMulticast() || p.Addr().IsUnspecified() {
		return p, fmt.Errorf("%q is not a host's address with a prefix length: write it like 198.51.100.1/24", text)
	}
	return p, nil
}
