// Package tx is the buffers in which packets wait for the fabric.
//
// A frame is read from the TAP straight into a slot of its worker's [Pool], behind room
// for the IPoIB header. That [Message] then belongs to exactly one queue or QP, until
// it is freed or dropped.
package tx

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// controlSlots are kept from the host's frames, for the ARP, NDP and MADs that those may be waiting for.
const controlSlots = 4

// Pool is a worker's send slots. Half of them are set aside for its accounts in
// equal parts, so that the stalled peers of one interface cannot starve another.
type Pool struct {
	*srq.Pool
	slots    int
	accounts []*Account
	part     int // of each account
	unused   int // of all their parts
	// sharers counts, by slot, the messages beyond the first that have a part of it.
	sharers []uint16
	// fragmentID numbers the packets that are split.
	fragmentID uint32
}

// NewPool returns a pool of so many slots, or as many as the budget allows. It can block as a set-up call does.
func NewPool(q verbs.Queue, slots int, setup srq.Setup, member *budget.Member) (*Pool, error) {
	pool, err := srq.NewPool(q, int64(slots)*srq.SlotSize, setup, member)
	return &Pool{Pool: pool, slots: slots, sharers: make([]uint16, slots), fragmentID: rand.Uint32()}, err
}

// Available reports whether a slot can be had now, and otherwise sets about getting more.
func (p *Pool) Available(now time.Time) bool {
	s, ok := p.Get(now)
	if ok {
		p.Put(s)
	}
	return ok
}

// MayRead reports whether a frame from the host may have a slot, if one is Available.
func (p *Pool) MayRead() bool { return p.InUse() < p.Limit()-controlSlots }

// Fit brings the pool, and the parts of its accounts, to its share of the budget.
func (p *Pool) Fit() {
	p.Pool.Fit()
	p.divide()
}

// Account is one user of a pool: an interface, or the port itself.
type Account struct {
	pool  *Pool
	slots int
	// Drops counts what the user has discarded.
	Drops drop.Counts
}

// NewAccount returns an account that has no part set aside.
func (p *Pool) NewAccount() *Account { return &Account{pool: p, slots: p.slots} }

// Reserve sets a part of the pool aside for the account.
func (a *Account) Reserve() {
	a.slots -= a.pool.slots
	a.pool.accounts = append(a.pool.accounts, a)
	a.pool.divide()
}

// Close gives the account's part to the others.
func (a *Account) Close() {
	a.slots += a.pool.slots
	a.pool.accounts = slices.DeleteFunc(a.pool.accounts, func(other *Account) bool { return other == a })
	a.pool.divide()
}

func (p *Pool) divide() {
	p.part, p.unused = p.Limit()/2/max(len(p.accounts), 1), 0
	for _, a := range p.accounts {
		p.unused += a.unused()
	}
}

func (a *Account) unused() int { return max(a.pool.part-a.slots, 0) }

func (a *Account) charge(slots int) {
	a.pool.unused -= a.unused()
	a.slots += slots
	a.pool.unused += a.unused()
}

// Room counts the free slots that are not set aside for others.
func (a *Account) Room() int {
	return a.pool.Limit() - controlSlots - a.pool.InUse() - a.pool.unused + a.unused()
}

// Available is that of the account's pool.
func (a *Account) Available(now time.Time) bool { return a.pool.Available(now) }

// New returns an empty message, unless the pool has no slot now.
func (a *Account) New(now time.Time) (Message, bool) {
	s, ok := a.pool.Get(now)
	if !ok {
		return Message{}, false
	}
	a.charge(1)
	return Message{State: State{Born: now}, account: a, slot: s, buffer: a.pool.Buffer(s)}, true
}

// Copy returns a message that has the bytes of wire, IPoIB header included. If there is no slot, that is counted.
func (a *Account) Copy(now time.Time, wire []byte) (Message, bool) {
	m, ok := a.New(now)
	if !ok {
		a.Drops[drop.QueueFull]++
		return m, false
	}
	m.Size = copy(m.buffer.Data, wire) - HeaderLen
	return m, true
}
