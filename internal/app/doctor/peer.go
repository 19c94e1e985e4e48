package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/app/pathquery"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/internal/app/reach"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	timeLimit   = 14 * time.Second
	lookupLimit = 4 * time.Second
)

// end is this host's side of a path: an interface that runs, or that of a file, or else what `run` would make.
type end struct {
	name     string // empty for the last
	provider verbs.Provider
	device   string
	gid      verbs.GID
	onIB     bool
	pkey     verbs.PKey
	hosts    *datapath.HostsStatus // nil if it is not known
	down     bool
	loop     string
	peers    []datapath.PeerStatus
}

func (e end) lists(host netip.Addr) bool {
	return e.hosts != nil && slices.Contains(e.hosts.Peers, host)
}

// refuses reports whether it is known to keep a host out.
func (e end) refuses(host netip.Addr) bool {
	return e.provider == verbs.Soft && e.hosts != nil && !e.lists(host) &&
		!slices.ContainsFunc(e.hosts.Networks, func(n netip.Prefix) bool { return n.Contains(host) })
}

// peerFacts are about the path to another host.
type peerFacts struct {
	name string
	resolved
	local end
	noEnd error // if set, the rest is unknown

	addr netip.Addr // the one of local's family, if there is one
	path reach.Path

	// On InfiniBand.
	record   pathquery.Answer
	noRecord error
}

// resolved is what a host's name stands for.
type resolved struct {
	addrs   []netip.Addr
	unknown error
}

// lookUp begins to resolve a host, and returns what waits for that.
func lookUp(ctx context.Context, host string) func() resolved {
	if addr, err := netip.ParseAddr(host); err == nil || host == "" {
		return func() resolved { return resolved{addrs: []netip.Addr{addr.Unmap().WithZone("")}} }
	}
	done := make(chan resolved, 1)
	go func() {
		ctx, cancel := context.WithTimeout(ctx, lookupLimit)
		defer cancel()
		addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if lookup, ok := errors.AsType[*net.DNSError](err); ok {
			err = errors.New(lookup.Err) // without the name
		}
		for i, a := range addrs {
			addrs[i] = a.Unmap().WithZone("")
		}
		done <- resolved{addrs, err}
	}()
	return func() resolved { return <-done }
}

// inFamilyOf returns the first of the addresses that a port can talk to, if any.
func (r resolved) inFamilyOf(port verbs.GID) netip.Addr {
	if at := slices.IndexFunc(r.addrs, func(a netip.Addr) bool { return a.Is4() == port.Addr().Is4() }); at >= 0 {
		return r.addrs[at]
	}
	return netip.Addr{}
}

// gatherPeer tests the path, and returns the device that it starts from.
func (f *facts) gatherPeer(ctx context.Context, r Request, host resolved) (device string, err error) {
	p := &peerFacts{name: r.Peer, resolved: host}
	f.peer = p
	if p.unknown != nil {
		return r.Device, nil //nolint:nilerr // it is a finding
	}
	var ends []end
	ends, p.noEnd = f.ends(r, host)
	if p.noEnd != nil {
		return r.Device, nil //nolint:nilerr // it is a finding
	}
	p.local = ends[0]
	p.addr = host.inFamilyOf(p.local.gid)
	device = p.local.device
	if p.local.provider == verbs.Soft {
		device = nameAddress(p.local.gid.Addr(), p.local.device)
	}
	switch {
	case !p.addr.IsValid() || p.addr == p.local.gid.Addr():
	case p.local.onIB:
		p.record, p.noRecord = pathquery.Ask(ctx, p.local.device, sa.PathKey{DGID: verbs.GIDFromAddr(p.addr), PKey: p.local.pkey}, verbs.GID{})
	default:
		err = p.survey(ctx, ends)
	}
	return device, err
}

func (p *peerFacts) survey(ctx context.Context, ends []end) (err error) {
	l := p.local
	c := reach.Config{To: p.addr, Card: !provider.Emulated(verbs.Port{Provider: l.provider, Name: l.device})}
	own := l.gid.Addr().String()
	if l.provider == verbs.Soft {
		own = nameAddress(l.gid.Addr(), l.device)
	}
	c.From, p.noEnd = provider.FindEndpoint(own)
	if p.noEnd != nil {
		return nil //nolint:nilerr // it is a finding
	}
	c.Aliases = slices.DeleteFunc(slices.Clone(p.addrs), func(a netip.Addr) bool { return a.Is4() == p.addr.Is4() })
	for _, e := range ends {
		c.PKeys = append(c.PKeys, e.pkey)
	}
	p.path, err = reach.Survey(ctx, c)
	if err == nil {
		p.local = ends[slices.Index(c.PKeys, p.path.PKey)]
	}
	return err
}

// ends returns the interfaces to test from. All are on one port: the likeliest to talk with the host.
func (f *facts) ends(r Request, host resolved) ([]end, error) {
	all := f.knownEnds(r.Device)
	if len(all) == 0 && r.File != "" {
		return nil, errors.New("no interface of the file can run: mend that first")
	}
	if len(all) == 0 {
		e, err := defaultEnd(r.Device, host.addrs)
		if err != nil {
			return nil, err
		}
		all = []end{e}
	}
	other := func(e end) bool { return r.PKey != 0 && e.pkey.Full() != r.PKey.Full() }
	rank := func(e end) int {
		addr := host.inFamilyOf(e.gid)
		return slices.Index([]bool{!addr.IsValid(), other(e), e.refuses(addr), true}, true)
	}
	best := slices.MaxFunc(all, func(a, b end) int { return rank(a) - rank(b) })
	if other(best) || best.name == "" {
		return []end{{provider: best.provider, device: best.device, gid: best.gid, onIB: best.onIB, pkey: cmp.Or(r.PKey, verbs.DefaultPKey)}}, nil
	}
	return slices.DeleteFunc(all, func(e end) bool { return e.gid != best.gid || rank(e) < rank(best) }), nil
}

// knownEnds returns the file's interfaces, or else those that run on a device or on any.
func (f *facts) knownEnds(device string) (all []end) {
	for _, i := range f.interfaces {
		if at := i.Place; i.Err == nil {
			all = append(all, end{i.Name, at.Provider, at.Name, at.GID, at.LinkLayer == verbs.InfiniBand, i.Interface.PKey, i.Hosts, false, "", nil})
		}
	}
	if f.file != "" {
		return all
	}
	at, _ := provider.Locate(provider.Config{Device: device}, provider.Location{}, false)
	_, notAddr := netip.ParseAddr(strings.TrimSpace(device))
	for _, s := range f.host.daemons {
		if s.OnPort() && (device == "" || s.Name == device || s.Device == at.Name && (notAddr != nil || s.GID == at.GID)) {
			all = append(all, end{s.Name, s.Provider, s.Device, s.GID, s.Subnet != nil, s.PKey, s.Hosts, !s.Carrier, s.Loop, s.Peers})
		}
	}
	return all
}

// defaultEnd returns the port of a device, or without one the address from which the routes reach a host.
func defaultEnd(device string, host []netip.Addr) (end, error) {
	for _, addr := range host {
		if routes, err := netlink.RouteGet(addr.AsSlice()); device == "" && err == nil && routes[0].Src != nil {
			device = routes[0].Src.String()
		}
	}
	if device == "" {
		return end{}, fmt.Errorf("there is no route to %v: add one with `ip route add`, or name the device", host[0])
	}
	at, err := provider.Locate(provider.Config{Device: device}, provider.Location{}, false)
	return end{provider: at.Provider, device: at.Name, gid: at.GID, onIB: at.LinkLayer == verbs.InfiniBand}, err
}
