package packet

import "errors"

// ErrNoRoom is why a packet cannot be fragmented, besides ErrMalformed.
var ErrNoRoom = errors.New("headers leave no room for data in a fragment")

// MayFragment reports whether a link should split p rather than answer with
// TooBig. IPv4 says so itself. An IPv6 sender never goes below MinIPv6MTU, so
// up to that size the link must cope (RFC 8200 §5).
func (p IP) MayFragment() bool {
	if p.Is4() {
		return be.Uint16(p[6:])&v4DontFragment == 0
	}
	return len(p) <= MinIPv6MTU
}

// Fragments yields the pieces of one packet, in order. It refers to the packet,
// which it never changes, until the last is taken. The zero value has none.
type Fragments struct {
	header []byte // what every fragment repeats, less any IPv6 fragment header
	data   []byte // still to be sent
	room   int    // for data in one fragment
	offset int    // of data in the whole datagram
	more   bool   // the packet is itself a fragment, and not the last
	id     uint32

	// IPv6 only.
	link int      // where in header the fragment header is announced
	next Protocol // what the fragment header announces
}

// ForceFragment splits p into packets of at most mtu bytes, whatever MayFragment says, as a
// sender of multicast cannot be told that it was too big. id identifies the fragments where p has
// no identification of its own to use; it should differ at each call. A packet that fits is yielded as it is.
func (p IP) ForceFragment(mtu int, id uint32) (Fragments, error) {
	if len(p) <= mtu {
		return Fragments{data: p}, nil
	}
	f := Fragments{id: id}
	var err error
	if p.Is4() {
		err = f.planV4(p, mtu)
	} else {
		err = f.planV6(p, mtu)
	}
	switch {
	case err != nil:
		return Fragments{}, err
	case f.offset+len(f.data) > maxLength, f.more && len(f.data)%8 != 0:
		return Fragments{}, ErrMalformed
	case f.room < 8:
		return Fragments{}, ErrNoRoom
	}
	return f, nil
}

// More reports whether Next has a fragment to give.
func (f *Fragments) More() bool { return len(f.data) > 0 }

// Next writes a fragment to buf, which holds the MTU and does not overlap the
// packet, and returns its length.
func (f *Fragments) Next(buf []byte) int {
	size := len(f.data)
	if f.header == nil {
		copy(buf[:size], f.data)
		f.data = nil
		return size
	}
	if size > f.room {
		size = f.room &^ 7
	}
	more := f.more || size < len(f.data)
	var start int
	if IP(f.header).Is4() {
		start = f.putV4Header(buf, size, more)
	} else {
		start = f.putV6Header(buf, size, more)
	}
	copy(buf[start:start+size], f.data)
	f.data, f.offset = f.data[size:], f.offset+size
	return start + size
}

func (f *Fragments) planV4(p IP, mtu int) error {
	f.header, f.data = p[:p.v4HeaderLen()], p[p.v4HeaderLen():]
	// The fragments get new checksums, which must not bless a damaged header.
	if Checksum(f.header) != 0 {
		return ErrMalformed
	}
	for options := f.header[IPv4HeaderLen:]; len(options) > 0; {
		size := optionLen(options)
		if size == 0 {
			return ErrMalformed
		}
		options = options[size:]
	}
	field := be.Uint16(p[6:])
	f.room, f.offset, f.more = mtu-len(f.header), 8*int(field&v4Offset), field&v4More != 0
	// The ID of a whole packet with DF means nothing, and is often 0 (RFC 6864 §4.1).
	if field&(v4DontFragment|v4More|v4Offset) != v4DontFragment {
		f.id = uint32(be.Uint16(p[4:]))
	}
	return nil
}

// IPv4 options (RFC 791 §3.1).
const (
	optionEnd    = 0
	optionNop    = 1
	optionCopied = 0x80
)

// optionLen returns the size of the first option, or 0 if it is malformed.
func optionLen(options []byte) int {
	switch {
	case options[0] == optionEnd:
		return len(options)
	case options[0] == optionNop:
		return 1
	case len(options) < 2 || options[1] < 2 || int(options[1]) > len(options):
		return 0
	}
	return int(options[1])
}

func (f *Fragments) putV4Header(buf []byte, size int, more bool) int {
	header := buf[:len(f.header)]
	copy(header, f.header)
	if f.offset > 0 {
		blankUncopied(header[IPv4HeaderLen:])
	}
	field := uint16(f.offset / 8)
	if more {
		field |= v4More
	}
	be.PutUint16(header[2:], uint16(len(header)+size))
	be.PutUint16(header[4:], uint16(f.id))
	be.PutUint16(header[6:], field)
	setV4HeaderChecksum(header)
	return len(header)
}

// blankUncopied overwrites the options that belong in the first fragment alone,
// which keeps all headers one size.
func blankUncopied(options []byte) {
	for len(options) > 0 && options[0] != optionEnd {
		size := optionLen(options)
		if options[0]&optionCopied == 0 {
			for i := range size {
				options[i] = optionNop
			}
		}
		options = options[size:]
	}
}

// planV6 cuts p at its fragment header if it has one, and otherwise after the
// last header that nodes on the way must read (RFC 8200 §4.5).
func (f *Fragments) planV6(p IP, mtu int) error {
	link, offset := 6, IPv6HeaderLen
	f.link, f.next, f.header, f.data = link, Protocol(p[link]), p[:offset], p[offset:]
	for kind := f.next; kind.isExtension(); kind = Protocol(p[link]) {
		size, ok := p.extensionLen(kind, offset)
		if !ok {
			return ErrMalformed
		}
		if kind == fragment {
			field := be.Uint16(p[offset+2:])
			f.link, f.next, f.header, f.data = link, Protocol(p[offset]), p[:offset], p[offset+size:]
			f.offset, f.more = int(field&v6Offset), field&v6More != 0
			// A fragment that is a whole packet may share its ID (RFC 6946 §4).
			if f.offset > 0 || f.more {
				f.id = be.Uint32(p[offset+4:])
			}
			break
		}
		link, offset = offset, offset+size
		if kind != destinationOptions {
			f.link, f.next, f.header, f.data = link, Protocol(p[link]), p[:offset], p[offset:]
		}
	}
	f.room = mtu - len(f.header) - fragmentHeaderLen
	return nil
}

func (f *Fragments) putV6Header(buf []byte, size int, more bool) int {
	end := len(f.header) + fragmentHeaderLen
	copy(buf, f.header)
	be.PutUint16(buf[4:], uint16(end+size-IPv6HeaderLen))
	buf[f.link] = byte(fragment)
	field := uint16(f.offset)
	if more {
		field |= v6More
	}
	header := buf[len(f.header):end]
	header[0], header[1] = byte(f.next), 0
	be.PutUint16(header[2:], field)
	be.PutUint32(header[4:], f.id)
	return end
}
