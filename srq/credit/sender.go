package credit

import "time"

const (
	// Patience is how long a sender waits for a grant, with nothing in flight, before it gives the connection
	// up. A QP that sends nothing would never find out that its peer has gone.
	Patience = time.Second

	// Every returnEvery, a sender returns the credits that it has no use for.
	returnEvery = time.Second
	// KeepBusy is how many it may keep however little it sends.
	KeepBusy = 16
)

// Sender is the side of a connection that uses credits.
type Sender struct {
	balance  Balance
	spent    int       // since the last review
	reviewAt time.Time // zero unless it may have more than Initial
}

// NewSender returns that of a new connection.
func NewSender() Sender { return Sender{balance: NewBalance()} }

// May reports whether a message may be sent. The last credit is kept for a sparse flow, so that it need not wait for a grant.
func (s *Sender) May(sparse bool) bool {
	return s.balance.credits > 1 || sparse && s.balance.credits == 1
}

// Spend takes the credit of a message that May has allowed.
func (s *Sender) Spend() {
	s.balance.credits--
	s.spent++
}

// Granted takes a message from the receiver.
func (s *Sender) Granted(now time.Time, message []byte) error {
	n, ok := Parse(message)
	if !ok {
		return ErrMalformed
	}
	if s.reviewAt.IsZero() {
		s.spent, s.reviewAt = 0, now.Add(returnEvery)
	}
	return s.balance.Grant(n)
}

// Deadline returns when Review is due, or the zero time.
func (s *Sender) Deadline() time.Time { return s.reviewAt }

// Review reports whether a message is to be sent that returns n credits. It has then taken those, and the message's own.
// It returns none unless the QP has room.
func (s *Sender) Review(now time.Time, room bool) (n int, send bool) {
	if s.reviewAt.IsZero() || now.Before(s.reviewAt) {
		return 0, false
	}
	keep := Initial
	if s.spent > 0 {
		keep = max(KeepBusy, 2*s.spent)
	}
	if !room {
		keep = Max
	}
	n = s.balance.credits - keep - 1
	s.balance.credits = min(s.balance.credits, keep)
	s.spent, s.reviewAt = 0, now.Add(returnEvery)
	if s.balance.credits <= Initial {
		s.reviewAt = time.Time{}
	}
	return n, n >= 0
}
