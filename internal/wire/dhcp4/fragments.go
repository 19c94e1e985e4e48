package dhcp4

import "github.com/ipoibd/ipoibd/internal/wire/packet"

const (
	maxPartial = 4

	moreFragments  = 0x2000
	fragmentOffset = 0x1fff
)

// fragments joins the pieces of messages that were too long for a datagram. Clients
// and most servers read from packet sockets, so the kernel does not do it for them.
// Pieces must come in order, as those from one sender do.
type fragments struct {
	partial [maxPartial]packet.IP // empty if free
	next    int
}

// begin keeps a first fragment, in place of the oldest.
func (f *fragments) begin(ip packet.IP) {
	if packet.Checksum(ip[:headerLen(ip)]) != 0 {
		return
	}
	p := f.find(ip)
	if p == nil {
		p = &f.partial[f.next]
		f.next = (f.next + 1) % maxPartial
	}
	*p = append((*p)[:0], ip...)
}

// add takes a later fragment. If that ends a packet, it returns the whole, which
// is valid until the next begin.
func (f *fragments) add(ip packet.IP) packet.IP {
	p := f.find(ip)
	if p == nil {
		return nil
	}
	field, data := be.Uint16(ip[6:]), ip[headerLen(ip):]
	if 8*int(field&fragmentOffset) != len(*p)-headerLen(*p) || len(*p)+len(data) > maxPacket {
		return nil
	}
	*p = append(*p, data...)
	if field&moreFragments != 0 {
		return nil
	}
	whole := *p
	*p = whole[:0]
	be.PutUint16(whole[6:], 0)
	whole.SetLength()
	return whole
}

// find returns the partial packet that has the identification and addresses of ip.
func (f *fragments) find(ip packet.IP) *packet.IP {
	for i, p := range &f.partial {
		if len(p) > 0 && [2]byte(p[4:]) == [2]byte(ip[4:]) && [8]byte(p[12:]) == [8]byte(ip[12:]) {
			return &f.partial[i]
		}
	}
	return nil
}

func headerLen(ip packet.IP) int { return 4 * int(ip[0]&0xf) }

func isLaterFragment(ip packet.IP) bool { return be.Uint16(ip[6:])&fragmentOffset != 0 }
