// Package control lets `ipoibd status` ask the daemons of a network namespace for their state.
//
// Each daemon listens on an abstract Unix socket. Those belong to a network
// namespace and vanish with their process, so daemons never collide and a crash
// leaves no file. A connection gets one JSON report; nothing is read from it.
package control

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"slices"
	"syscall"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
)

const (
	prefix      = "@ipoibd/"
	timeout     = 3 * time.Second
	maxClients  = 16
	maxReport   = 64 << 20
	acceptPause = 100 * time.Millisecond
)

// Report is the output of `ipoibd status --json`.
type Report struct {
	Interfaces []datapath.Status `json:"interfaces"`
}

// Server is one daemon's socket.
type Server struct{ listener net.Listener }

// Listen opens a socket in the calling thread's network namespace. Its name is
// random, so that nobody can take it first.
func Listen() (*Server, error) {
	l, err := net.Listen("unix", prefix+rand.Text())
	if err != nil {
		return nil, fmt.Errorf("open the control socket: %w", err)
	}
	return &Server{l}, nil
}

// Serve answers until Close.
func (s *Server) Serve(report func() (Report, error)) {
	clients := make(chan struct{}, maxClients)
	for {
		conn, err := s.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(acceptPause) // out of descriptors, perhaps
			continue
		}
		clients <- struct{}{}
		go func() {
			// A client that gets nothing reports that itself.
			if r, err := report(); err == nil && conn.SetDeadline(time.Now().Add(timeout)) == nil {
				_ = json.NewEncoder(conn).Encode(r)
			}
			_ = conn.Close()
			<-clients
		}()
	}
}

// Close ends Serve. Further calls do nothing.
func (s *Server) Close() { _ = s.listener.Close() }

// listening matches the lines of /proc/net/unix that have the flag of a listener and one of our names.
var listening = regexp.MustCompile(`(?m)^\S+ \S+ \S+ 00010000 .* (` + prefix + `\w+)$`)

// Query gathers the reports of all daemons in the calling thread's network
// namespace. With an error, it still returns those that it got.
func Query() (Report, error) {
	all := Report{Interfaces: []datapath.Status{}}
	table, err := os.ReadFile("/proc/thread-self/net/unix")
	for _, match := range listening.FindAllSubmatch(table, -1) {
		switch r, failure := ask(string(match[1])); {
		case failure == nil:
			all.Interfaces = append(all.Interfaces, r.Interfaces...)
		case errors.Is(failure, io.EOF), errors.Is(failure, syscall.ECONNREFUSED), errors.Is(failure, syscall.ECONNRESET):
			// It has just ended.
		default:
			err = fmt.Errorf("a daemon does not answer (%w): see whether it is stopped, with `ss -xlp | grep ipoibd`", failure)
		}
	}
	slices.SortFunc(all.Interfaces, func(a, b datapath.Status) int { return cmp.Compare(a.Name, b.Name) })
	return all, err
}

func ask(name string) (r Report, err error) {
	conn, err := net.DialTimeout("unix", name, timeout)
	if err != nil {
		return r, err
	}
	defer func() { _ = conn.Close() }()
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return r, err
	}
	err = json.NewDecoder(io.LimitReader(conn, maxReport)).Decode(&r)
	return r, err
}
