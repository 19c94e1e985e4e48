package reach

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// ErrorKind is what an ICMP error says, in either family.
type ErrorKind uint8

// The kinds.
const (
	Prohibited ErrorKind = iota
	NoRoute
	NoHost
	NoPort
	TooBig
	TimeExceeded
)

// ICMPError is what a host or a router has said of a question.
type ICMPError struct {
	Kind ErrorKind
	From netip.Addr
	MTU  int // with TooBig
}

type icmpCode struct{ origin, kind, code uint8 }

// errorKinds is from RFC 792 and RFC 4443. What it lacks is a filter's doing.
var errorKinds = map[icmpCode]ErrorKind{
	{unix.SO_EE_ORIGIN_ICMP, 3, 0}:  NoRoute,
	{unix.SO_EE_ORIGIN_ICMP, 3, 1}:  NoHost,
	{unix.SO_EE_ORIGIN_ICMP, 3, 3}:  NoPort,
	{unix.SO_EE_ORIGIN_ICMP, 3, 4}:  TooBig,
	{unix.SO_EE_ORIGIN_ICMP, 3, 6}:  NoRoute,
	{unix.SO_EE_ORIGIN_ICMP, 3, 7}:  NoHost,
	{unix.SO_EE_ORIGIN_ICMP, 11, 0}: TimeExceeded,
	{unix.SO_EE_ORIGIN_ICMP6, 1, 0}: NoRoute,
	{unix.SO_EE_ORIGIN_ICMP6, 1, 2}: NoRoute,
	{unix.SO_EE_ORIGIN_ICMP6, 1, 3}: NoHost,
	{unix.SO_EE_ORIGIN_ICMP6, 1, 4}: NoPort,
	{unix.SO_EE_ORIGIN_ICMP6, 2, 0}: TooBig,
	{unix.SO_EE_ORIGIN_ICMP6, 3, 0}: TimeExceeded,
}

// parseError reads a struct sock_extended_err, and the address of the error's sender behind it.
func parseError(data []byte) (e ICMPError, ok bool) {
	var raw unix.SockExtendedErr
	n, err := binary.Decode(data, binary.NativeEndian, &raw)
	if err != nil {
		return e, false
	}
	switch offender := data[n:]; {
	case raw.Origin == unix.SO_EE_ORIGIN_ICMP && len(offender) >= unix.SizeofSockaddrInet4:
		e.From = netip.AddrFrom4([4]byte(offender[4:]))
	case raw.Origin == unix.SO_EE_ORIGIN_ICMP6 && len(offender) >= unix.SizeofSockaddrInet6:
		e.From = netip.AddrFrom16([16]byte(offender[8:]))
	default:
		return e, false
	}
	e.Kind, e.MTU = errorKinds[icmpCode{raw.Origin, raw.Type, raw.Code}], int(raw.Info)
	return e, true
}
