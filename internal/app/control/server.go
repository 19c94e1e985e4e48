package control

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

const (
	// A user may have maxClients connections. Other users than root and the daemon's own get none past maxTotalClients.
	maxClients      = 32
	maxTotalClients = 256
	acceptPause     = 100 * time.Millisecond
)

// Server is one daemon's socket.
type Server struct {
	listener *net.UnixListener
	badge    *os.File // nil without CAP_NET_ADMIN

	mu      sync.Mutex
	clients map[uint32]int // by user
	total   int            // their sum
}

// Listen opens a socket in the calling thread's network namespace. Its name is
// random, so that nobody can take it first.
func Listen() (*Server, error) {
	for {
		s, err := listenAs(daemonID(rand.Uint32() | 1))
		if err == nil {
			return s, nil
		}
		if !errors.Is(err, syscall.EADDRINUSE) {
			return nil, fmt.Errorf("open the control socket: %w", err)
		}
	}
}

// listenAs takes the name before the badge vouches for it.
func listenAs(id daemonID) (*Server, error) {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: id.socket()})
	if err != nil {
		return nil, err
	}
	badge, err := newBadge(id)
	if err != nil && !errors.Is(err, os.ErrPermission) {
		return nil, errors.Join(err, l.Close())
	}
	return &Server{listener: l, badge: badge, clients: map[uint32]int{}}, nil
}

// Serve answers until Close. It never waits for a client, so none can hold up another.
func (s *Server) Serve(report func() (Report, error)) {
	encoded := Pace(func() ([]byte, error) {
		r, err := report()
		if err != nil {
			return nil, err
		}
		return json.Marshal(r)
	})
	for {
		conn, err := s.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(acceptPause) // out of descriptors, perhaps
			continue
		}
		_ = conn.CloseRead()
		user, err := peerUser(conn)
		if err != nil || !s.admit(user) {
			_ = json.NewEncoder(conn).Encode(answer{Busy: true}) // an empty socket has room for that
			_ = conn.Close()
			continue
		}
		go func() {
			// A client that gets nothing reports that itself.
			if text, err := encoded(); err == nil && conn.SetDeadline(time.Now().Add(timeout)) == nil {
				_, _ = conn.Write(text)
			}
			s.dismiss(user)
			_ = conn.Close()
		}()
	}
}

func (s *Server) admit(user uint32) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.clients[user] == maxClients || s.total >= maxTotalClients && !rootOrSelf(user) {
		return false
	}
	s.clients[user]++
	s.total++
	return true
}

func (s *Server) dismiss(user uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.total--
	s.clients[user]--
	if s.clients[user] == 0 {
		delete(s.clients, user)
	}
}

// Close ends Serve. Further calls do nothing.
func (s *Server) Close() {
	_ = s.badge.Close() // first, lest it vouch for whoever takes the name next
	_ = s.listener.Close()
}
