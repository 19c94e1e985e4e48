package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

// MaxInterfaces is the most that a daemon runs, children included.
const MaxInterfaces = 256

// makersTime is left to whoever has made a TAP, to give it an MTU or a MAC before it gets the defaults.
const makersTime = 200 * time.Millisecond

// unserved is a child whose TAP the daemon leaves alone.
type unserved struct {
	link   tuntap.Link
	config *Config
	why    error
}

// asKernelWrites matches the P_Key in a name such as ib0.8001, which is hex whatever its digits.
var asKernelWrites = regexp.MustCompile(`^[[:xdigit:]]{4}$`)

// childOf returns the config of the TAP named PARENT.PKEY: its parent's, less what belongs to one interface.
func childOf(parent *Config, name string) (_ *Config, err error) {
	c := *parent
	c.parent, c.Name, c.Addrs, c.Up, c.MTU, c.Keep, c.Interface.Neighbors = parent, name, nil, false, 0, false, nil
	key := strings.TrimPrefix(name, parent.Name+".")
	if asKernelWrites.MatchString(key) {
		key = "0x" + key
	}
	c.Interface.PKey, err = verbs.ParsePKey(key)
	if err != nil {
		err = fmt.Errorf("its name does not end in a P_Key, as %s.8001 does: %w", parent.Name, err)
	}
	return &c, err
}

func (c *Config) parentName() string {
	if c.parent == nil {
		return ""
	}
	return c.parent.Name
}

// addChildren adds the configs of the TAPs that others have made for partitions.
// One that is being served stays so under any name and in any namespace, until it is deleted.
func (p *plan) addChildren(configs []*Config) []*Config {
	parents := map[string]*Config{}
	for _, c := range configs {
		parents[c.Name] = c
	}
	configs = slices.Clone(configs)
	taken := func(name string) bool {
		return slices.ContainsFunc(configs, func(c *Config) bool { return c.Name == name })
	}
	for _, i := range p.ifaces {
		c := i.config
		if c == nil || c.parent == nil || parents[c.parent.Name] == nil || taken(c.Name) || !i.tap.Persists() {
			continue
		}
		if parent := parents[c.parent.Name]; parent != c.parent {
			c, _ = childOf(parent, c.Name) // its name has passed before
		}
		configs = append(configs, c)
	}

	taps, _ := tuntap.Persistent() // if that fails, the next round looks again
	for _, link := range taps {
		parent := parents[link.Name[:max(strings.LastIndex(link.Name, "."), 0)]]
		if parent == nil || taken(link.Name) || slices.ContainsFunc(p.ifaces, func(i *iface) bool { return i.holds(link.Name) }) {
			continue
		}
		p.stillNoticed[link.Name] = cmp.Or(p.noticed[link.Name], time.Now())
		if closed(p.started) && time.Since(p.stillNoticed[link.Name]) < makersTime {
			continue
		}
		c, err := childOf(parent, link.Name)
		if err == nil && len(configs) >= MaxInterfaces {
			err = fmt.Errorf("a daemon runs up to %d interfaces: delete another", MaxInterfaces)
		}
		p.taps[link.Name] = link
		if err != nil {
			p.left = append(p.left, unserved{link, c, err})
		} else {
			configs = append(configs, c)
		}
	}
	return configs
}

// holds reports whether a TAP is the interface's. One that a reload has just given up is closed first, and taken up a round later.
func (i *iface) holds(name string) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.config != nil && i.link.Name == name && i.link.Namespace == ""
}

// childrenMayChange reports whether one may become free to take up. Neither time nor a program that closes a TAP causes an event.
func (g *Group) childrenMayChange() bool {
	for _, at := range g.noticed {
		if time.Since(at) < makersTime+maxRest {
			return true
		}
	}
	return slices.ContainsFunc(g.unserved, func(u unserved) bool { return errors.Is(u.why, tuntap.ErrBusy) })
}

// setUnserved logs those that are new, or have a new reason.
func (g *Group) setUnserved(all []unserved) {
	for _, u := range all {
		if !slices.ContainsFunc(g.unserved, func(old unserved) bool { return old.link.Name == u.link.Name && old.why.Error() == u.why.Error() }) {
			g.log.Warn("a child interface is waiting", "interface", u.link.Name, "reason", u.why)
		}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.unserved = all
}
