package underlay

import (
	"cmp"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/probe"
)

// probes is what queue 0's link needs to answer them.
type probes struct {
	responder *probe.Responder
	// source sends the answers that go to the RoCEv2 port. From that port, a firewall that
	// tracks connections could take them for replies, and pass them where it drops the workers' packets.
	source *socket
}

// AnswerProbes has r called during Receive.
func (u *UDP) AnswerProbes(r *probe.Responder) { u.probes.responder = r }

// takeProbe reports whether it has disposed of a packet of the message that is being walked.
func (u *UDP) takeProbe(now time.Time, dst netip.Addr, packet []byte, intact bool) bool {
	if u.probes.responder == nil {
		return false
	}
	from := u.in.envelopes[u.in.next-1].source()
	reply, done := u.probes.responder.Respond(now, probe.Arrival{From: from, Dst: dst, Packet: packet, Intact: intact})
	if reply == nil {
		return done
	}
	err := u.sendReply(reply)
	if err != nil {
		u.drops[drop.SendFailed]++
	}
	return done
}

func (u *UDP) sendReply(r *probe.Reply) (err error) {
	s := u.sockets[0]
	if r.Way != probe.ToSourcePort {
		if u.probes.source == nil {
			err = u.home.Do(func() (err error) {
				s, err = openSocket(u.endpoint, u.endpoint.Addr, unicastBuffer, (*socket).bindSource)
				return err
			})
			if err != nil {
				return err
			}
			u.probes.source = s
		}
		s = u.probes.source
	}
	s.setClass(r.Class)
	return new(single).send(s, &u.endpoint, &u.neighbors, r.To, r.Packet(s.name()))
}

func (p *probes) close() {
	if p.source != nil {
		_ = p.source.close() // nothing waits in it
		p.source = nil
	}
}

// Asker is a non-blocking UDP socket on a free source port, whose packets leave as the engine's do. Its owner polls and reads FD.
type Asker struct {
	s        *socket
	endpoint Endpoint
}

// OpenAsker opens one on e, in the calling thread's namespace.
func OpenAsker(e Endpoint) (Asker, error) {
	s, err := openSocket(e, e.Addr, unicastBuffer, func(s *socket) error {
		return cmp.Or(s.bindSource(), s.set(option{unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0}))
	})
	return Asker{s, e}, err
}

// FD returns the socket's descriptor.
func (a Asker) FD() int { return a.s.fd }

// Self returns what the socket is bound to.
func (a Asker) Self() netip.AddrPort { return a.s.name() }

// Burst is what [UDP.Burst] would be for this process.
func (a Asker) Burst() int { return a.s.burst() }

// Send never waits.
func (a Asker) Send(to netip.AddrPort, packet []byte) error {
	return new(single).send(a.s, &a.endpoint, nil, to, packet)
}

// Close closes the socket.
func (a Asker) Close() { _ = a.s.close() }
