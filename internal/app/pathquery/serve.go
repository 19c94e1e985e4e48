package pathquery

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/fabric/umad"
	"github.com/ipoibd/ipoibd/verbs"
)

const countsPeriod = 10 * time.Minute

// service is a path server on a real port.
type service struct {
	*gsi
	server *pathd.Server
	log    *slog.Logger
	told   pathd.ServerStats
	unsent uint64
}

// Serve runs the path service on a port, which is named as for [FindPort], until ctx ends.
func Serve(ctx context.Context, device string, key pathd.Key, log *slog.Logger) error {
	port, err := FindPort(device)
	if err != nil {
		return err
	}
	requests := []uint8{uint8(mad.MethodGet), uint8(mad.MethodSet), uint8(mad.MethodGetTable), uint8(mad.MethodDelete)}
	q, err := openGSI(port, []uint8{uint8(mad.MethodReport)}, requests)
	notices := !errors.Is(err, umad.ErrInUse)
	if !notices {
		q, err = openGSI(port, nil, requests)
	}
	if errors.Is(err, umad.ErrInUse) {
		return fmt.Errorf("another pathd already runs on %s", portName(port))
	} else if err != nil {
		return err
	}
	defer q.close()

	log.Info("ready", "device", portName(port), "gid", port.State.GID, "lid", port.State.LID)
	if !notices {
		log.Warn("another program on this port takes the SA's notices, so a port that comes or goes may go unnoticed for 30 s")
	}
	if key == (pathd.Key{}) {
		log.Warn("without --key-file, any host may subscribe and have paths asked for again")
	}
	s := &service{gsi: q, log: log, server: pathd.NewServer(pathd.ServerConfig{Key: key, Rand: seed(), Notices: notices})}
	return s.run(ctx, port)
}

func (s *service) run(ctx context.Context, port umad.Port) error {
	var readAt time.Time
	countAt, trouble := time.Now().Add(countsPeriod), ""
	for ctx.Err() == nil {
		if now := time.Now(); now.After(readAt) { // umad has no port events
			fresh, err := umad.ReadPort(port.Device, port.Number)
			if err != nil {
				return fmt.Errorf("%s is gone: %w", portName(port), err)
			}
			s.port, readAt = fresh.State, now.Add(maxTurn)
			s.server.SetPort(now, s.port)
			if t := portTrouble(s.port); t != trouble {
				trouble = t
				if t != "" {
					s.log.Warn(t)
				}
			}
			s.tell()
			if now.After(countAt) {
				s.logCounts("counts")
				countAt = now.Add(countsPeriod)
			}
		}
		if err := s.turn(s.server); errors.Is(err, errSend) {
			s.unsent++
		} else if err != nil {
			return err
		}
	}
	s.server.Close(time.Now())
	_ = s.flush(s.server) // at worst the SM goes on reporting
	s.logCounts("stopped")
	return nil
}

func portTrouble(p verbs.PortState) string {
	switch {
	case !p.Active:
		return "the port is not active: check the cable, and that a subnet manager runs"
	case !slices.Contains(p.PKeys, verbs.DefaultPKey):
		return "the port is not a full member of the default partition, so it cannot reach or watch every host: make it one at the subnet manager"
	}
	return ""
}

// tell logs what has happened since it was last called.
func (s *service) tell() {
	stats := s.server.Stats()
	switch {
	case stats.Watching && !s.told.Watching:
		s.log.Info("watching", "ports", stats.Ports, "sm_lid", s.port.SMLID)
	case !stats.Watching && s.told.Watching:
		s.log.Warn("the subnet administrator does not answer: serving what is cached")
	}
	if stats.Changes != s.told.Changes {
		s.log.Info("subnet changed", "ports", stats.Ports, "subscribers", stats.Subscribers)
	}
	if stats.Denied != 0 && s.told.Denied == 0 {
		s.log.Warn("a host has the wrong key, or none: its status says so")
	}
	s.told = stats
}

func (s *service) logCounts(message string) {
	n := s.server.Stats()
	s.log.Info(message, "ports", n.Ports, "paths", n.Paths, "subscribers", n.Subscribers, "requests", n.Requests, "hits", n.Hits,
		"denied", n.Denied, "sa_queries", n.Queries, "reports", n.Reports, "dropped", s.dropped, "send_failures", s.unsent)
}
