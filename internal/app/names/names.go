// Package names looks up the names of listed peers in the background, until they resolve and again when in doubt.
package names

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	lookupTimeout = 5 * time.Second
	// A name that fails is tried again after firstRetry, doubling to rest. No name is looked up again sooner than rest for a doubt.
	firstRetry = time.Second
	rest       = 10 * time.Second
	// maxLookups bounds those under way, since all hosts of a large link may list all the others.
	maxLookups = 16
)

var (
	errPending = errors.New("it is being looked up")
	errFamily  = errors.New("it has no address of the device's family")
)

// Name is a host's name, and the family in which its address is wanted.
type Name struct {
	Host string
	IPv4 bool
}

// Config describes a [Cache].
type Config struct {
	Log *slog.Logger
	// Changed hears that a name has other addresses. It must not block.
	Changed func()
	// Lookup is the system's resolver, except in tests.
	Lookup func(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// Cache has the last addresses of some names. Its methods are for any goroutine, and only Await and Close block.
type Cache struct {
	config  Config
	slots   chan struct{}
	lookups sync.WaitGroup

	mu      sync.Mutex
	entries map[Name]*entry
}

type entry struct {
	stop             context.CancelFunc
	doubted, refresh chan struct{}
	answered         chan struct{} // closed after the first lookup

	addrs []netip.Addr // which outlast a lookup that fails
	err   error        // of the last lookup
}

// New returns a cache with no names.
func New(c Config) *Cache {
	return &Cache{config: c, slots: make(chan struct{}, maxLookups), entries: map[Name]*entry{}}
}

// Addrs returns what is known of a name: its addresses, of both families, or why it has none. A new name is followed from now on.
func (c *Cache) Addrs(name Name) ([]netip.Addr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[name]
	if e == nil {
		ctx, stop := context.WithCancel(context.Background())
		e = &entry{stop: stop, doubted: make(chan struct{}, 1), refresh: make(chan struct{}, 1), answered: make(chan struct{}), err: errPending}
		c.entries[name] = e
		c.lookups.Go(func() { c.follow(ctx, name, e) })
	}
	if len(e.addrs) == 0 {
		return nil, e.err
	}
	return e.addrs, nil
}

// Await returns when each name has been looked up once, or after limit.
func (c *Cache) Await(limit time.Duration) {
	c.mu.Lock()
	var answers []chan struct{}
	for _, e := range c.entries {
		answers = append(answers, e.answered)
	}
	c.mu.Unlock()
	expired := time.After(limit)
	for _, answered := range answers {
		select {
		case <-answered:
		case <-expired:
			return
		}
	}
}

// Doubt has a name looked up again soon.
func (c *Cache) Doubt(name Name) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.entries[name]; e != nil {
		signal(e.doubted)
	}
}

// Refresh has all names looked up again now.
func (c *Cache) Refresh() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range c.entries {
		signal(e.refresh)
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default: // it is due already
	}
}

// Keep forgets all names but these.
func (c *Cache) Keep(kept map[Name]bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for name, e := range c.entries {
		if !kept[name] {
			e.stop()
			delete(c.entries, name)
		}
	}
}

// Close ends all lookups.
func (c *Cache) Close() {
	c.Keep(nil)
	c.lookups.Wait()
}

func (c *Cache) follow(ctx context.Context, name Name, e *entry) {
	answered := sync.OnceFunc(func() { close(e.answered) })
	for retry := firstRetry; ; {
		addrs, err := c.lookUp(ctx, name)
		if ctx.Err() != nil {
			return
		}
		c.note(name, e, addrs, err)
		answered()

		pause := rest
		if err == nil {
			retry = firstRetry
		} else {
			pause, retry = retry, min(2*retry, rest)
		}
		var doubted <-chan struct{}
		for rested, due := time.After(pause), false; !due; {
			select {
			case <-ctx.Done():
				return
			case <-rested:
				due, doubted = err != nil, e.doubted
			case <-doubted:
				due = true
			case <-e.refresh:
				due = true
			}
		}
	}
}

func (c *Cache) lookUp(ctx context.Context, name Name) ([]netip.Addr, error) {
	select {
	case c.slots <- struct{}{}:
		defer func() { <-c.slots }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	addrs, err := c.config.Lookup(ctx, "ip", name.Host)
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		return nil, errors.New(lookup.Err) // without the name, which it does not quote
	} else if err != nil {
		return nil, err
	}
	for i, a := range addrs {
		addrs[i] = a.Unmap().WithZone("")
	}
	// Debian's /etc/hosts gives a host's own name a loopback address, whatever its family.
	if !slices.ContainsFunc(addrs, func(a netip.Addr) bool { return a.Is4() == name.IPv4 || a.IsLoopback() }) {
		return nil, errFamily
	}
	return addrs, nil
}

func (c *Cache) note(name Name, e *entry, addrs []netip.Addr, err error) {
	c.mu.Lock()
	was, wasErr := e.addrs, e.err
	// Servers rotate a name's addresses, and a peer is to keep the one that it has.
	changed := err == nil && (len(addrs) != len(was) || slices.ContainsFunc(addrs, func(a netip.Addr) bool { return !slices.Contains(was, a) }))
	e.err = err
	if changed {
		e.addrs = addrs
	}
	c.mu.Unlock()

	switch first := errors.Is(wasErr, errPending); {
	case err != nil && (first || wasErr == nil):
		c.config.Log.Warn("a peer's name does not resolve, and will be tried again", "peer", name.Host, "reason", err)
	case changed && !first:
		c.config.Log.Info("a peer's name has a new address", "peer", name.Host, "addresses", addrs)
	}
	if changed {
		c.config.Changed()
	}
}
