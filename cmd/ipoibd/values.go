package main

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/arg"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// Values that are plain numbers or text to the packages, but have rules of their own as flags.
type (
	ipMTU       int
	bufferCount int
	byteSize    int64
	gidIndex    int
	flowCount   int
	queueCount  int
	portNumber  int
	seconds     time.Duration // for which a bare number will do
)

const minMTU = 68 // RFC 791

// valueReaders tells kong how each type of flag is written.
func valueReaders() []kong.Option {
	return []kong.Option{
		reads(func(s string) (string, error) { return s, nil }), reads(arg.Duration), reads(arg.Between[flowCount](1, 256)),
		reads(verbs.ParsePKey), reads(verbs.ParseMTU), reads(verbs.ParseRNRTimer), reads(verbs.ParseAckTimeout),
		reads(srq.ParsePolicy), reads(parseRetries), reads(parseMTU), reads(arg.SRQMemory[byteSize]), reads(parsePrefix), reads(parseNeighbor),
		reads(arg.Between[bufferCount](1, arg.MaxSRQMemory/srq.SlotSize)), reads(arg.Between[gidIndex](0, 255)),
		reads(arg.Between[queueCount](1, tuntap.MaxQueues)), reads(arg.Between[portNumber](1, 255)), reads(parseSeconds),
		reads(parseDSCP), reads(upTo[trafficClass](0xff)), reads(upTo[serviceLevel](verbs.MaxSL)),
		reads(parseAllowed), reads(parseListenAddress), reads(arg.OneOf(map[string]logFormat{"text": textLog, "json": jsonLog}, "text or json")),
		reads(arg.OneOf(map[string]slog.Level{
			"debug": slog.LevelDebug, "info": slog.LevelInfo, "warn": slog.LevelWarn, "warning": slog.LevelWarn, "error": slog.LevelError,
		}, "debug, info, warn or error")),
		reads(arg.OneOf(map[string]datapath.Mode{"connected": datapath.Connected, "datagram": datapath.Datagram}, "connected or datagram")),
		reads(arg.OneOf(map[string]datapath.CMTransport{
			"auto": datapath.AutoCM, "qp1": datapath.QP1, "umad": datapath.QP1, "in-band": datapath.InBand, "inband": datapath.InBand,
		}, "auto, qp1 (umad, on a card) or in-band")),
	}
}

var negative = regexp.MustCompile(`^-[0-9]`)

// reads has kong use read for flags of type T, on text without the spaces around it.
func reads[T any](read func(string) (T, error)) kong.Option {
	return kong.TypeMapper(reflect.TypeFor[T](), kong.MapperFunc(func(ctx *kong.DecodeContext, target reflect.Value) error {
		text := ctx.Scan.Peek().String()
		if negative.MatchString(text) {
			ctx.Scan.Pop() // kong would take it for a flag, and read can tell the range
		} else if err := ctx.Scan.PopValueInto("a", &text); err != nil {
			return err
		}
		v, err := read(strings.TrimSpace(text))
		target.Set(reflect.ValueOf(v))
		return err
	}))
}

func parseRetries(text string) (verbs.Retries, error) {
	n, err := arg.Between[int](0, int(verbs.RetryForever)-1)(text)
	if slices.Contains([]string{"7", "forever", "infinite"}, strings.ToLower(text)) {
		err = errors.New("7 can mean forever, which would hide a stuck peer instead of replacing its connection: use 0 to 6")
	}
	return verbs.Retries(n), err
}

func parseSeconds(text string) (seconds, error) {
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	d, err := arg.Duration(text)
	return seconds(d), err
}

func parseMTU(text string) (ipMTU, error) {
	if code, err := arg.Between[int](int(verbs.MTU256), int(verbs.MTU4096))(text); err == nil {
		return 0, fmt.Errorf("%d looks like the code of a path MTU, and this is the IP MTU: you may mean --path-mtu %v", code, verbs.MTU(code))
	}
	return arg.Between[ipMTU](minMTU, datapath.MaxMTU)(text)
}

func parsePrefix(text string) (netip.Prefix, error) {
	p, err := netip.ParsePrefix(text)
	if err != nil || p.Addr().IsMulticast() || p.Addr().IsUnspecified() {
		return p, fmt.Errorf("%q is not a host's address with a prefix length: write it like 198.51.100.1/24", text)
	}
	return p, nil
}

// allowed is a network whose packets are accepted.
type allowed struct{ netip.Prefix }

func parseAllowed(text string) (allowed, error) {
	p, err := netip.ParsePrefix(text)
	if host, notHost := netip.ParseAddr(text); notHost == nil {
		p, err = host.Prefix(host.BitLen())
	}
	if err != nil {
		return allowed{}, fmt.Errorf("%q is not a network or an address: write it like 192.0.2.0/24 or 192.0.2.7", text)
	}
	const mappedBits = 96
	p = p.Masked()
	if p.Addr().Is4In6() {
		p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-mappedBits)
	}
	if p.Addr().IsMulticast() || p.IsSingleIP() && p.Addr().IsUnspecified() {
		return allowed{}, fmt.Errorf("no host sends from %s: name the senders, or all of them as 0.0.0.0/0 or ::/0", text)
	}
	return allowed{p}, nil
}

// listenAddress is HOST:PORT, where an empty HOST means all addresses.
type listenAddress string

func parseListenAddress(text string) (listenAddress, error) {
	host, digits, _ := net.SplitHostPort(text)
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || port == 0 || strings.ContainsAny(host, "/ ") {
		return "", fmt.Errorf("%q is not a host and a port from 1 to 65535: write it like 127.0.0.1:9791 or [::1]:9791, or :9791 for all addresses", text)
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		host = ip.String()
	} else {
		host = strings.ToLower(host)
	}
	return listenAddress(net.JoinHostPort(host, strconv.FormatUint(port, 10))), nil
}

// neighbor is a peer's IP address with its link address.
type neighbor struct {
	ip      netip.Addr
	address arp.Address
}

func (n neighbor) String() string { return fmt.Sprintf("%v=%v", n.ip, n.address) }

func parseNeighbor(text string) (n neighbor, err error) {
	ip, address, paired := strings.Cut(text, "=")
	n.ip, err = netip.ParseAddr(strings.TrimSpace(ip))
	n.ip = n.ip.Unmap().WithZone("")
	if err != nil || !paired || n.ip.IsMulticast() || n.ip.IsUnspecified() {
		return n, fmt.Errorf("%q is not a host's IP address and its link address: write IP=ADDRESS, with the address that `ipoibd status` shows there", text)
	}
	if err = n.address.UnmarshalText([]byte(address)); err == nil && !n.address.IsUnicast() {
		err = fmt.Errorf("%v is not one interface's address: use the one that `ipoibd status` shows there", n.address)
	}
	return n, err
}
