// Package credit is the flow control between two ipoibd hosts. A credit lets the sender on a connection
// post one message, and the receiver grants it only for a buffer that it has posted.
//
// A connection starts with [Initial] credits. Grants travel on its own QP against the data, so they arrive once and in order, and end with it.
// They take buffers too, but no credits: a sender that uses a grant has evidently received it, so the receiver may have [MaxGrants] out of which
// nothing has been used. While that holds a grant back, the sender has credits, which is why the two cannot wait for each other.
//
// The package does no I/O. The receiver's buffers are the business of package srq.
package credit

import "errors"

const (
	// Initial is the credits of a new connection, and of one that has gone idle.
	Initial = 4
	// Max is the most that a sender may hold.
	Max = 512
	// MaxGrants is how many grants may be out of which no credit has been used.
	MaxGrants = 2
	// GrantDepth is how many grants may wait for their completions, which can come later than their use.
	GrantDepth = 2 * MaxGrants
)

// How a peer can break the rules.
var (
	ErrOverdrawn = errors.New("the peer has used credits that it was not granted")
	ErrBadGrant  = errors.New("the peer has granted credits that it may not")
	ErrHoarded   = errors.New("the peer keeps credits that it does not use")
	ErrMalformed = errors.New("the peer has sent something other than a count of credits")
)

// Balance is the credits of one connection. Both ends keep one by the same rules, each a little behind the other's moves.
type Balance struct {
	credits    int
	last, prev int // the two latest grants
}

// NewBalance returns that of a new connection.
func NewBalance() Balance { return Balance{credits: Initial} }

// Credits returns how many are left.
func (b *Balance) Credits() int { return b.credits }

// MayGrant reports whether the sender has a buffer for another grant. Credits are used in the order in which they were granted.
func (b *Balance) MayGrant() bool { return b.prev == 0 || b.credits < b.last+b.prev }

// Grant adds n credits.
func (b *Balance) Grant(n int) error {
	if n < 1 || n > Max-b.credits || !b.MayGrant() {
		return ErrBadGrant
	}
	b.credits, b.last, b.prev = b.credits+n, n, b.last
	return nil
}

// Spend takes n credits.
func (b *Balance) Spend(n int) error {
	if n < 0 || n > b.credits {
		return ErrOverdrawn
	}
	b.credits -= n
	return nil
}
