package datapath

import (
	"fmt"
	"time"

	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/verbs"
)

// pathService drives the client of a pathd, which hands its paths and notices to the administrator's client.
type pathService struct {
	*pathd.Client
	port    *Port
	agent   *datagrams
	failing bool // as was last logged
}

func (ib *infiniBand) openService() (*pathService, error) {
	c, s := &ib.port.config, &pathService{port: ib.port}
	agent, notices, err := ib.openAgent(verbs.AgentConfig{Class: uint8(pathd.Class), Version: pathd.ClassVersion, OUI: pathd.OUI},
		func(now time.Time, from verbs.Source, m []byte) error { return s.Receive(now, from, m) })
	if err != nil {
		return nil, fmt.Errorf("--pathd: %w", err)
	}
	s.agent, s.Client = agent, pathd.NewClient(ib.sa, pathd.ClientConfig{Server: c.Pathd, Key: c.PathdKey, Rand: c.random, Notices: notices})
	return s, nil
}

func (s *pathService) tick(now time.Time) {
	if due(s.Deadline(), now) {
		s.Tick(now)
	}
	if err := s.Err(); (err != nil) != s.failing {
		if s.failing = err != nil; s.failing {
			s.port.config.Log.Warn("asking the subnet administrator in pathd's place", "pathd", s.port.config.Pathd, "reason", err)
		}
	}
}

func (s *pathService) sendMADs(now time.Time) {
	for out, ok := s.NextMAD(); ok; out, ok = s.NextMAD() {
		s.agent.sendMAD(now, &out.MAD, out.To, verbs.GSIQPN, verbs.GSIQKey)
	}
}
