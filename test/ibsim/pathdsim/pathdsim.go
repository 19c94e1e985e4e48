// Package pathdsim runs the path service on a node of a simulated fabric.
package pathdsim

import (
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/test/ibsim"
	"github.com/ipoibd/ipoibd/verbs"
)

// portPoll stands in for a card's port events, which ibsim lacks.
const portPoll = 50 * time.Millisecond

// Service is a running server.
type Service struct {
	GID verbs.GID
	// Stop ends it without a word, as a crash would. So does the end of the test.
	Stop func()

	mu     sync.Mutex
	server *pathd.Server
}

// Start runs a server on a node, whose one listening client it is.
func Start(t testing.TB, s *ibsim.Subnet, node string, key pathd.Key) *Service {
	t.Helper()
	port := s.Attach(node, true)
	info, err := port.Info()
	if err != nil {
		t.Fatal(err)
	}
	var running sync.WaitGroup
	stop := make(chan struct{})
	d := &Service{
		GID:    info.GID,
		Stop:   sync.OnceFunc(func() { close(stop); running.Wait(); port.Close() }),
		server: pathd.NewServer(pathd.ServerConfig{Key: key, Rand: rand.NewPCG(rand.Uint64(), 0), Notices: true}),
	}
	running.Go(func() { d.run(port, stop) })
	t.Cleanup(d.Stop)
	return d
}

func (d *Service) run(port *ibsim.Port, stop <-chan struct{}) {
	for pollAt := time.Now(); ; {
		var packet ibsim.Packet
		select {
		case <-stop:
			return
		case packet = <-port.MADs:
		case <-time.After(time.Until(timer.Earliest(pollAt, d.server.Deadline()))):
		}
		d.mu.Lock()
		if !time.Now().Before(pollAt) {
			if info, err := port.Info(); err == nil {
				d.server.SetPort(time.Now(), info)
			}
			pollAt = time.Now().Add(portPoll)
		}
		if packet.MAD != nil {
			_ = d.server.Receive(time.Now(), packet.From, packet.MAD)
		}
		d.server.Tick(time.Now())
		for out, ok := d.server.NextMAD(); ok; out, ok = d.server.NextMAD() {
			_ = port.Send(out.To.DLID, out.MAD[:]) // as good as lost on the way
		}
		d.mu.Unlock()
	}
}

// Stats returns the server's state and counts.
func (d *Service) Stats() pathd.ServerStats {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.server.Stats()
}
