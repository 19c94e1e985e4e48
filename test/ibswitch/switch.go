// Package ibswitch simulates the data plane of InfiniBand subnets, for tests.
//
// A [Card] is the embedded engine's RC and UD behind an InfiniBand port, and a
// [Switch] delivers its packets by LID alone, so that a stale LID loses them. The
// package has no subnet manager: its user sets each port's state, and carries
// the MADs of every class but the connection manager's.
//
// It works on the real clock with a goroutine for each card, and on a stepped one.
package ibswitch

import (
	"slices"
	"sync"
	"time"

	"github.com/ipoibd/ipoibd/verbs"
)

// Fabric is switches, and the routers between them.
type Fabric struct {
	// Delay is how long a packet travels. Set it before any is sent.
	Delay time.Duration

	mu    sync.Mutex // for all of the fabric that cards' owners share
	names names
	lost  Losses
}

// Losses counts the packets that a fabric could not deliver.
type Losses struct {
	// NoPort is for a LID that no active port has.
	NoPort int
	// NotMember is for multicast from a port that has not joined the group.
	NotMember int
	// NoRoute is for a packet that a router cannot pass on.
	NoRoute int
	// Overflow is for a port whose owner has stopped reading.
	Overflow int
}

// Losses returns the counts so far.
func (f *Fabric) Losses() Losses {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.lost
}

// Switch is one subnet.
type Switch struct {
	fabric  *Fabric
	cards   []*Card
	routers []*routerPort
}

// NewSwitch returns a subnet without ports.
func (f *Fabric) NewSwitch() *Switch { return &Switch{fabric: f} }

// packet is what a switch and a port see of one.
type packet struct {
	slid, dlid verbs.LID
	sgid, dgid verbs.GID // zero without a GRH
	routable   bool      // its hop limit lets it leave the subnet
	transport  []byte    // from the BTH on
	arrives    time.Time
}

const firstMulticastLID = 0xc000

func (s *Switch) forward(from *Card, p packet) {
	lost := &s.fabric.lost
	if p.dlid >= firstMulticastLID {
		if from == nil || from.groups[p.dlid] == 0 {
			lost.NotMember++
			return
		}
		for _, c := range s.cards {
			if c.state.Active && c.groups[p.dlid]&receivingMember != 0 {
				c.arrive(p)
			}
		}
		return
	}
	if i := slices.IndexFunc(s.cards, func(c *Card) bool { return c.state.Active && c.state.LID == p.dlid }); i >= 0 {
		s.cards[i].arrive(p)
	} else if i := slices.IndexFunc(s.routers, func(r *routerPort) bool { return slices.Contains(r.lids, p.dlid) }); i >= 0 {
		s.routers[i].route(p)
	} else {
		lost.NoPort++
	}
}

// ForgetGroups empties the multicast tables, as a new subnet manager does.
func (s *Switch) ForgetGroups() {
	s.fabric.mu.Lock()
	defer s.fabric.mu.Unlock()
	for _, c := range s.cards {
		clear(c.groups)
	}
}

// routerPort is one side of a router.
type routerPort struct {
	subnet *Switch
	lids   []verbs.LID
	far    *routerPort
}

// Route joins two subnets by a router with the given LIDs in each. It takes
// packets at any of a side's LIDs, and sends from the last.
func Route(a *Switch, inA []verbs.LID, b *Switch, inB []verbs.LID) {
	a.fabric.mu.Lock()
	defer a.fabric.mu.Unlock()
	near := &routerPort{subnet: a, lids: inA}
	near.far = &routerPort{subnet: b, lids: inB, far: near}
	a.routers, b.routers = append(a.routers, near), append(b.routers, near.far)
}

func (r *routerPort) route(p packet) {
	far := r.far.subnet
	i := slices.IndexFunc(far.cards, func(c *Card) bool { return c.state.GID == p.dgid })
	if !p.routable || i < 0 {
		far.fabric.lost.NoRoute++
		return
	}
	p.slid, p.dlid = r.far.lids[len(r.far.lids)-1], far.cards[i].state.LID
	far.forward(nil, p)
}
