package worker

import (
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// Steering brings nearly every packet to its worker. The rest is copied there: what leaves or came as a datagram while its
// flow belongs to a worker other than the first, and what waited while its peer was pinned or unpinned. All copies pass the first worker.

// handoff is a packet on its way to another worker, which deals with it whatever its own snapshot says.
type handoff struct {
	link  *Link
	step  step
	eth   packet.Ethernet
	state tx.State
}

type step uint8

const (
	toQueue    step = iota // from the TAP, for a peer's send queue or a group
	toDatagram             // ready to leave as a datagram
	toHost                 // DHCP that came on a connection
	toLedger               // came as a datagram, which the host has been given
)

// Connect gives a further worker its pipes from and to the first. It is for any goroutine that is no loop, before w runs.
func (w *Worker) Connect(first *Worker) error {
	const values = 2048
	bytes := w.handoffBytes()
	w.up, w.down = loop.NewPipe[handoff](first.Loop, values, bytes), loop.NewPipe[handoff](w.Loop, values, bytes)
	w.inbound = append(w.inbound, w.down)
	return first.Do(func() { first.inbound = append(first.inbound, w.up) })
}

// takeHandoffs leaves them in their pipes while there is no buffer to copy them to.
func (w *Worker) takeHandoffs(now time.Time) {
	w.behind = false
	for _, p := range w.inbound {
		emptied := p.Drain(func(h *handoff, wire []byte) bool {
			switch {
			case h.link.worker != w:
				w.handOff(*h, wire, &w.account.Drops)
			case !w.pool.Available(now):
				return false
			default:
				h.link.takeHandoff(now, h, wire)
			}
			return true
		})
		w.behind = w.behind || !emptied
	}
}

func (w *Worker) handOff(h handoff, wire []byte, drops *drop.Counts) {
	pipe := w.up
	if pipe == nil {
		pipe = h.link.worker.down
	}
	if !pipe.Push(h, wire) {
		drops[drop.QueueFull]++
	}
}

// handOff copies a packet to the link of another worker.
func (l *Link) handOff(to int, h handoff, wire []byte) {
	l.handedOver++
	h.link = l.team[to]
	l.worker.handOff(h, wire, &l.account.Drops)
}

// forward is handOff for a message, which it takes.
func (l *Link) forward(to int, step step, dst packet.MAC, m tx.Message) {
	l.handOff(to, handoff{step: step, eth: packet.Ethernet{Dst: dst}, state: m.State}, m.Wire().Data)
	m.Free()
}

func (l *Link) takeHandoff(now time.Time, h *handoff, wire []byte) {
	if l.closing {
		l.account.Drops[drop.LinkDown]++
		return
	}
	if h.step == toLedger {
		if p := l.needPeer(h.eth.Src); p != nil {
			l.srq.Inbound(now, p.id, wire)
		}
		return
	}
	if h.step == toHost {
		l.deliverIP(now, l.needPeer(h.eth.Src), h.eth, arrival{IP: wire})
		return
	}
	m, ok := l.account.Copy(now, wire)
	if !ok {
		return
	}
	m.State = h.state
	if h.step == toDatagram {
		l.datagrams.unicast(now, l.peers.find(h.eth.Dst), m)
	} else {
		l.enqueue(now, h.eth.Dst, m)
	}
}
