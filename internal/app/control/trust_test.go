package control

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/host"
)

// Users of these tests. They need no accounts.
const (
	root     = 0
	service  = 61001
	stranger = 61002
	reader   = 61003
)

// as calls f in a host as a user who has the capabilities in caps. Only that thread changes, and it ends with f.
func as(t *testing.T, h *host.Host, user uintptr, caps uint32, f func() error) {
	t.Helper()
	check(t, h.Do(func() error {
		if err := unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0); err != nil {
			return err
		}
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, user, user, user); errno != 0 {
			return errno
		}
		sets := [2]unix.CapUserData{{Effective: caps, Permitted: caps}}
		if err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
			return err
		}
		return f()
	}))
}

func reportOf(names ...string) func() (Report, error) {
	return func() (r Report, _ error) {
		for _, name := range names {
			r.Interfaces = append(r.Interfaces, datapath.Status{Name: name})
		}
		return r, nil
	}
}

func serveAs(t *testing.T, h *host.Host, user uintptr, caps uint32, names ...string) (s *Server) {
	t.Helper()
	as(t, h, user, caps, func() (err error) { s, err = Listen(); return err })
	t.Cleanup(s.Close)
	go s.Serve(reportOf(names...))
	return s
}

func expectAs(t *testing.T, h *host.Host, user uintptr, want ...string) {
	t.Helper()
	var r Report
	as(t, h, user, 0, func() (err error) { r, err = Query(); return err })
	var got []string
	for _, s := range r.Interfaces {
		got = append(got, s.Name)
	}
	if !slices.Equal(got, want) {
		t.Errorf("user %d got %q, want %q", user, got, want)
	}
}

func TestWhoIsBelieved(t *testing.T) {
	h := newHost(t)
	serveAs(t, h, service, 1<<unix.CAP_NET_ADMIN, "packaged")
	serveAs(t, h, root, 0, "roots")
	serveAs(t, h, stranger, 1<<unix.CAP_NET_RAW|1<<unix.CAP_NET_BIND_SERVICE, "tap0", "tap1")
	expectAs(t, h, root, "packaged", "roots")
	expectAs(t, h, reader, "packaged", "roots")
	expectAs(t, h, stranger, "packaged", "roots", "tap0", "tap1")

	check(t, h.Do(func() error {
		return netlink.LinkAdd(&netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: "tap0"}, Mode: netlink.TUNTAP_MODE_TAP, Owner: stranger})
	}))
	expectAs(t, h, reader, "packaged", "roots", "tap0")
}

// pose listens as the stranger, with a backlog of one.
func pose(t *testing.T, h *host.Host, names ...string) {
	t.Helper()
	as(t, h, stranger, 0, func() error {
		for _, name := range names {
			fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
			if err != nil {
				return err
			}
			t.Cleanup(func() { _ = unix.Close(fd) })
			if err := errors.Join(unix.Bind(fd, &unix.SockaddrUnix{Name: name}), unix.Listen(fd, 0)); err != nil {
				return err
			}
		}
		return nil
	})
}

// Waiting for any of these sockets, or reading one, would end in an error.
func TestImpostorsChangeNothing(t *testing.T) {
	h := newHost(t)
	gone := serveAs(t, h, service, 1<<unix.CAP_NET_ADMIN, "gone")
	gone.Close()
	names := []string{gone.listener.Addr().String()}
	for id := range daemonID(500) {
		names = append(names, id.socket())
	}
	pose(t, h, names...)

	genuine := serveAs(t, h, service, 1<<unix.CAP_NET_ADMIN, "genuine")
	pose(t, h, "@x\n0: 0 0 00010000 0 "+genuine.listener.Addr().String()) // a second line for it in /proc/net/unix
	for _, user := range []uintptr{root, reader, service} {               // the first fills their backlogs
		expectAs(t, h, user, "genuine")
	}
}

func TestNameTakenAfterTheBadgeWasSeenIsNotCalled(t *testing.T) {
	h := newHost(t)
	s := serveAs(t, h, service, 1<<unix.CAP_NET_ADMIN, "gone")
	var names map[string]bool
	check(t, h.Do(func() (err error) { names, err = badged(); return err }))
	s.Close()
	pose(t, h, s.listener.Addr().String())
	var calls []*call
	check(t, h.Do(func() error { calls = callBadged(names); return nil }))
	if len(names) != 1 || len(calls) != 0 {
		t.Errorf("%d calls to %v", len(calls), names)
	}
}

