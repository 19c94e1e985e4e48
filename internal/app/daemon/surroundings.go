package daemon

import (
	"context"
	"log/slog"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/names"
	"github.com/ipoibd/ipoibd/internal/sys/namespace"
	"github.com/ipoibd/ipoibd/internal/sys/nlevent"
)

const (
	// lookAgain is the wait for another round after an event, which a card's GID table may lag, and
	// between rounds while something waits. RDMA devices and their files come with no event of the network's.
	lookAgain = 250 * time.Millisecond
	// After a round comes a rest that is restFactor times as long, up to maxRest, for hosts whose many links never stop changing.
	restFactor = 8
	maxRest    = 500 * time.Millisecond
)

// surroundings is the host as all of a daemon's interfaces share it, and the news of its changes.
type surroundings struct {
	log    *slog.Logger
	home   *namespace.Namespace
	cache  *names.Cache
	events *os.File
	woken  chan struct{}
}

// watch begins to listen in the calling thread's network namespace.
func watch(log *slog.Logger) (_ *surroundings, err error) {
	s := &surroundings{log: log, woken: make(chan struct{}, 1)}
	s.home, err = namespace.Current()
	if err != nil {
		return nil, err
	}
	s.events, err = nlevent.Listen(s.woken, unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR)
	if err != nil {
		s.home.Close()
		return nil, err
	}
	s.cache = names.New(names.Config{Log: log, Changed: s.changed, Lookup: net.DefaultResolver.LookupNetIP})
	return s, nil
}

// changed calls for a round of reconciling. It is for any goroutine.
func (s *surroundings) changed() { signal(s.woken) }

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default: // it is due already
	}
}

// follow calls round after each change, and now and then while that returns true, until ctx ends or ended is closed.
func (s *surroundings) follow(ctx context.Context, ended <-chan struct{}, round func() (again bool)) {
	for next := time.After(lookAgain); ; {
		heard := false
		select {
		case <-ctx.Done():
			return
		case <-ended:
			return
		case <-s.woken:
			heard = true
		case <-next:
		}
		began := time.Now()
		next = nil
		if again := round(); again || heard {
			next = time.After(lookAgain)
		}
		select {
		case <-ctx.Done():
		case <-time.After(min(restFactor*time.Since(began), maxRest)):
		}
	}
}

func (s *surroundings) unwatch() {
	s.cache.Close()
	_ = s.events.Close()
	s.home.Close()
}
