package underlay

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// single sends packets one at a time, by the way that the outbox would.
type single struct {
	message  [1]message
	envelope envelope
	vector   unix.Iovec
}

// send fails with EHOSTUNREACH for a host that n, which may be nil, takes for absent. The packet is not empty.
func (o *single) send(s *socket, e *Endpoint, n *neighbors, to netip.AddrPort, packet []byte) error {
	m, dst, now := &o.message[0], to.Addr(), time.Now()
	o.envelope.address(m, e, to)
	o.vector.Base, m.Iov = &packet[0], &o.vector
	o.vector.SetLen(len(packet))
	m.SetIovlen(1)
	doubted := n != nil && !dst.IsMulticast() && !n.resolved(now, dst)
	if doubted {
		if n.judge(now, dst, s) == notAtAll {
			return unix.EHOSTUNREACH
		}
		o.envelope.askForStamp(m)
	}
	if n != nil {
		n.charge(s, len(packet)+runOverhead)
	}
	_, errno := s.move(unix.SYS_SENDMMSG, o.message[:], 0)
	switch {
	case errno != 0 && doubted:
		n.expect(dst, nil)
	case doubted:
		n.readStamps(s)
	}
	if errno != 0 {
		return errno
	}
	return nil
}
