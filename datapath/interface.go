package datapath

import (
	"cmp"
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/recall"
	"github.com/ipoibd/ipoibd/datapath/internal/reentry"
	"github.com/ipoibd/ipoibd/datapath/internal/subnet"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/internal/wire/relay"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// TAP is the host's side of an interface: a [tuntap.Device], except in tests. All but Write may be slow.
type TAP interface {
	subnet.TAP
	Write(h *tuntap.Header, payload []byte) error
	Neighbors(packet.MAC) ([]tuntap.Neighbor, error)
	Pin(mac packet.MAC, pinned bool) error
	ForgetPathMTUs() error
}

// Queue is one of a TAP's queues.
type Queue = worker.TAP

// Interface is one IPoIB link of a port.
type Interface struct {
	port    *Port
	config  Config // as it was at first
	address arp.Address
	terms   subnet.Terms // likewise
	team    *worker.Team
	ended   chan struct{}
	last    atomic.Pointer[Status]

	// These are the control loop's.
	link   *link // nil until Serve
	ending bool
	cause  error
}

// AddInterface makes an interface's datagram QP, and so its address. It carries nothing until Serve.
func (p *Port) AddInterface(c Config) (*Interface, error) {
	if err := p.Check(c); err != nil {
		return nil, err
	}
	i := &Interface{port: p, config: c, ended: make(chan struct{})}
	var qp worker.UD
	err := p.first.Setup(func() (err error) {
		qp, i.terms, err = p.control.subnet.OpenUD(c.PKey)
		return err
	})
	if err == nil {
		i.address = arp.Address{QPN: qp.QP.QPN(), GID: p.info.GID}
		// Linux never falls back to UD, so promise RC only where its requests can be heard.
		if c.Mode != Datagram && p.control.config.CM == QP1 {
			i.address.Flags = arp.FlagRC
		}
		qp.Address = i.address
		qp.Changed = func(s ud.State) { i.withLink(func(l *link) { l.member.SetQP(s) }) }
		qp.Failed = func(err error) {
			i.withLink(func(l *link) { l.log.Warn("the datagram QP has failed, and will be reset", "reason", err) })
		}
		i.team, err = worker.NewTeam(p.first, qp, i.handle, i.end)
	}
	if err != nil && qp.QP != nil {
		_ = p.first.Do(qp.QP.Close) // or else it goes with the device
	}
	if err != nil {
		return nil, err
	}
	return i, nil
}

// withLink is for the control loop, and does nothing unless the interface is being served.
func (i *Interface) withLink(f func(*link)) {
	if i.link != nil && !i.link.stopped {
		f(i.link)
	}
}

// do is withLink for any goroutine.
func (i *Interface) do(f func(now time.Time, l *link)) {
	c := i.port.control
	_ = c.Do(func() { i.withLink(func(l *link) { f(c.Now(), l) }) }) // it fails if the port has stopped
}

func (i *Interface) handle(now time.Time, e *worker.Event, packet []byte) {
	if i.link != nil && !i.link.stopped {
		i.link.handle(now, e, packet)
	}
}

// Address returns the interface's link address.
func (i *Interface) Address() arp.Address { return i.address }

// DefaultMTU returns the MTU that suits the interface's mode, as far as that is known before it is served.
func (i *Interface) DefaultMTU() int {
	if i.config.Mode == Datagram {
		return subnet.DatagramModeMTU(i.terms.MTU)
	}
	return MaxMTU
}

// Attachment is what an interface needs of the host.
type Attachment struct {
	TAP TAP
	// Queues get a worker each. There are [Config.UsableWorkers] of them, or one.
	Queues []Queue
	Link   tuntap.Link
	// Backpressure says that the TAP slows its senders when it is not read, and does not drop.
	Backpressure bool
	// Offloads is the work that may be left on the frames that are written to it. Peers are offered that.
	Offloads packet.Offloads
	// Hosts and Relay are as for [Interface.SetHosts], which is left out if the first is nil.
	Hosts *Hosts
	Relay relay.Socket
	// FindLoop is [tuntap.Device.FindLoop], or nil.
	FindLoop func(self netip.Addr, hosts []netip.Addr) tuntap.Loop
	// Known is what the TAP's last interface left.
	Known Known
	// Expired counts the frames that have been dropped from its queues since then.
	Expired int
}

// Known is what an interface leaves to the next of its TAP.
type Known struct {
	address arp.Address
	// pairs are the neighbours that know the TAP by that address. They are asked for if it changes, and so learn the new one.
	pairs []recall.Pair
	loop  reentry.Logged

	partition verbs.PKey
	leftovers []worker.Leftover
}

func (k Known) toResend(partition verbs.PKey) []worker.Leftover {
	if k.partition.Full() != partition.Full() {
		return nil
	}
	return k.leftovers
}

func (k Known) toAsk(from arp.Address) []recall.Pair {
	if k.address == from {
		return nil
	}
	return k.pairs
}

// Known returns what the interface has left at its end. Wait must have returned.
func (i *Interface) Known() Known {
	switch l := i.link; {
	case l == nil:
		return Known{}
	case l.stopped:
		return Known{i.address, l.pairs, l.reentry.Logged, i.config.PKey, i.team.Leftovers()}
	default: // its port has failed
		return Known{address: i.address, pairs: l.resolver.Pairs(), loop: l.reentry.Logged}
	}
}

// Heard returns the hosts of the peers that have sent something within that time.
func (i *Interface) Heard(within time.Duration) (hosts map[verbs.GID]bool) {
	i.do(func(now time.Time, l *link) { hosts = l.peers.HeardSince(now.Add(-within)) })
	return hosts
}

// Serve makes the receive queues, and connects the interface to the host. If it fails, the interface is to be removed.
func (i *Interface) Serve(a Attachment) error {
	workers, err := i.port.needWorkers(len(a.Queues))
	if err != nil {
		return err
	}
	var receive *srq.Config
	if i.config.Mode != Datagram {
		receive = new(i.config.SRQ)
		receive.ID = uint64(i.address.QPN)
	}
	if err := i.team.Grow(workers, receive); err != nil {
		return err
	}
	c, record := i.port.control, neigh.LoadRecord(i.config.Record, a.Known.toAsk(i.address))
	return c.Do(func() {
		i.link = newLink(c, i, a, record)
		c.links = append(c.links, i.link)
		if a.Hosts != nil {
			i.link.setHosts(c.Now(), *a.Hosts, a.Relay)
		}
		if !i.config.NoOffload {
			i.team.Coalesce()
		}
		i.team.Serve(a.Queues, a.TAP.Pin)
		for _, left := range a.Known.toResend(i.config.PKey) {
			if i.link.peers.Learn(c.Now(), left.To) != nil {
				i.team.Resend(left)
			}
		}
	})
}

// SetLink tells the interface what has become of its TAP.
func (i *Interface) SetLink(to tuntap.Link) {
	i.do(func(now time.Time, l *link) {
		l.state = to
		l.publish(now)
	})
}

// Reconfigure takes the neighbours, the tuning and FixedMTU of c, which [Port.Check] must have passed. The rest needs a new interface.
func (i *Interface) Reconfigure(c Config) {
	i.do(func(now time.Time, l *link) {
		l.config.Neighbors, l.config.Tuning, l.config.FixedMTU = c.Neighbors, c.Tuning, c.FixedMTU
		l.publish(now)
	})
}

// SetHosts has an interface of the embedded engine take packets from these hosts alone, and send unicast to no other, which
// loses its connections. Where it or its peers are on a card, their copies of multicast go by the socket.
func (i *Interface) SetHosts(h Hosts, socket relay.Socket) {
	i.do(func(now time.Time, l *link) { l.setHosts(now, h, socket) })
}

// SetTunnels tells the interface which UDP tunnels the host's kernel ends. It segments the packets of all others.
func (i *Interface) SetTunnels(t tuntap.Tunnels) {
	i.do(func(time.Time, *link) { i.team.SetTunnels(t) })
}

// ApplyCensus passes on a census of the host's sockets, of which ours says whether they use this interface.
func (i *Interface) ApplyCensus(began time.Time, sockets []srq.Socket, ours func(srq.Socket) bool) error {
	return i.team.ApplyCensus(began, sockets, ours)
}

// Remove tells the interface's peers that their connections are over, and returns when it has given
// back all that it had of the port. The TAP stays open. Remove needs the port's Run to have been started.
func (i *Interface) Remove() {
	_ = i.port.control.Do(func() { i.end(nil) })
	_ = i.Wait()
}

// Wait waits until the interface or its port has ended, and nothing uses the TAP.
// It returns the failure, if it was one, which wraps [tuntap.ErrGone] for a TAP that was deleted.
func (i *Interface) Wait() error {
	select {
	case <-i.ended:
		return i.cause
	case <-i.port.stopped:
		return cmp.Or(i.cause, context.Cause(i.port.failure))
	}
}

// end belongs on the control loop.
func (i *Interface) end(cause error) {
	if i.ending {
		return
	}
	i.ending, i.cause = true, cause
	closeTeam := func() { i.team.Close(func() { close(i.ended) }) }
	if i.link == nil {
		closeTeam()
		return
	}
	i.port.control.stop(i.link)
	i.link.jobs.Close(closeTeam)
}

func gidsOf(addrs []netip.Addr) (gids []verbs.GID) {
	for _, addr := range addrs {
		gids = append(gids, verbs.GIDFromAddr(addr))
	}
	return gids
}
