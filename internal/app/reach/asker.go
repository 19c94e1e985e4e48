package reach

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/probe"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

const repeatEvery = 250 * time.Millisecond

// trial is a question that is being repeated. Each repetition has a token of its own, so an answer shows its round trip.
type trial struct {
	*Result
	send    func(token uint64) error
	accepts func(source netip.Addr) bool // nil for any
}

func allAnswered(trials []*trial) bool {
	return !slices.ContainsFunc(trials, func(t *trial) bool { return !t.Answered })
}

type sent struct {
	*trial
	at time.Time
}

// asker sends questions from one address, and matches what comes back.
type asker struct {
	*sockets
	peer netip.Addr
	sent map[uint64]sent
	// The last ICMP errors about packets for the peer.
	rejection, tooBig *ICMPError
}

func newAsker(from underlay.Endpoint, peer netip.Addr, card bool) (*asker, error) {
	s, err := openSockets(from, card)
	if err != nil {
		return nil, fmt.Errorf("open a socket on %v: %w", from.Addr, err)
	}
	return &asker{sockets: s, peer: peer, sent: map[uint64]sent{}}, nil
}

func (a *asker) probe(r *Result, dst netip.Addr, q probe.Question) *trial {
	to := netip.AddrPortFrom(dst, roce.UDPPort)
	return &trial{Result: r, send: func(token uint64) error {
		q.Token = token
		return a.udp.Send(to, q.Packet(a.udp.Self(), to))
	}}
}

// The connection manager's messages (IBA 12.6).
const (
	cmVersion               = 2
	attrDREQ  mad.Attribute = 0x15
	attrDREP  mad.Attribute = 0x16
)

// disconnect asks QP 1 to end a connection whose IDs are zero. There is none, and every connection manager says that it is ended.
func (a *asker) disconnect(r *Result, key verbs.PKey) *trial {
	to := netip.AddrPortFrom(a.peer, roce.UDPPort)
	return &trial{Result: r, send: func(token uint64) error {
		m := mad.New(mad.Header{Class: mad.ClassCM, ClassVersion: cmVersion, Method: mad.MethodSend, TID: token, Attribute: attrDREQ})
		h := roce.Header{PKey: key, DestQPN: verbs.GSIQPN, QKey: verbs.GSIQKey, SrcQPN: verbs.GSIQPN}
		return a.udp.Send(to, probe.Seal(a.udp.Self(), to, h, m[:]))
	}}
}

// ping returns an ICMP echo that is as large as a datagram with that payload, or nothing if none can be sent.
func (a *asker) ping(r *Result, size int) []*trial {
	if a.echo < 0 {
		return nil
	}
	var kind icmp.Type = ipv6.ICMPTypeEchoRequest
	if a.peer.Is4() {
		kind = ipv4.ICMPTypeEcho
	}
	return []*trial{{Result: r, send: func(token uint64) error {
		data := make([]byte, probe.HeaderLen+size+roce.ICRCLen)
		be.PutUint64(data, token)
		message, err := (&icmp.Message{Type: kind, Body: &icmp.Echo{ID: int(a.udp.Self().Port()), Data: data}}).Marshal(nil)
		if err != nil {
			return err
		}
		return a.sendEcho(a.peer, message)
	}}}
}

// round repeats the trials that have no answer, until done or the limit.
func (a *asker) round(ctx context.Context, limit time.Duration, trials []*trial, done func() bool) {
	var due time.Time
	for end := time.Now().Add(limit); ctx.Err() == nil && !done() && time.Now().Before(end); {
		// The last repetition has time to be answered.
		if now := time.Now(); !now.Before(due) && end.Sub(now) > repeatEvery {
			due = now.Add(repeatEvery)
			for _, t := range trials {
				a.repeat(t)
			}
		}
		a.receive(repeatEvery/5, a)
	}
}

func (a *asker) repeat(t *trial) {
	if t.Answered {
		return
	}
	token := rand.Uint64()
	a.sent[token] = sent{t, time.Now()}
	// A send also reports the ICMP error that has come for an earlier one, and then does nothing else.
	err := t.send(token)
	if err != nil && a.readErrors(a) {
		err = t.send(token)
	}
	t.Refusal = nil
	if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.ENOBUFS) {
		t.Refusal = err
	}
}

// answered takes a token that has come back.
func (a *asker) answered(token uint64, source netip.Addr, delivered bool, answer probe.Answer) {
	switch s, ok := a.sent[token]; {
	case !ok || s.Answered || s.accepts != nil && !s.accepts(source):
	case delivered:
		*s.Result = Result{Answered: true, Source: source, RTT: time.Since(s.at), Answer: answer}
	default:
		s.Filtered = true
	}
}

func (a *asker) onDatagram(source netip.Addr, packet []byte, delivered bool) {
	if token, answer, ok := parseDatagram(packet); ok {
		a.answered(token, source, delivered, answer)
	}
}

// parseDatagram reads the answer to a probe or to a DREQ from a UDP payload.
func parseDatagram(packet []byte) (token uint64, _ probe.Answer, ok bool) {
	if answer, err := probe.ParseAnswer(packet); err == nil {
		return answer.Token, answer, true
	}
	var h roce.Header
	payload, err := h.Parse(packet)
	if err != nil || h.DestQPN != verbs.GSIQPN || len(payload) < mad.Len {
		return 0, probe.Answer{}, false
	}
	m, err := mad.Parse(payload[:mad.Len])
	if err != nil {
		return 0, probe.Answer{}, false
	}
	return m.Header().TID, probe.Answer{}, m.Header().Attribute == attrDREP
}

func (a *asker) onICMP(source netip.Addr, message []byte) {
	const headerLen, echoReply4, echoReply6 = 8, 0, 129
	if len(message) >= headerLen+8 && (source.Is4() && message[0] == echoReply4 || source.Is6() && message[0] == echoReply6) {
		a.answered(be.Uint64(message[headerLen:]), source, true, probe.Answer{})
	}
}

func (a *asker) onError(dst netip.Addr, e ICMPError) {
	switch {
	case dst != a.peer:
	case e.Kind == TooBig:
		a.tooBig = &e
	default:
		a.rejection = &e
	}
}
