package doctor

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/reach"
)

// judgeSilence is for a host that has not answered. It goes from the nearest cause to the farthest.
func (p *peerFacts) judgeSilence(s *section) {
	path, self := &p.path, p.local.gid.Addr()
	switch route := path.Route; {
	case route.Err != nil:
		s.add(fail, "Route", "this host has no route from %v to %v (%v): add one with `ip route add`", self, p.addr, route.Err)
	case errors.Is(path.Probe.Refusal, unix.EPERM):
		s.add(fail, "Firewall", "this host's firewall does not let packets out to %v: let out UDP port 4791 here", p.addr)
	case path.Probe.Filtered || path.CM.Filtered:
		p.addFilteredHere(s)
	case path.Elsewhere.IsValid():
		s.add(fail, "Address family", "its daemon has the %s address %v, and this host's port has %v: all hosts of a link need one family, so change --device on one of them",
			familyOf(path.Elsewhere), path.Elsewhere, self)
	case route.NoNeighbor && route.Gateway.IsValid():
		s.add(fail, "Route", "the router %v does not answer ARP or NDP on %s: check the route, the cable and the VLAN", route.Gateway, route.Device)
	case route.NoNeighbor:
		s.add(fail, "Host", "nobody on %s answers ARP or NDP for %v: check the address, that the host is up, the cable and the VLAN", route.Device, p.addr)
	case path.Error != nil:
		p.judgeICMP(s, *path.Error)
	case path.Probe.Refusal != nil:
		s.add(fail, "Route", "this host cannot send from %v to %v (%v): check `ip route get %[2]v from %[1]v`", self, p.addr, path.Probe.Refusal)
	default:
		p.addUnexplained(s)
	}
}

func (p *peerFacts) judgeICMP(s *section, e reach.ICMPError) {
	where := "the router " + e.From.String()
	if e.From == p.addr {
		where = "the peer"
	}
	switch {
	case e.Kind == reach.NoPort && e.From == p.addr:
		s.add(fail, "Daemon", "no daemon listens on UDP port 4791 of %v: start ipoibd there, with that address. "+
			"A firewall that rejects with \"port unreachable\" looks the same from here, so if `ipoibd status` there shows that GID, let the port in", p.addr)
	case e.Kind == reach.TimeExceeded:
		s.add(fail, "Route", "packets for %v go round in a loop, and end at %s: mend the routes", p.addr, where)
	case e.Kind == reach.NoRoute && e.From != p.addr && !p.path.Ping.Answered:
		s.add(fail, "Route", "%s has no route to %v: add one there", where, p.addr)
	case e.Kind == reach.NoHost && e.From != p.addr && !p.path.Ping.Answered:
		s.add(fail, "Host", "%s cannot reach %v: check the address, that the host is up, and the router's routes", where, p.addr)
	default:
		s.add(fail, "Firewall", "a firewall on %s rejects UDP port 4791: let it in there", where)
	}
}

// addUnexplained names all that could be, and how to tell on the other host.
func (p *peerFacts) addUnexplained(s *section) {
	path := &p.path
	switch card := errors.Is(path.Deaf, reach.ErrCard); {
	case card && (path.Ping.Answered || !path.Route.Gateway.IsValid()):
		s.add(warn, "Not tested", "the host is there and answers no probe, which is right if it is a card too; if it is on the embedded engine, run `ipoibd doctor --peer %v` there", p.local.gid.Addr())
		return
	case path.Deaf != nil && !card:
		s.add(fail, "No answer", "no probe is answered, and the cause cannot be looked for, since %v", path.Deaf)
		return
	case path.Ping.Answered:
		s.add(fail, "Firewall", "%v answers ping, and nothing on UDP port 4791: a firewall there or on the way drops that, so let it in and out, unless the next line applies", p.addr)
	default:
		s.add(fail, "No answer", "nothing at all comes back from %v. From here it cannot be told whether it is off, a firewall there or on the way drops everything, a router lacks a route and does not say so, or it has no route back to %v: run `ipoibd doctor --peer %[2]v` there",
			p.addr, p.local.gid.Addr())
	}
	s.add(warn, "Cannot tell", "a daemon that is frozen is as silent, and so is a card or an earlier release of ipoibd that refuses this host. "+
		"In `ipoibd status` there, `not_allowed` then rises if it lacks `--peer %v`, `bad_pkey` for another partition, and `bad_icrc` for NAT", p.local.gid.Addr())
}
