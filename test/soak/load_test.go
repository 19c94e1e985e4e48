//go:build soak

package soak

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/test/lab"
)

const (
	// All data is cut from one endless pattern. Its period is a prime, so that no buffer's size divides it.
	period    = 4_194_301
	mostWrite = 128 << 10

	requestEvery  = 10 * time.Millisecond
	datagramEvery = 20 * time.Millisecond
	udpPort       = 5000
	// A datagram starts with its sender, whether it is multicast, its size and its place in the pattern.
	datagramHeader = 1 + 1 + 2 + 4
)

var (
	families = [2]string{"4", "6"}
	groups   = [2]netip.Addr{netip.MustParseAddr("239.1.2.3"), netip.MustParseAddr("ff15::123")}
)

// kind is a kind of traffic.
type kind string

const (
	bulk      kind = "bulk"
	request   kind = "request"
	unicast   kind = "UDP"
	multicast kind = "multicast"
)

// flow is one direction of some traffic between two stations.
type flow struct {
	kind           kind
	name           string
	sent, received atomic.Int64 // bytes on TCP, where the difference is on its way; else datagrams received
	from, to       *node
	sender         net.Conn // on TCP
	corrupt        bool     // the receiver's own

	// These are under the lock of the pauses.
	last, stateAt time.Time // that it moved, and that its sender was looked at since
	state         string
}

func (f *flow) overTCP() bool { return f.kind == bulk || f.kind == request }

// load is traffic of every kind between every two stations, which checks all that it receives.
type load struct {
	*site
	pattern []byte
	random  *rand.Rand
	flows   []*flow
	sockets []io.Closer
	pauses  pauses
	reasons int // the faults whose line in the log was looked for

	sending context.Context
	stop    context.CancelFunc

	mu       sync.Mutex
	failures map[check][]error
}

func startLoad(s *site, seed uint64) *load {
	l := &load{site: s, pattern: make([]byte, period), random: rand.New(rand.NewPCG(seed, 0)), failures: map[check][]error{}}
	l.pauses = pauses{spell: "the start", until: map[*node]time.Time{}, ill: map[*node]bool{}}
	for i := range l.pattern {
		l.pattern[i] = byte(l.random.Uint32())
	}
	l.pattern = append(l.pattern, l.pattern[:mostWrite]...)
	l.sending, l.stop = context.WithCancel(s.t.Context())
	s.t.Cleanup(l.close)

	// Connecting first, since under load that would take long.
	var starts []func()
	for i, a := range s.stations {
		for j, b := range s.stations[:i] {
			family := (i + j) % 2
			near, far := l.connect(a, b, family)
			asker, answerer := l.connect(a, b, 1-family)
			starts = append(starts, func() {
				l.stream(l.newFlow(bulk, a, b, family), near, far)
				l.stream(l.newFlow(bulk, b, a, family), far, near)
				l.converse(l.newFlow(request, a, b, 1-family), asker, answerer)
			})
		}
	}
	for i := range s.stations {
		for family := range families {
			l.exchangeDatagrams(i, family)
		}
	}
	for _, start := range starts {
		start()
	}
	return l
}

func (l *load) newFlow(k kind, from, to *station, family int) *flow {
	f := &flow{kind: k, name: fmt.Sprintf("%s from %s to %s over IPv%s", k, from.name, to.name, families[family]), last: time.Now()}
	f.from, f.to = from.owner, to.owner
	l.flows = append(l.flows, f)
	return f
}

func (l *load) newRandom() *rand.Rand { return rand.New(rand.NewPCG(l.random.Uint64(), 0)) }

func (l *load) at(offset int64, n int) []byte { return l.pattern[offset%period:][:n] }

func (l *load) fail(c check, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !errors.Is(err, net.ErrClosed) {
		l.failures[c] = append(l.failures[c], err)
	}
}

func (l *load) sound() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.failures) == min(len(l.failures[reasons]), 1) // a line too many or too few leaves the traffic sound
}

// verify reports the first time that a flow gets other than what the pattern has at offset.
func (l *load) verify(f *flow, got []byte, offset int64) {
	want := l.at(offset, len(got))
	if f.corrupt || bytes.Equal(got, want) {
		return
	}
	f.corrupt = true
	i := 0
	for got[i] == want[i] {
		i++
	}
	end := min(i+8, len(got))
	l.fail(data, fmt.Errorf("%s: got %x at byte %d, not %x", f.name, got[i:end], offset+int64(i), want[i:end]))
}

func (l *load) connect(from, to *station, family int) (near, far net.Conn) {
	var listener net.Listener
	config := net.ListenConfig{KeepAlive: -1, Control: setCongestion}
	config.SetMultipathTCP(false)
	lab.Check(l.t, to.Do(func() (err error) {
		listener, err = config.Listen(l.sending, "tcp", netip.AddrPortFrom(to.addrs[family], 0).String())
		return err
	}))
	defer func() { _ = listener.Close() }()
	near, err := from.dial(l.sending, "tcp", listener.Addr().String())
	lab.Check(l.t, err)
	far, err = listener.Accept()
	lab.Check(l.t, err)
	l.sockets = append(l.sockets, near, far)
	return near, far
}

