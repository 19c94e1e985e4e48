package control

import (
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/test/need"
)

func newHost(t *testing.T) *host.Host {
	t.Helper()
	need.Root(t)
	h, err := host.New()
	check(t, err)
	t.Cleanup(h.Close)
	return h
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t *testing.T, h *host.Host) (s *Server) {
	t.Helper()
	check(t, h.Do(func() (err error) { s, err = Listen(); return err }))
	t.Cleanup(s.Close)
	return s
}

// serve answers with one interface. The test cannot end unless Close ends Serve.
func serve(t *testing.T, h *host.Host, status datapath.Status, failure error) *Server {
	t.Helper()
	s, ended := listen(t, h), make(chan struct{})
	go func() {
		defer close(ended)
		s.Serve(func() (Report, error) { return Report{Interfaces: []datapath.Status{status}}, failure })
	}()
	t.Cleanup(func() { s.Close(); <-ended })
	return s
}

func query(t *testing.T, h *host.Host) (string, error) {
	t.Helper()
	var r Report
	err := h.Do(func() (err error) { r, err = Query(); return err })
	if r.Interfaces == nil {
		t.Error("the list would be null in JSON")
	}
	var names []string
	for _, s := range r.Interfaces {
		names = append(names, s.Name)
	}
	return strings.Join(names, " "), err
}

func expect(t *testing.T, h *host.Host, want string) {
	t.Helper()
	if got, err := query(t, h); got != want || err != nil {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestQuerySeesTheLiveDaemonsOfItsNamespaceInOrder(t *testing.T) {
	here, there := newHost(t), newHost(t)
	expect(t, here, "")
	first := serve(t, here, datapath.Status{Name: "c"}, nil)
	serve(t, here, datapath.Status{Name: "a"}, nil)
	serve(t, here, datapath.Status{Name: "b"}, nil)
	serve(t, here, datapath.Status{Name: "ending"}, errors.New("the port has stopped"))
	serve(t, there, datapath.Status{Name: "far"}, nil)
	expect(t, here, "a b c")
	expect(t, there, "far")
	first.Close()
	expect(t, here, "a b")
}

func TestBrokenDaemonHidesNoOther(t *testing.T) {
	for name, answer := range map[string]func(net.Listener){
		"stopped": func(net.Listener) {},
		"cut short": func(l net.Listener) {
			if conn, err := l.Accept(); err == nil {
				_, _ = io.WriteString(conn, `{"interfaces": [{"name": "half"}, `)
				_ = conn.Close()
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHost(t)
			go answer(listen(t, h).listener)
			serve(t, h, datapath.Status{Name: "good"}, nil)
			if got, err := query(t, h); got != "good" || err == nil || !strings.Contains(err.Error(), "ss -xlp") {
				t.Errorf("got %q, %v", got, err)
			}
		})
	}
}

func TestClientThatNeverReadsHoldsUpNobody(t *testing.T) {
	h := newHost(t)
	// More than a socket holds, so that the daemon's end stays open, under the listener's name.
	s := serve(t, h, datapath.Status{Name: "big", SRQError: strings.Repeat("x", 1<<20)}, nil)
	var idle net.Conn
	check(t, h.Do(func() (err error) { idle, err = net.Dial("unix", s.listener.Addr().String()); return err }))
	defer func() { _ = idle.Close() }()
	_, err := idle.Read(make([]byte, 1))
	check(t, err)
	for range maxClients + 1 { // each gives its place back
		expect(t, h, "big")
	}
}
