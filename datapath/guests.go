package datapath

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/internal/packet"
)

const (
	maxGuests = 4096
	// guestBusy is how long a packet keeps its guest from being pushed out of a full table.
	guestBusy = time.Minute
)

// guest is an IP address that a station behind the TAP has claimed in ARP or NDP.
// The host's own addresses are among them.
type guest struct {
	ip     netip.Addr
	mac    packet.MAC // zero for the TAP's own, whatever that becomes
	usedAt time.Time  // its last IP packet, either way

	askAt      time.Time // when to doubt it, if it stays silent; zero until a packet is delivered
	unanswered int
	leftAt     time.Time // zero while it is here
	untold     bool      // only we have heard its claim, so peers may think it elsewhere
}

func (g *guest) here() bool { return g != nil && g.leftAt.IsZero() }

// mute reports whether a question has had its time, and no answer.
func (g *guest) mute() bool { return g.unanswered > 1 }

func (g *guest) heard() { g.askAt, g.unanswered = time.Time{}, 0 }

// guestTable finds guests by IP. Nothing in it expires: an entry goes when
// another needs its place. Forgetting one is harmless, since it is asked for.
type guestTable struct {
	byIP map[netip.Addr]*guest
	all  []*guest
	last *guest // the last one found
	hand int    // where the next search for an idle guest starts
}

func (t *guestTable) find(ip netip.Addr) *guest {
	if t.last == nil || t.last.ip != ip {
		t.last = t.byIP[ip]
	}
	return t.last
}

// claim records that ip is at mac. If the table was full, the guest has taken the
// place of an idle one, or is nil.
func (t *guestTable) claim(now time.Time, ip netip.Addr, mac packet.MAC) (g *guest, full bool) {
	if g = t.find(ip); g == nil {
		full = len(t.all) == maxGuests
		if g = t.vacancy(now); g == nil {
			return nil, true
		}
		*g = guest{ip: ip}
		t.byIP[ip] = g
	}
	g.mac, g.leftAt = mac, time.Time{}
	g.heard()
	return g, full
}

func (t *guestTable) vacancy(now time.Time) *guest {
	if t.byIP == nil {
		t.byIP = map[netip.Addr]*guest{}
	}
	if len(t.all) < maxGuests {
		t.all = append(t.all, new(guest))
		return t.all[len(t.all)-1]
	}
	for range evictionTries {
		t.hand = (t.hand + 1) % maxGuests
		if g := t.all[t.hand]; !g.here() || now.Sub(g.usedAt) >= guestBusy {
			delete(t.byIP, g.ip)
			return g
		}
	}
	return nil
}

// macOf returns the MAC at which a guest is, or the TAP's for one that is not here.
func (i *Interface) macOf(g *guest) packet.MAC {
	if !g.here() || g.mac == (packet.MAC{}) {
		return i.link.MAC
	}
	return g.mac
}

// GuestStatus is an IP address behind the interface, as on a bridge.
type GuestStatus struct {
	IP  netip.Addr `json:"ip"`
	MAC packet.MAC `json:"mac"`
}

// guestStatus leaves out the addresses at the TAP's own MAC, and those that no longer answer.
func (i *Interface) guestStatus() []GuestStatus {
	list := []GuestStatus{}
	for _, g := range i.guests.all {
		if mac := i.macOf(g); mac != i.link.MAC && !g.mute() {
			list = append(list, GuestStatus{g.ip, mac})
		}
	}
	slices.SortFunc(list, func(a, b GuestStatus) int { return a.IP.Compare(b.IP) })
	return list
}
