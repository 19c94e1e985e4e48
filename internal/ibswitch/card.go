package ibswitch

import (
	"fmt"
	"reflect"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/poll"
	"github.com/ipoibd/ipoibd/internal/timer"
	"github.com/ipoibd/ipoibd/verbs"
	"github.com/ipoibd/ipoibd/verbs/soft"
)

// Card is a [verbs.SubnetDevice] on a [Switch]. The methods that the interface
// lacks are for any goroutine, but for Deadline.
type Card struct {
	queue
	fabric *Fabric
	manage func(to verbs.LID, mad []byte)

	// The owner's alone.
	agents []*agent
	ready  []verbs.Completion

	// Under the fabric's lock.
	subnet *Switch
	state  verbs.PortState
	groups map[verbs.LID]joinState // what the switches know of the port
	asked  map[uint32]membership   // joins and leaves, by transaction
	port   verbs.Port
	links  []*link // by queue
	mads   []arrivedMAD
	events []verbs.Completion
}

// Plug adds a port. Its agents' MADs go to manage, on the owner's goroutine. Its
// RC QPNs and GUID follow from seed.
func (s *Switch) Plug(state verbs.PortState, seed uint64, manage func(to verbs.LID, mad []byte)) (*Card, error) {
	c := &Card{
		fabric: s.fabric, subnet: s, manage: manage, state: state,
		groups: map[verbs.LID]joinState{}, asked: map[uint32]membership{},
	}
	first, err := c.addLink()
	if err != nil {
		return nil, err
	}
	c.queue = queue{card: c, link: first}
	if c.Device, err = soft.New(first, nil, seed); err != nil {
		_ = first.Close()
		return nil, err
	}
	c.port = c.Device.Port()
	c.port.Provider, c.port.Name, c.port.LinkLayer = verbs.IBV, "sim0:1", verbs.InfiniBand
	c.port.GID, c.port.LID = state.GID, state.LID
	c.port.AckTimeout, c.port.Burst = 14, 0 // as a card's
	s.fabric.mu.Lock()
	defer s.fabric.mu.Unlock()
	s.cards = append(s.cards, c)
	return c, nil
}

// Move plugs the card into another switch, where it is in no group.
func (c *Card) Move(to *Switch) {
	c.fabric.mu.Lock()
	defer c.fabric.mu.Unlock()
	c.subnet.cards = slices.DeleteFunc(c.subnet.cards, func(other *Card) bool { return other == c })
	c.subnet, to.cards = to, append(to.cards, c)
	clear(c.groups)
}

// SetState does what a subnet manager does to a port. A change raises PortChanged.
func (c *Card) SetState(state verbs.PortState) {
	c.fabric.mu.Lock()
	defer c.fabric.mu.Unlock()
	if !reflect.DeepEqual(c.state, state) {
		c.state = state
		c.raise(verbs.PortChanged)
	}
}

// Reregister raises that event.
func (c *Card) Reregister() {
	c.fabric.mu.Lock()
	defer c.fabric.mu.Unlock()
	c.raise(verbs.Reregister)
}

func (c *Card) raise(kind verbs.Kind) {
	c.events = append(c.events, verbs.Completion{Kind: kind})
	c.link.wake()
}

// State implements [verbs.SubnetDevice].
func (c *Card) State() verbs.PortState {
	c.fabric.mu.Lock()
	defer c.fabric.mu.Unlock()
	c.port.LID = c.state.LID
	return c.state
}

func (c *Card) current() verbs.PortState {
	c.fabric.mu.Lock()
	defer c.fabric.mu.Unlock()
	return c.state
}

// member returns the port's own key for a partition.
func (c *Card) member(key verbs.PKey) (verbs.PKey, error) {
	state := c.current()
	i := state.PKeyIndex(key)
	if i < 0 {
		return 0, fmt.Errorf("the port is not in partition %v", key)
	}
	return state.PKeys[i], nil
}

// handle is the engine's, and what an agent needs of it.
type handle struct {
	verbs.AH
	dlid verbs.LID
}

// CreateAH implements [verbs.Device].
func (c *Card) CreateAH(p verbs.Path) (verbs.AH, error) {
	if p.DLID == 0 {
		return nil, fmt.Errorf("the path to %v has no LID", p.DGID)
	}
	to := remoteOf(p)
	if to.gid.IsMulticast() {
		to.routable = false
	}
	ah, err := c.Device.CreateAH(verbs.Path{DGID: c.fabric.name(to), PKey: p.PKey})
	return &handle{ah, p.DLID}, err
}

// Deadline returns when the card next has work, or the zero time.
func (c *Card) Deadline() time.Time {
	c.fabric.mu.Lock()
	waiting := len(c.ready) + len(c.mads) + len(c.events)
	c.fabric.mu.Unlock()
	if waiting > 0 {
		return poll.Now
	}
	return c.queue.Deadline()
}

// Wait implements [verbs.Device].
func (c *Card) Wait(fds []unix.PollFd, deadline time.Time) error {
	return c.Device.Wait(fds, timer.Earliest(deadline, c.Deadline()))
}

// Poll implements [verbs.Device].
func (c *Card) Poll(now time.Time, out []verbs.Completion) int {
	polled := out[:c.Device.Poll(now, out)]
	c.fabric.mu.Lock()
	defer c.fabric.mu.Unlock()
	c.ready, c.events = append(c.ready, c.events...), nil
	for _, w := range polled {
		if w.Kind == verbs.Received && w.From.QPN != 0 {
			from := c.fabric.names.remotes[w.From.GID.Addr()]
			w.From.GID, w.From.LID = from.gid, from.lid
		}
		c.ready = append(c.ready, w)
	}
	c.receiveMADs()
	n := copy(out, c.ready)
	c.ready = c.ready[n:]
	return n
}