// A user is root, with every capability, in a user namespace of their own.
func TestRootOfAnotherUserNamespaceIsNotBelieved(t *testing.T) {
	const child = "IPOIBD_TEST_IMPOSTOR"
	if os.Getenv(child) != "" {
		s, err := Listen()
		check(t, err)
		fmt.Println("listening as", os.Geteuid())
		s.Serve(reportOf("forged"))
	}
	h := newHost(t)
	cmd := exec.Command("/proc/self/exe", "-test.run", "^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), child+"=1")
	ids := []syscall.SysProcIDMap{{HostID: stranger, Size: 1}}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWUSER, UidMappings: ids, GidMappings: ids, Credential: &syscall.Credential{NoSetGroups: true},
	}
	out, err := cmd.StdoutPipe()
	check(t, err)
	check(t, h.Start(cmd))
	defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
	if line, err := bufio.NewReader(out).ReadString('\n'); line != "listening as 0\n" {
		t.Fatalf("%q, %v", line, err)
	}
	expectAs(t, h, stranger, "forged")
	expectAs(t, h, root)
	expectAs(t, h, reader)
}

func TestUsersWhoHoldConnectionsShutOutOnlyThemselves(t *testing.T) {
	h := newHost(t)
	s := listen(t, h)
	big := strings.Repeat("x", 1<<20) // more than a socket holds
	release := make(chan struct{})
	go s.Serve(func() (Report, error) {
		<-release // so that no connection times out while the others are made
		return Report{Interfaces: []datapath.Status{{Name: "genuine", SRQError: big}}}, nil
	})
	// hold opens one connection too many, and sees it turned away.
	hold := func(user uintptr, n int) {
		as(t, h, user, 0, func() (err error) {
			var conn *os.File
			for range n + 1 {
				if conn, err = dial(s.listener.Addr().String(), true); err != nil {
					return err
				}
				held := conn
				t.Cleanup(func() { _ = held.Close() })
			}
			c := call{conn: conn}
			if c.read(); !errors.Is(c.err, errBusy) {
				t.Errorf("connection %d of user %d: %v", n+1, user, c.err)
			}
			return nil
		})
	}
	for n := range uintptr(maxTotalClients / maxClients) {
		hold(stranger+100+n, maxClients) // each is served, whatever the earlier ones hold
	}
	hold(reader, 0)
	close(release)
	expectAs(t, h, root, "genuine")
}

func TestNothingCanBeSentToTheDaemon(t *testing.T) {
	h := newHost(t)
	s, asked, release := listen(t, h), make(chan struct{}), make(chan struct{})
	go s.Serve(func() (Report, error) { close(asked); <-release; return reportOf("genuine")() })
	var conn net.Conn
	check(t, h.Do(func() (err error) { conn, err = net.Dial("unix", s.listener.Addr().String()); return err }))
	defer func() { _ = conn.Close() }()
	<-asked
	if _, err := io.WriteString(conn, "stop\n"); !errors.Is(err, syscall.EPIPE) {
		t.Errorf("writing gave %v", err)
	}
	close(release)
	var r Report
	if err := json.NewDecoder(conn).Decode(&r); err != nil || len(r.Interfaces) != 1 {
		t.Errorf("%+v, %v", r, err)
	}
}

func TestPaceSharesFreshResultsAndRests(t *testing.T) {
	var calls atomic.Int64
	paced := Pace(func() (time.Time, error) {
		began := time.Now()
		calls.Add(1)
		time.Sleep(2 * time.Millisecond)
		return began, nil
	})
	start := time.Now()
	var callers sync.WaitGroup
	for range 50 {
		callers.Go(func() {
			for range 4 {
				asked := time.Now()
				if began, _ := paced(); began.Before(asked) {
					t.Errorf("a result was %v older than its call", asked.Sub(began))
				}
			}
		})
	}
	callers.Wait()
	if most := 1 + int64(time.Since(start)/((1+restFactor)*2*time.Millisecond)); calls.Load() > min(most, 100) {
		t.Errorf("200 calls made %d results in %v", calls.Load(), time.Since(start))
	}
}
