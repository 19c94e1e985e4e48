package control

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath"
)

const (
	maxReport = 256 << 20
	// maxUnbadged bounds the daemons without a badge that are asked, and searchTime the search for them.
	maxUnbadged = 256
	searchTime  = time.Second
)

var errBusy = errors.New("it has too many clients")

// call is a connection to a socket that is believed.
type call struct {
	conn *os.File
	only []string // the interfaces that it may speak for, or nil for any
	answer
	err error
}

// Query gathers the reports of all daemons in the calling thread's network
// namespace. With an error, it still returns those that it got.
func Query() (Report, error) {
	all := Report{Interfaces: []datapath.Status{}}
	names, err := badged()
	if err != nil {
		return all, err
	}
	calls := append(callBadged(names), callUnbadged(names)...)
	var reading sync.WaitGroup
	for _, c := range calls {
		if c.err == nil {
			reading.Go(c.read)
		}
	}
	reading.Wait()
	for _, c := range calls {
		switch {
		case c.err == nil:
			all.Interfaces = append(all.Interfaces, c.Interfaces...)
		case errors.Is(c.err, io.EOF), errors.Is(c.err, unix.ECONNREFUSED), errors.Is(c.err, unix.ECONNRESET):
			// It has just ended.
		default:
			err = fmt.Errorf("a daemon does not answer (%w): see whether it is stopped, with `ss -xlp | grep ipoibd`", c.err)
		}
	}
	slices.SortFunc(all.Interfaces, func(a, b datapath.Status) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), slices.Compare(a.MAC[:], b.MAC[:]))
	})
	return all, err
}

func callBadged(names map[string]bool) (calls []*call) {
	byName := map[string]*call{}
	for name := range names {
		conn, err := dial(name, true)
		byName[name] = &call{conn: conn, err: err}
	}
	// A daemon that has ended meanwhile has left its name to anyone.
	still, _ := badged()
	for name, c := range byName {
		if still[name] {
			calls = append(calls, c)
		} else {
			_ = c.conn.Close()
		}
	}
	return calls
}

// listening matches the lines of /proc/net/unix that have the flag of a listener and one of our
// names. A name can hold line breaks, so a line is a hint and no more.
var listening = regexp.MustCompile(`(?m)^\S+ \S+ \S+ 00010000 .* (` + prefix + `\w+)$`)

// callUnbadged finds the daemons that lack CAP_NET_ADMIN. It neither waits for a stranger nor reads from one.
func callUnbadged(seen map[string]bool) (calls []*call) {
	table, _ := os.ReadFile("/proc/thread-self/net/unix") // its neighbour could be read
	taps := sync.OnceValue(tapsByOwner)
	for end := time.Now().Add(searchTime); len(calls) < maxUnbadged && time.Now().Before(end); {
		at := listening.FindSubmatchIndex(table)
		if at == nil {
			break
		}
		name := string(table[at[2]:at[3]])
		table = table[at[1]:]
		if seen[name] {
			continue
		}
		seen[name] = true
		conn, err := dial(name, false)
		if err != nil {
			continue
		}
		switch user, err := peerUser(conn); {
		case err == nil && rootOrSelf(user):
			calls = append(calls, &call{conn: conn})
		case err == nil && taps()[user] != nil:
			calls = append(calls, &call{conn: conn, only: taps()[user]})
		default:
			_ = conn.Close()
		}
	}
	return calls
}

// dial connects to a socket. If its backlog is full, a patient call stands in line, which package net cannot.
func dial(name string, patient bool) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	err = errors.Join(unix.SetNonblock(fd, !patient),
		unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, new(unix.NsecToTimeval(timeout.Nanoseconds()))))
	for again := err == nil; again; again = errors.Is(err, unix.EINTR) {
		err = unix.Connect(fd, &unix.SockaddrUnix{Name: name})
	}
	if err = cmp.Or(err, unix.SetNonblock(fd, true)); err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("connect", err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

func (c *call) read() {
	defer func() { _ = c.conn.Close() }()
	c.err = c.conn.SetDeadline(time.Now().Add(timeout))
	if c.err != nil {
		return
	}
	switch text, err := io.ReadAll(io.LimitReader(c.conn, maxReport)); {
	case err != nil || len(text) == 0:
		c.err = cmp.Or(err, io.EOF)
	default:
		c.err = json.Unmarshal(text, &c.answer)
		if c.Busy {
			c.err = errBusy
		}
	}
	if c.only != nil {
		c.Interfaces = slices.DeleteFunc(c.Interfaces, func(s datapath.Status) bool { return !slices.Contains(c.only, s.Name) })
	}
}
