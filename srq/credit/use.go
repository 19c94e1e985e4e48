package credit

import (
	"cmp"
	"time"
)

// The rate is averaged over useTrips round trips, and useTime more so that one turn's batch does not pass for it.
const (
	useTrips = 3
	useTime  = 8 * time.Millisecond

	// ampleSlack is about how long either host may have to wait for a CPU, and scantSlack how long a busy one's turn takes.
	ampleSlack = 3 * time.Millisecond
	scantSlack = 300 * time.Microsecond

	// A gap shorter than stallLimit counts for little. It is most often one host standing still, after which the rate is as before.
	stallLimit = 200 * time.Millisecond

	latelyFor = 500 * time.Millisecond

	// A path that has become longer shows within two of these.
	tripPeriod = 5 * time.Second
)

// Use is the rate at which a connection has lately carried anything, in any unit, and so what it needs to have
// in flight. That is more than a round trip's worth, so while it limits the connection it grows.
type Use struct {
	amount float64 // within the last memory
	lately float64 // calls of Add, within the last latelyFor
	at     time.Time

	// trip is the shortest round trip of this period and the last, and least that of this one.
	trip, least time.Duration
	periodAt    time.Time
}

// Trip takes a sample of the round trip. Most show a queue as well as the path, and a grant that followed those would lengthen the queue.
func (u *Use) Trip(now time.Time, took time.Duration) {
	if now.Sub(u.periodAt) >= tripPeriod {
		u.trip, u.least, u.periodAt = cmp.Or(u.least, took), took, now
	}
	u.trip, u.least = min(u.trip, took), min(u.least, took)
}

// Add counts something that was carried.
func (u *Use) Add(now time.Time, amount float64) {
	u.amount, u.lately, u.at = u.within(now, u.memory())+amount, u.Lately(now)+1, now
}

// Lately returns about how many things it has carried in the last half second, whatever their amounts.
func (u *Use) Lately(now time.Time) float64 {
	return u.lately * float64(latelyFor) / float64(latelyFor+max(now.Sub(u.at), 0))
}

// Ample returns what keeps the path full whatever the two hosts do meanwhile.
func (u *Use) Ample(now time.Time) float64 { return u.within(now, useTrips*u.trip+ampleSlack) }

// Scant returns what keeps it nearly full, with next to no queue.
func (u *Use) Scant(now time.Time) float64 { return u.within(now, (useTrips-1)*u.trip+scantSlack) }

func (u *Use) memory() time.Duration { return useTrips*u.trip + useTime }

// within returns what the rate carries in a time.
func (u *Use) within(now time.Time, d time.Duration) float64 {
	gap := max(now.Sub(u.at), 0)
	if gap < stallLimit {
		gap = min(gap, u.memory()/2)
	}
	return u.amount * float64(d) / float64(u.memory()+gap)
}
