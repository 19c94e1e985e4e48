package datapath

import (
	"cmp"
	"log/slog"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// A request is repeated every 134 ms, or every ACK timeout of the interface if that is longer,
	// so a peer that comes back is found at once.
	leastResponseTimeout = verbs.Timeout(15)
	requestRetries       = 6
	// probeWait is how long large packets wait for the answer to an in-band request. An ipoibd
	// gives it within milliseconds and a kernel never, so after that they leave as datagrams.
	probeWait = 100 * time.Millisecond
	// strangerBackoff is the first wait before a peer that ignored an in-band request, as a kernel does, is asked again.
	strangerBackoff = 30 * time.Second
)

// dial starts a connection if the peer has none and may be asked for one.
// Connections carry data one way, from the side that dialled, as Linux's do.
func (p *peer) dial(now time.Time) {
	i := p.ifc
	if p.out != nil || i.srq == nil || !p.resolved() || now.Before(p.dialAt) || !i.port.subnet.route(now, p) {
		return
	}
	c := p.newConn()
	p.out, c.dialled = c, p.path
	p.narrows.expire(now)
	c.prepare(nil, func(now time.Time, err error) {
		d := cm.Dial{
			Route: p.route(p.narrows.limit(c.dialled)), PeerQPN: p.address.QPN, Interface: i.terms(),
			AckTimeout: p.ackTimeout(now), Retry: i.config.Retry, RNRRetry: i.config.RNRRetry,
			ResponseTimeout: i.responseTimeout(), MaxRetries: requestRetries,
		}
		c.flight = p.flight()
		d.Interface.Flight = c.flight
		c.probing = d.Route.Via != verbs.GSIQPN && !p.marked
		if err == nil {
			d.QPN, c.askedAt = c.qp.QPN(), now
			c.cm, err = i.port.cm.Dial(now, d)
		}
		if err != nil {
			c.close(now)
			p.fallBack(now, err.Error(), leastRefusal)
			return
		}
		i.port.byCM[c.cm] = c
		p.schedule(now)
	})
}

// probeOverdueAt returns when the peer starts to look like a kernel, or zero unless it is being asked whether it is an ipoibd.
func (p *peer) probeOverdueAt() time.Time {
	if c := p.out; c != nil && c.probing && c.cm != nil && !p.marked && !p.datagramOnly {
		return c.askedAt.Add(probeWait)
	}
	return time.Time{}
}

func (i *Interface) responseTimeout() verbs.Timeout {
	return max(leastResponseTimeout, cmp.Or(i.config.AckTimeout, i.port.info.AckTimeout))
}

// agree takes the terms that the peer's REQ or REP gave.
func (c *conn) agree(e cm.Event) {
	config := &c.peer.ifc.config
	c.guid, c.mtu, c.params = e.Peer.GUID, min(e.Peer.ReceiveMTU-headerLen, MaxMTU), e.Params
	c.params.RNRTimer = config.RNRTimer
	c.params.RNRRetry = min(c.params.RNRRetry, config.RNRRetry)
	if !e.Peer.Marked {
		c.params.RNRRetry = 0 // Linux would have us wait 655 ms each time
	}
	c.offload = e.Peer.Offload && !config.NoOffload
	c.peer.marked = e.Peer.Marked
}

// connect readies the QP on the terms that were agreed, and then is as prepare.
func (c *conn) connect(now time.Time, done func(now time.Time, err error)) {
	c.peer.ifc.port.subnet.settle(now, c, func(now time.Time, err error) {
		if err != nil {
			done(now, err)
		} else {
			c.prepare(&c.params, done)
		}
	})
}

