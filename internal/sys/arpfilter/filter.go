// Package arpfilter keeps an interface of ours and the kernel's IPoIB interfaces from
// speaking for each other in ARP.
//
// Linux answers for any of its addresses on any interface, and asks in the name of any.
// With two interfaces on one fabric, peers then send the traffic of one to the other.
// NDP keeps to an interface's own addresses, and needs no such help.
//
// The filter is an nftables table of the family arp, so no other packet meets it. The
// table belongs to a netlink socket, and goes with that however the process ends.
package arpfilter

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"reflect"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/namespace"
	"github.com/ipoibd/ipoibd/internal/sys/nlevent"
)

const (
	// minInterval keeps a host whose links change all the time from being listed all the time.
	minInterval = 50 * time.Millisecond
	retryAfter  = 5 * time.Second
)

// Filter follows the links and addresses of one network namespace.
type Filter struct {
	home  *namespace.Namespace
	index func() int
	log   *slog.Logger

	events  *os.File
	changed chan struct{}
	closed  chan struct{}
	running sync.WaitGroup

	table   *table // nil while there is nothing to filter
	applied sides
	failing bool
}

// Start filters for the interface whose index in home is index(), or 0 while it is
// elsewhere. A kernel that refuses the filter gets a line in the log, and is no error.
func Start(home *namespace.Namespace, index func() int, log *slog.Logger) (*Filter, error) {
	f := &Filter{home: home, index: index, log: log, changed: make(chan struct{}, 1), closed: make(chan struct{})}
	err := home.Do(func() (err error) {
		f.events, err = nlevent.Listen(f.changed, unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("follow links and addresses: %w", err)
	}
	f.update()
	f.running.Go(f.follow)
	return f, nil
}

// Close removes the filter.
func (f *Filter) Close() {
	close(f.closed)
	_ = f.events.Close()
	f.running.Wait()
	f.remove()
}

func (f *Filter) follow() {
	for {
		var retry <-chan time.Time
		if f.failing {
			retry = time.After(retryAfter)
		}
		select {
		case <-f.closed:
			return
		case <-f.changed:
		case <-retry:
		}
		f.update()
		select {
		case <-f.closed:
		case <-time.After(minInterval):
		}
	}
}

func (f *Filter) update() {
	err := f.home.Do(f.apply)
	if err != nil && !f.failing {
		f.log.Warn("the kernel's IPoIB interfaces and this one may answer ARP for each other, and take each other's traffic", "reason", err)
	}
	f.failing = err != nil
}

func (f *Filter) apply() error {
	index := f.index()
	s, err := listSides(index)
	if err != nil || reflect.DeepEqual(s, f.applied) {
		return err
	}
	// The index keeps the name apart from those of other interfaces' tables, in any process.
	name := fmt.Sprint("ipoibd-", index)
	if f.table != nil && (s.empty() || f.table.Name != name) {
		f.remove()
	}
	if s.empty() {
		return nil
	}
	if f.table == nil {
		f.table, err = newTable(name)
	}
	if err == nil {
		err = f.table.fill(s)
	}
	if err != nil {
		f.remove()
		return withCure(err)
	}
	f.applied = s
	return nil
}

func (f *Filter) remove() {
	if f.table != nil {
		f.table.close()
	}
	f.table, f.applied = nil, sides{}
}

// Check returns why there can be no filter in the calling thread's network namespace, with the cure, or nil.
func Check() error {
	t, err := newTable(fmt.Sprint("ipoibd-check-", unix.Gettid()))
	if err == nil {
		defer t.close()
		err = t.fill(sides{})
	}
	return withCure(err)
}

func withCure(err error) error {
	const sysctls = "or set the sysctls net.ipv4.conf.all.arp_ignore=1 and arp_announce=2"
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.EPERM):
		return errors.New("no right to filter ARP: run as root or with CAP_NET_ADMIN, " + sysctls)
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		err = errno // the first of a line for each rule
	}
	return fmt.Errorf("nftables refuses the ARP filter (%w): use Linux 5.13 or later with CONFIG_NF_TABLES_ARP, %s", err, sysctls)
}
