package packet

import "net/netip"

// Messages of IGMP (RFC 3376 §4, §7) and MLD (RFC 3810 §5, §8).
const (
	igmp Protocol = 2

	igmpQuery, igmp1Report, igmp2Report, igmpLeave, igmp3Report = 0x11, 0x12, 0x16, 0x17, 0x22
	mldQuery, mldReport, mldDone, mld2Report                    = 130, 131, 132, 143

	reportHeaderLen = 8
	// Kinds of group record. One that includes no source is a leave.
	modeIsInclude, changeToInclude, blockOldSources = 1, 3, 6
)

// MaxQueryLen is the size of the larger of the two queries.
const MaxQueryLen = IPv6HeaderLen + 8 + 28

// Memberships calls each for every group that p joins or leaves, as far as it can
// be read, and returns whether p is a report of IGMP or MLD at all.
func (p IP) Memberships(each func(group netip.Addr, member bool)) bool {
	t, ok := p.Transport()
	if !ok || len(p)-t.Offset < reportHeaderLen {
		return false
	}
	size, message := 16, p[t.Offset:]
	if p.Is4() {
		size = 4
	}
	tell := func(b []byte, member bool) {
		if group, _ := netip.AddrFromSlice(b[:min(size, len(b))]); len(b) >= size && group.IsMulticast() && !group.Is4In6() {
			each(group, member)
		}
	}
	switch v4, v6, kind := p.Is4() && t.Protocol == igmp, !p.Is4() && t.Protocol == ICMPv6, message[0]; {
	case v4 && (kind == igmp1Report || kind == igmp2Report || kind == igmpLeave):
		tell(message[4:], kind != igmpLeave)
	case v6 && (kind == mldReport || kind == mldDone):
		tell(message[8:], kind != mldDone)
	case v4 && kind == igmp3Report, v6 && kind == mld2Report:
		records := message[reportHeaderLen:]
		for n := be.Uint16(message[6:]); n > 0 && len(records) >= 4+size; n-- {
			kind, sources := records[0], int(be.Uint16(records[2:]))
			if kind != blockOldSources {
				tell(records[4:], sources > 0 || kind != modeIsInclude && kind != changeToInclude)
			}
			records = records[min(4+size*(1+sources)+4*int(records[1]), len(records)):]
		}
	default:
		return false
	}
	return true
}

// PutIGMPQuery writes a general query, to be answered within a second. It comes
// from 0.0.0.0, which wins no election of a querier (RFC 4541 §2.1.1).
func PutIGMPQuery(buf []byte) IP {
	const headerLen, routerAlert = IPv4HeaderLen + 4, 0x94
	p := buf[:0]
	p = append(p, 4<<4|headerLen/4, 0xc0, 0, headerLen+12, 0, 0, v4DontFragment>>8, 0, 1, byte(igmp), 0, 0,
		0, 0, 0, 0, 224, 0, 0, 1, routerAlert, 4, 0, 0,
		igmpQuery, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
	setV4HeaderChecksum(p[:headerLen])
	be.PutUint16(p[headerLen+2:], Checksum(p[headerLen:]))
	return p
}

// PutMLDQuery writes a general query from a link-local address, to be answered within a second.
func PutMLDQuery(buf []byte, src netip.Addr) IP {
	const start, routerAlert, padding, milliseconds = IPv6HeaderLen + 8, 5, 1, 1000
	p := PutIPv6Header(buf[:MaxQueryLen], src, netip.IPv6LinkLocalAllNodes(), hopByHop)
	p[7] = 1
	clear(p[IPv6HeaderLen:])
	copy(p[IPv6HeaderLen:], []byte{byte(ICMPv6), 0, routerAlert, 2, 0, 0, padding, 0, mldQuery})
	be.PutUint16(p[start+4:], milliseconds)
	p.SetICMPv6Checksum(start)
	return p
}