func (c *conn) replied(now time.Time, e cm.Event) {
	p, port := c.peer, c.peer.ifc.port
	c.agree(e)
	p.ackTimer.Reconnected(now, c.endpoint())
	c.params.AckTimeout = p.ackTimeout(now)
	c.params.Handshake = now.Sub(c.askedAt) % p.ifc.responseTimeout().Duration() // since the last repeat
	if !e.Peer.ReliesOnFlight {
		c.flight = 0
	}
	c.connect(now, func(now time.Time, err error) {
		if err != nil {
			port.cm.Reject(now, c.cm, cm.NoResources)
			c.close(now)
			p.fallBack(now, err.Error(), leastRefusal)
			return
		}
		port.cm.Confirm(now, c.cm)
		c.ready, p.datagramOnly = true, false
		if !p.brokenAt.IsZero() {
			p.ifc.reconnects++
			p.ifc.reconnecting += now.Sub(p.brokenAt)
		} else {
			p.log(now, slog.LevelInfo, "connected", slog.Int("mtu", c.mtu), slog.Int("path_mtu", c.params.Path.MTU.Bytes()))
		}
		p.brokenAt = time.Time{}
		p.heard(now)
		p.pump(now)
	})
}

func (i *Interface) accept(now time.Time, e cm.Event) {
	address := arp.Address{QPN: e.Peer.QPN, GID: e.Params.Path.DGID}
	if known, ok := i.peers.address(address.MAC()); ok {
		address.Flags = known.Flags
	} else if e.Route.Via == verbs.GSIQPN {
		address.Flags = arp.FlagRC
	}
	p := i.learn(now, address)
	if p == nil {
		i.port.cm.Reject(now, e.Conn, cm.NoResources)
		return
	}
	c := p.newConn()
	c.cm, i.port.byCM[e.Conn] = e.Conn, c
	c.agree(e)
	c.flight, c.peerAckTimeout = e.Peer.Flight, e.PeerAckTimeout
	p.in = append(p.in, c)

	// A new GUID means that the peer has restarted, and knows nothing of our connection.
	if old := p.out; old != nil && old.ready && old.guid != c.guid {
		old.fail(now, "the peer has restarted")
	}
	if path := e.Params.Path; !path.Global {
		i.port.subnet.heardAt(now, p, path.DLID)
	}
	if p.datagramOnly && p.marked {
		p.dialAt = now // it takes connections after all
	}
	c.connect(now, func(now time.Time, err error) {
		if err != nil {
			i.port.cm.Reject(now, c.cm, cm.NoResources)
			c.close(now)
			p.log(now, slog.LevelWarn, "refused a connection", slog.String("reason", err.Error()))
			return
		}
		if p.declare(now) {
			c.answer(now)
		} else {
			i.unanswered = append(i.unanswered, c)
		}
	})
}

// answer sends the REP, unless the connection has ended meanwhile.
func (c *conn) answer(now time.Time) {
	i := c.peer.ifc
	i.port.cm.Accept(now, c.cm, c.qp.QPN(), i.config.RNRRetry)
}

// established retires the peer's earlier connections, whose DREQs may have been lost.
func (c *conn) established(now time.Time) {
	c.peer.befriend()
	for c.peer.in[0] != c && slices.Contains(c.peer.in, c) {
		c.peer.in[0].close(now)
	}
	c.peer.declare(now)
}

// ended acts on the connection manager's word that c is over.
func (c *conn) ended(now time.Time, cause cm.Cause) {
	p, wasOut, wasReady := c.peer, c == c.peer.out, c.ready
	c.close(now)
	if wasOut && cause.Ending == cm.TimedOut {
		p.ifc.port.subnet.doubt(now, p)
	}
	switch {
	case !wasOut:
		return
	case wasReady && (cause.Ending == cm.Idle || cause.Ending == cm.Disconnected):
		if cause.Ending == cm.Idle {
			p.doublings = 0
		}
		if p.queued() > 0 {
			p.pump(now)
		}
		return
	case wasReady, cause.Ending == cm.Stale, cause.Ending == cm.Disconnected, cause.Ending == cm.TimedOut && !c.probing:
		if wasReady {
			p.broke(now)
		}
		p.retryLater(now, cause.String())
	case cause.Ending == cm.NoService && p.address.RC():
		// The address promised a listener, so it is out of date. Falling back would
		// tell the host "too big", which it would still believe of the new one.
		p.retryLater(now, cause.String())
	case c.probing:
		p.fallBack(now, cause.String(), strangerBackoff)
		return // a kernel or a host in datagram mode; silence will tell if it has gone
	default:
		p.fallBack(now, cause.String(), leastRefusal)
	}
	p.solicit(now) // it may have come back with another QPN
}
