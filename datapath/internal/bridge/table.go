package bridge

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const (
	// MaxGuests bounds an interface's table.
	MaxGuests = 4096
	// guestBusy is how long a packet keeps its guest from being pushed out of a full table,
	// in which evictionTries are looked at for one that is idle.
	guestBusy     = time.Minute
	evictionTries = 16
)

// guest is an IP address that a station behind the TAP has claimed in ARP or NDP.
// The host's own addresses are among them.
type guest struct {
	ip        netip.Addr
	mac       packet.MAC // zero for the TAP's own, whatever that becomes
	usedAt    time.Time  // its last IP packet, either way
	published Entry

	askAt      time.Time // when to ask for it, if it stays silent; zero until a packet is delivered
	routedAt   time.Time // the first packet by way of its MAC since one came from there
	unanswered int
	leftAt     time.Time // zero while it is here
	untold     bool      // only we have heard its claim, so peers may think it elsewhere
}

func (g *guest) here() bool { return g != nil && g.leftAt.IsZero() }

// mute reports whether a question has had its time, and no answer.
func (g *guest) mute() bool { return g.unanswered > 1 }

// table finds guests by IP. Nothing in it expires: an entry goes when
// another needs its place. Forgetting one is harmless, since it is asked for.
type table struct {
	byIP    map[netip.Addr]*guest
	byMAC   map[packet.MAC]*guest // one address of each station but the TAP's own
	all     []*guest
	hand    int // where the next search for an idle guest starts
	publish func(netip.Addr, Entry)
}

// sync tells the workers what has changed of a guest.
func (t *table) sync(g *guest) {
	var e Entry
	if g.here() {
		e = Entry{true, g.mac, g.mute()}
	}
	if t.byMAC[g.published.MAC] == g {
		delete(t.byMAC, g.published.MAC)
	}
	if e.MAC != (packet.MAC{}) {
		t.byMAC[e.MAC] = g
	}
	if e != g.published {
		g.published = e
		t.publish(g.ip, e)
	}
}

func (t *table) heard(g *guest) {
	g.askAt, g.routedAt, g.unanswered = time.Time{}, time.Time{}, 0
	t.sync(g)
}

func (t *table) left(now time.Time, g *guest) {
	g.leftAt = now
	t.sync(g)
}

// claim records that ip is at mac. If the table was full, the guest has taken the
// place of an idle one, or is nil.
func (t *table) claim(now time.Time, ip netip.Addr, mac packet.MAC) (g *guest, full bool) {
	g = t.byIP[ip]
	if g == nil {
		full = len(t.all) == MaxGuests
		g = t.vacancy(now)
		if g == nil {
			return nil, true
		}
		*g = guest{ip: ip}
		t.byIP[ip] = g
	}
	g.mac, g.leftAt = mac, time.Time{}
	t.heard(g)
	return g, full
}

func (t *table) vacancy(now time.Time) *guest {
	if len(t.all) < MaxGuests {
		t.all = append(t.all, new(guest))
		return t.all[len(t.all)-1]
	}
	for range evictionTries {
		t.hand = (t.hand + 1) % MaxGuests
		if g := t.all[t.hand]; !g.here() || now.Sub(g.usedAt) >= guestBusy {
			t.left(now, g)
			delete(t.byIP, g.ip)
			return g
		}
	}
	return nil
}
