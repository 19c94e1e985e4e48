package ibcm

import (
	"bytes"
	"testing"

	"github.com/ipoibd/ipoibd/test/capture"
	"github.com/ipoibd/ipoibd/verbs"
)

// constant makes a manager choose the communication ID that a capture expects.
type constant uint64

func (c constant) Uint64() uint64 { return uint64(c) }

// recorded returns the first message of type T in a capture of rxe, and who sent it.
func recorded[T message](t *testing.T, name string) (none T, sender int) {
	for _, d := range capture.RoCE(t, capture.RXE(name)) {
		_, msg, _ := decode(cmPayload(d.Data))
		if msg, ok := msg.(T); ok {
			return msg, int(d.Src.Addr().As4()[3])
		}
	}
	t.Fatalf("%s has no %T", name, none)
	return none, 0
}

func TestAcceptUcmatose(t *testing.T) {
	request, _ := recorded[*req](t, "cm-ucmatose")
	reply, _ := recorded[*rep](t, "cm-ucmatose")
	ready, _ := recorded[*rtu](t, "cm-ucmatose")
	bye, sender := recorded[*dreq](t, "cm-ucmatose")
	ack, _ := recorded[*drep](t, "cm-ucmatose")
	equal(t, "host that disconnects", sender, 1)

	h := newHost(t, 1, 0)
	h.cfg.Rand = constant(reply.local)
	h.cfg.Listener = func(r Request) (Terms, bool) {
		const tcpPortSpace, ucmatosePort = 0x0106, 7471
		return Terms{PKey: verbs.DefaultPKey}, r.Service == tcpPortSpace<<16|ucmatosePort
	}
	must(t, h.hear(2, request))
	c := h.event(Requested).Conn
	equal(t, "private data", bytes.Equal(c.PeerPrivate(), request.private[:]), true)
	h.Accept(h.now, c, reply.qpn, reply.rnrRetry)
	equal(t, "IDs", said[*rep](h).commIDs, reply.commIDs)
	must(t, h.hear(2, ready))
	h.event(Established)

	h.Disconnect(h.now, c)
	equal(t, "DREQ", *said[*dreq](h), *bye)
	must(t, h.hear(2, ack))
	h.runOut()
	h.quiet()
}

func TestDialUcmatose(t *testing.T) {
	request, _ := recorded[*req](t, "cm-ucmatose")
	reply, _ := recorded[*rep](t, "cm-ucmatose")
	ready, _ := recorded[*rtu](t, "cm-ucmatose")
	bye, _ := recorded[*dreq](t, "cm-ucmatose")
	ack, _ := recorded[*drep](t, "cm-ucmatose")

	h := newHost(t, 2, 0)
	h.cfg.Rand = constant(request.localID)
	d := dialTo(1, request.qpn)
	d.Services, d.Private = []ServiceID{request.service}, request.private[:]
	d.AckTimeout, d.Route.Path.FlowLabel, d.Route.Path.Rate = request.primary.ackTimeout, request.primary.flowLabel, request.primary.rate
	c := h.dial(d)
	ours := said[*req](h)
	equal(t, "path", ours.primary, request.primary)
	equal(t, "private data", ours.private, request.private)

	must(t, h.hear(1, reply))
	h.event(Replied)
	h.Confirm(h.now, c)
	equal(t, "IDs", said[*rtu](h).commIDs, ready.commIDs)
	must(t, h.hear(1, bye))
	equal(t, "DREP", *said[*drep](h), *ack)
	h.closed(c, Cause{Ending: Disconnected})
}

func TestNoListenerAsTheKernel(t *testing.T) {
	request, _ := recorded[*req](t, "cm-rej")
	refusal, _ := recorded[*rej](t, "cm-rej")
	server, client := pair(t)
	wantErr(t, server.hear(2, request), ErrStray)
	equal(t, "REJ", *said[*rej](server), *refusal)

	client.cfg.Rand = constant(request.localID)
	c := client.dial(dialTo(1, 10))
	must(t, client.hear(1, refusal))
	client.closed(c, Cause{NoService, ReasonServiceID})
}
