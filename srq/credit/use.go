package credit

import "time"

// A path is kept full by what it carries in useTrips round trips, and in useSlack more for the two hosts to get a CPU.
const (
	useTrips = 3
	useSlack = 1500 * time.Microsecond
)

// Use is what a connection has lately carried, in any unit, and so what it needs to have in flight. While that
// limits the connection, it grows with each round trip. Otherwise it settles at the rate times the memory.
type Use struct {
	amount float64
	at     time.Time
	trip   time.Duration // about the shortest of late
}

// Trip takes a sample of the round trip. Long ones count for little, since most show a queue or a stall and not the path.
func (u *Use) Trip(took time.Duration) {
	if u.trip == 0 {
		u.trip = took
	}
	u.trip = min(took, u.trip+(took-u.trip)/64)
}

// Add counts something that was carried.
func (u *Use) Add(now time.Time, amount float64) { u.amount, u.at = u.At(now)+amount, now }

// At returns the amount.
func (u *Use) At(now time.Time) float64 {
	memory := float64(useTrips*u.trip + useSlack)
	return u.amount * memory / (memory + float64(max(now.Sub(u.at), 0)))
}
