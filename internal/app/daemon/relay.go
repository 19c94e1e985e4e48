package daemon

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/relay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/verbs"
)

// openRelay opens the socket by which the port exchanges multicast with cards, if w is the first to list peers.
func (p *port) openRelay(w *want) error {
	if len(w.hosts.Peers) == 0 || p.relay.Load() != nil {
		return nil
	}
	var number uint16 // the engine needs only answers, at any port
	if p.info.Provider == verbs.IBV {
		number = relay.CardPort
	}
	own := underlay.Endpoint{Addr: p.info.GID.Addr(), Name: p.info.Name, Index: p.info.NetDevice}
	if found, err := underlay.Find(own.Addr.String()); err == nil && found.Index == own.Index {
		own = found // with its subnet and its VRF
	}
	socket, err := underlay.ListenPlain(own, number)
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("--peer on a card needs UDP port %d of %v, which is taken: stop its holder (`ss -ulpn` shows it), or if that is an ipoibd, run both interfaces from one config file", number, own.Addr)
	case err != nil:
		return fmt.Errorf("--peer: %w", err)
	}
	p.relay.Store(socket)
	p.following.Go(func() { p.readRelay(socket) })
	return nil
}

// readRelay gives the loop one packet a turn, so a flood waits in the socket and is dropped there.
func (p *port) readRelay(socket *underlay.Plain) {
	select {
	case <-p.started:
	case <-p.ctx.Done():
		return
	}
	buffer := make([]byte, roce.MaxPacketLen+1) // so that a longer one shows
	for {
		from, packet, err := socket.Receive(buffer)
		if err != nil {
			p.fail(err) // that does nothing if the port has ended, and closed the socket
			return
		}
		p.ReceiveRelayed(from, packet)
	}
}
