package ibcm

import "github.com/ipoibd/ipoibd/fabric/mad"

const classVersion = 2

// message is the data of one CM MAD. Its layout lists its fields once, in wire
// order, and serves for both reading and writing.
type message interface {
	attribute() mad.Attribute
	layout(*cursor)
}

func encode(tid uint64, msg message) mad.MAD {
	m := mad.New(mad.Header{
		Class:        mad.ClassCM,
		ClassVersion: classVersion,
		Method:       mad.MethodSend,
		TID:          tid,
		Attribute:    msg.attribute(),
	})
	msg.layout(&cursor{data: m.Data(), writing: true})
	return m
}

func decode(payload []byte) (tid uint64, msg message, err error) {
	m, err := mad.Parse(payload)
	if err != nil {
		return 0, nil, ErrMalformed
	}
	h := m.Header()
	if h.Class != mad.ClassCM {
		return 0, nil, ErrStray
	}
	if h.ClassVersion != classVersion || h.Method != mad.MethodSend {
		return 0, nil, ErrMalformed
	}
	switch h.Attribute {
	case attrREQ:
		msg = new(req)
	case attrMRA:
		msg = new(mra)
	case attrREJ:
		msg = new(rej)
	case attrREP:
		msg = new(rep)
	case attrRTU:
		msg = new(rtu)
	case attrDREQ:
		msg = new(dreq)
	case attrDREP:
		msg = new(drep)
	default:
		return 0, nil, ErrStray
	}
	msg.layout(&cursor{data: m.Data()})
	return h.TID, msg, nil
}

// cursor walks big-endian bit fields. It writes only into zeroed data.
type cursor struct {
	data    []byte
	bit     int
	writing bool
}

// field moves the low width bits of v to or from the wire.
func field[T ~uint8 | ~uint16 | ~uint32 | ~uint64](c *cursor, v *T, width int) {
	var read uint64
	for width > 0 {
		room := 8 - c.bit%8
		n := min(width, room)
		width -= n
		b, shift, mask := &c.data[c.bit/8], room-n, byte(0xff)>>(8-n)
		if c.writing {
			*b |= byte(uint64(*v)>>width) & mask << shift
		} else {
			read = read<<n | uint64(*b>>shift&mask)
		}
		c.bit += n
	}
	if !c.writing {
		*v = T(read)
	}
}

func (c *cursor) flag(v *bool) {
	var bit uint8
	if *v {
		bit = 1
	}
	field(c, &bit, 1)
	*v = bit == 1
}

// bytes moves a field that starts on a byte boundary.
func (c *cursor) bytes(v []byte) {
	if wire := c.data[c.bit/8:]; c.writing {
		copy(wire, v)
	} else {
		copy(v, wire)
	}
	c.bit += 8 * len(v)
}

func (c *cursor) reserved(width int) { c.bit += width }
