package datapath

import (
	"cmp"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/datapath/internal/bridge"
	"github.com/ipoibd/ipoibd/datapath/internal/conn"
	"github.com/ipoibd/ipoibd/datapath/internal/loop"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/pathmtu"
	"github.com/ipoibd/ipoibd/datapath/internal/recall"
	"github.com/ipoibd/ipoibd/datapath/internal/reentry"
	"github.com/ipoibd/ipoibd/datapath/internal/subnet"
	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/internal/wire/relay"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// link is the control loop's side of an interface. It joins the parts to each other, and gives each the workers' events that concern it.
type link struct {
	owner   *Interface
	config  Config
	state   tuntap.Link
	terms   subnet.Terms
	log     *slog.Logger
	notes   notes
	drops   drop.Counts
	stopped bool
	listed  []netip.Addr  // the peers of its [Hosts]
	pairs   []recall.Pair // the resolver's, as it stopped
	// backpressure is that of its [Attachment].
	backpressure bool

	team     *worker.Team
	jobs     *loop.Jobs
	guests   *bridge.Guests
	peers    *neigh.Table
	resolver *neigh.Resolver
	member   subnet.Member
	conns    *conn.Service
	paths    *pathmtu.Paths
	lessons  *pathmtu.Lessons
	reentry  *reentry.Watch
}

func newLink(c *control, i *Interface, a Attachment, record *neigh.Record) *link {
	l := &link{owner: i, config: i.config, state: a.Link, terms: i.terms, team: i.team, jobs: c.NewJobs(), backpressure: a.Backpressure}
	l.log = c.config.Log.With("interface", a.Link.Name)
	l.drops[drop.Expired] = uint64(a.Expired)
	l.notes = notes{log: l.log, told: map[string]bool{}}
	write := func(h tuntap.Header, payload []byte) { worker.CountWrite(&l.drops, a.TAP.Write(&h, payload)) }

	l.guests = bridge.NewGuests(bridge.Config{
		Agent: bridge.AgentOf(i.address), Write: write, Publish: l.team.SetGuest,
		Full: func() {
			l.drops[drop.GuestLimit]++
			l.notes.explain("guests", "the table of guests is full, so idle ones are forgotten and new ones may be slow to reach")
		},
		SharedChanged: func(shared bool) {
			l.team.SetShared(shared)
			l.member.GuestsChanged(shared)
		},
		Moved: func(from, to packet.MAC) { l.resolver.Moved(from, to) },
	})
	l.peers = neigh.NewTable(i.address, l.team, c.limits, &l.drops)
	l.member = c.subnet.Join(c.Now(), subnet.MemberConfig{
		Partition: l.config.PKey, Terms: l.terms, Team: l.team, Peers: l.peers, Guests: l.guests,
		TAP: a.TAP, Write: write, Jobs: l.jobs, Log: l.log, Explain: l.notes.explain,
		TermsChanged: func(now time.Time, t subnet.Terms) {
			l.terms = t
			l.publish(now)
		},
		PathChanged: func(now time.Time, p *neigh.Peer, router verbs.LID) { l.conns.PathChanged(now, p, router) },
	})
	l.resolver = neigh.NewResolver(neigh.Config{
		Peers: l.peers, Guests: l.guests, Jobs: l.jobs, Write: write, HostNeighbors: a.TAP.Neighbors, HeardAt: l.member.HeardAt, Record: record,
		Unanswered: l.config.Unanswered,
		Arrived: func(ip netip.Addr) {
			if ip.Is6() { // its solicited-node group is to be joined
				l.member.GuestsChanged(false)
			}
		},
		RecordFailed: func(err error) {
			l.notes.explain("record", "neighbours cannot be recorded, so kernel peers will take half a minute to find a restarted daemon: let it write there: "+err.Error())
		},
	})
	if l.config.NoOffload {
		a.Offloads = 0
	}
	l.reentry = l.newReentry(a)
	l.paths, l.lessons = l.newPaths(c), l.newLessons(a.TAP)
	l.conns = c.conns.Add(conn.ServiceConfig{
		QPN: i.address.QPN, Team: l.team, Peers: l.peers, Member: l.member, Solicit: l.resolver.Solicit, Returned: l.resolver.Returned, Log: l.log, Drops: &l.drops,
		Connected: l.config.Mode != Datagram, Grants: cmp.Or(l.config.SRQ.Policy, srq.Credits) == srq.Credits, Offloads: a.Offloads,
		Paths: l.paths,
	})
	l.publish(c.Now())
	return l
}

func (l *link) datagramMTU() int { return l.terms.MTU.Bytes() - tx.HeaderLen }

// publish gives every part what it needs of the config, the TAP's state and the subnet's terms.
func (l *link) publish(now time.Time) {
	l.guests.SetLink(now, l.state)
	l.resolver.Static = l.config.Neighbors
	l.team.Set(worker.Settings{
		MAC: l.state.MAC, MTU: l.state.MTU, DatagramMTU: l.datagramMTU(), PKey: l.terms.PKey, QKey: l.terms.QKey, LoopbackKey: l.terms.LoopbackKey,
		Backpressure: l.backpressure, BaseMTU: l.baseMTU(), QoS: l.config.QoS.On(l.owner.port.info.LinkLayer),
	})
	l.member.SetSL(now, l.config.QoS.SL)
	l.conns.Set(now, l.config.Tuning, l.terms.Keys, l.state.MTU)
	l.member.SetLink(now, l.state, l.config.Mode == Datagram && !l.config.FixedMTU)
}

func (l *link) setHosts(now time.Time, h Hosts, socket relay.Socket) {
	address, port, peers := l.owner.address, l.owner.port.info, gidsOf(h.Peers)
	if port.Provider == verbs.Soft {
		gate := neigh.NewGate(append(slices.Clone(peers), address.GID), h.Networks, l.log)
		refused := slices.DeleteFunc(slices.Clone(l.peers.All()), func(p *neigh.Peer) bool { return !p.Resolved() || gate.Admits(p.Address.GID) })
		l.conns.HangUp(now, refused...) // while the DREQs may still go
		for _, p := range refused {
			l.peers.Forget(p, drop.NotAllowed)
		}
		l.peers.Gate, l.listed = gate, h.Peers
		l.team.SetGate(gate.Admits, peers)
	}
	l.team.SetRelay(relay.Config{Socket: socket, Card: port.Provider != verbs.Soft, QPN: address.QPN, PKey: l.terms.PKey, QKey: l.terms.QKey, Hosts: h.Peers})
}

func (l *link) handle(now time.Time, e *worker.Event, packet []byte) {
	if l.loops(now, e, packet) {
		return
	}
	eth := e.Header.Ethernet
	if e.Foreign {
		l.guests.Spoke(now, eth.Src)
	}
	switch e.Kind {
	case worker.Frame:
		l.resolver.FromHost(now, eth, packet)
	case worker.Resolution:
		l.resolver.FromFabric(now, eth, e.From, packet)
	case worker.Wanted:
		l.resolver.Wanted(now, eth.Dst, int(e.Worker))
	case worker.Sent:
		l.resolver.Sent(now, e)
		if e.Foreign && !eth.Dst.IsMulticast() && !l.guests.Has(e.Src) {
			l.team.NoteSource(*e)
		}
	case worker.Delivered:
		l.resolver.Delivered(now, e, packet)
	case worker.Heard:
		if p := l.peers.Find(eth.Src); p != nil {
			p.Heard(now)
		}
	case worker.Refused:
		l.peers.Gate.Refused(e.From.GID)
		if l.config.Unanswered != nil {
			l.config.Unanswered()
		}
	case worker.MAD:
		l.receiveInBand(now, l.peers.Find(eth.Src), e.From, packet)
	case worker.Large, worker.TooBig:
		l.noteSize(now, e)
	case worker.Dial:
		if p := l.peers.Find(eth.Dst); p != nil {
			l.conns.Dial(now, p, int(e.Class))
		}
	case worker.Route:
		l.member.Answer(now, e.From.GID)
	case worker.Report:
		l.member.Snoop(now, packet)
	case worker.Unsupported:
		if eth.Type == rarp {
			l.member.GuestsChanged(true) // a virtual machine has moved here, with its groups
		}
		l.notes.unsupported(eth)
	case worker.Used, worker.Looped: // which go to its connection, and to loops
	}
}

func (l *link) tick(now time.Time) {
	l.peers.Tick(now)
	l.guests.Tick(now)
	l.team.Tick(now)
	l.lessons.Tick(now)
	l.reentry.Tick(now)
	l.resolver.Tick(now, l.state.Up && l.state.Carrier && l.member.Reason() == "")
}

func (l *link) deadline() time.Time {
	return timer.Earliest(l.peers.Deadline(), l.guests.Deadline(), l.resolver.Deadline(), l.team.Deadline(), l.lessons.Deadline(), l.reentry.Deadline())
}

// stop tells the peers and the subnet, and has the workers read no more frames.
func (l *link) stop(now time.Time) {
	l.stopped, l.pairs = true, l.resolver.Pairs()
	l.team.Stop()
	l.conns.Close(now)
	l.member.Leave(now)
	l.peers.Close()
}