// setCongestion comes before a connection does, since one that has begun with BBR stays paced.
func setCongestion(network, _ string, c syscall.RawConn) (err error) {
	if !strings.HasPrefix(network, "tcp") {
		return nil
	}
	failed := c.Control(func(fd uintptr) {
		err = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, *congestion)
	})
	return errors.Join(failed, err)
}

// write sends the next n bytes of a flow that began at start in the pattern.
func (l *load) write(f *flow, c net.Conn, start int64, n int) bool {
	_, err := c.Write(l.at(start+f.sent.Add(int64(n))-int64(n), n))
	if err != nil {
		l.fail(resets, fmt.Errorf("%s: %w", f.name, err))
	}
	return err == nil
}

// read receives some of them.
func (l *load) read(f *flow, c net.Conn, start int64, buffer []byte) bool {
	n, err := c.Read(buffer)
	if err != nil {
		l.fail(resets, fmt.Errorf("%s: %w", f.name, err))
		return false
	}
	l.verify(f, buffer[:n], start+f.received.Load())
	l.pauses.note(f, true)
	f.received.Add(int64(n))
	return true
}

// stream sends as fast as TCP will.
func (l *load) stream(f *flow, tx, rx net.Conn) {
	f.sender = tx
	r, start := l.newRandom(), l.random.Int64N(period)
	go func() {
		for ok := true; ok && l.sending.Err() == nil; {
			ok = l.write(f, tx, start, 1+r.IntN(mostWrite))
		}
	}()
	go func() {
		for buffer, ok := make([]byte, mostWrite), true; ok; {
			ok = l.read(f, rx, start, buffer)
		}
	}()
}

// converse sends small requests, each when the echo of the last has come.
func (l *load) converse(f *flow, asker, answerer net.Conn) {
	f.sender = asker
	r, start := l.newRandom(), l.random.Int64N(period)
	go func() {
		// Plain reads and writes: between two sockets, io.Copy would splice.
		_, err := io.Copy(struct{ io.Writer }{answerer}, struct{ io.Reader }{answerer})
		if err != nil {
			l.fail(resets, fmt.Errorf("%s: %w", f.name, err))
		}
	}()
	go func() {
		for buffer := make([]byte, 512); l.sending.Err() == nil && l.write(f, asker, start, 1+r.IntN(len(buffer))); time.Sleep(requestEvery) {
			for f.received.Load() < f.sent.Load() {
				if !l.read(f, asker, start, buffer) {
					return
				}
			}
		}
	}()
}

// exchangeDatagrams has a station send to the group and to each other station in turn, and check what it gets.
func (l *load) exchangeDatagrams(self, family int) {
	st := l.stations[self]
	var c *net.UDPConn
	lab.Check(l.t, st.Do(func() error {
		device, err := net.InterfaceByName(st.device)
		if err == nil {
			c, err = net.ListenMulticastUDP("udp"+families[family], device, net.UDPAddrFromAddrPort(netip.AddrPortFrom(groups[family], udpPort)))
		}
		return err
	}))
	l.sockets = append(l.sockets, c)
	flows := map[[2]byte]*flow{{byte(self), 1}: {name: st.name + "'s own multicast, back by a bridge loop"}}
	for i, from := range l.stations {
		if i != self {
			flows[[2]byte{byte(i), 0}], flows[[2]byte{byte(i), 1}] = l.newFlow(unicast, from, st, family), l.newFlow(multicast, from, st, family)
		}
	}
	go func() {
		for buffer := make([]byte, 1<<16); ; {
			n, err := c.Read(buffer)
			if err != nil {
				l.fail(progress, err)
				return
			}
			f := flows[[2]byte(buffer)]
			if f == nil || n != datagramHeader+int(binary.BigEndian.Uint16(buffer[2:])) {
				l.fail(data, fmt.Errorf("%s got a datagram of %d bytes that starts with %x", st.name, n, buffer[:datagramHeader]))
			} else {
				l.verify(f, buffer[datagramHeader:n], int64(binary.BigEndian.Uint32(buffer[4:])))
				f.received.Add(1)
			}
		}
	}()
	r := l.newRandom()
	go func() {
		for i := 0; l.sending.Err() == nil; i = (i + 1) % len(l.stations) {
			to, header := l.stations[i].addrs[family], []byte{byte(self), 0}
			if i == self {
				to, header[1] = groups[family], 1
			}
			size, offset := r.IntN(1<<r.IntN(16)), r.Uint32()
			header = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint16(header, uint16(size)), offset)
			// It may be refused, as when the interface has no carrier, and is then lost like any other.
			_, _ = c.WriteToUDPAddrPort(slices.Concat(header, l.at(int64(offset), size)), netip.AddrPortFrom(to, udpPort))
			time.Sleep(datagramEvery)
		}
	}()
}

func (l *load) close() {
	l.stop()
	for _, c := range l.sockets {
		_ = c.Close() // it may be the second time
	}
}
