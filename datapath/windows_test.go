package datapath

import (
	"bytes"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/srq"
)

const (
	segmentSize = 65000
	windowScale = 10
)

// tcpEnd is one end of a scripted TCP connection.
type tcpEnd struct {
	*node
	other *tcpEnd
	next  uint32
	port  layers.TCPPort
}

// segment queues a segment that acknowledges all that the other end has sent, and returns its packet.
func (e *tcpEnd) segment(tcp layers.TCP, length int) []byte {
	tcp.SrcPort, tcp.DstPort, tcp.Seq = e.port, e.other.port, e.next
	tcp.Ack, tcp.ACK = e.other.next, e.other.next != 0
	if e.next += uint32(length); tcp.SYN {
		e.next++
		tcp.Options = []layers.TCPOption{
			{OptionType: layers.TCPOptionKindMSS, OptionData: []byte{segmentSize >> 8, segmentSize & 0xff}},
			{OptionType: layers.TCPOptionKindWindowScale, OptionData: []byte{windowScale}},
		}
	}
	ip := &layers.IPv4{Version: 4, Flags: layers.IPv4DontFragment, Protocol: layers.IPProtocolTCP, SrcIP: e.ip.AsSlice(), DstIP: e.other.ip.AsSlice()}
	buf := gopacket.NewSerializeBuffer()
	must(0, gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true}, ip, &tcp, gopacket.Payload(make([]byte, length))))
	e.sendIP(e.neighbors[e.other.ip], buf.Bytes())
	return buf.Bytes()
}

func (e *tcpEnd) announce(window int) []byte {
	return e.segment(layers.TCP{Window: uint16(window >> windowScale)}, 0)
}

func (e *tcpEnd) write(segments int) {
	for range segments {
		e.segment(layers.TCP{Window: 1}, segmentSize)
	}
}

// handshake opens a connection, and leaves the inboxes empty.
func (r *rig) handshake(a, b *node) (tx, rx *tcpEnd) { return r.handshakeFrom(a, b, 40000) }

func (r *rig) handshakeFrom(a, b *node, port layers.TCPPort) (tx, rx *tcpEnd) {
	tx, rx = &tcpEnd{node: a, port: port}, &tcpEnd{node: b, port: 5201}
	tx.other, rx.other = rx, tx
	tx.segment(layers.TCP{SYN: true, Window: 1000}, 0)
	r.run(10 * ms)
	rx.segment(layers.TCP{SYN: true, Window: 1000}, 0)
	r.run(10 * ms)
	tx.announce(1024)
	r.run(10 * ms)
	a.inbox, b.inbox = nil, nil
	return tx, rx
}

// received requires that the data has come once and in order, up to the sender's last byte.
func (e *tcpEnd) received(t *testing.T, segments int) {
	t.Helper()
	if len(e.inbox) != segments {
		t.Fatalf("%d segments of %d have come", len(e.inbox), segments)
	}
	for n, p := range e.inbox {
		got := gopacket.NewPacket(p, layers.LayerTypeIPv4, gopacket.NoCopy).TransportLayer().(*layers.TCP).Seq
		if want := e.other.next - uint32((segments-n)*segmentSize); got != want {
			t.Fatalf("segment %d begins at %d, want %d", n, got, want)
		}
	}
	e.inbox = nil
}

// postedWhen records how many buffers n has posted whenever a packet with mark in it leaves n.
func (r *rig) postedWhen(n *node, mark []byte) *[]int {
	var posted []int
	r.Filter = func(p underlay.Packet) bool {
		if p.Src == n.underlay && bytes.Contains(p.Data, mark) {
			posted = append(posted, n.status().SRQ.Posted)
		}
		return true
	}
	return &posted
}

func TestWindowWaitsForItsBuffers(t *testing.T) {
	const window = 60 << 20 // several set-up jobs
	r, a, b := pair(t, asIs, slowSetup)
	_, rx := r.handshake(a, b)
	update := rx.announce(window)
	posted := r.postedWhen(b, update)
	b.send(a, 7, 1, 100)
	r.run(10 * ms)
	if want := srq.DefaultSize + window/(segmentSize/2); len(*posted) != 1 || (*posted)[0] < want {
		t.Errorf("the window left with %d buffers posted, want %d", *posted, want)
	}
	if len(a.inbox) != 2 || !bytes.Equal(a.inbox[0], update) {
		t.Errorf("want the window and then the packet behind it, got %x", a.inbox)
	}
}

const declared = 16 * segmentSize

func declaring(s *settings) { s.Flight = declared }
func relying(s *settings)   { s.SRQ.Policy, s.slow = srq.Flight, true }

func unharmed(t *testing.T, n, peer *node) {
	t.Helper()
	s := n.status()
	if c := s.Counters; c.Reconnects+c.RetryExceeded+c.RNRRetryExceeded+*c.RNRNaksReceived > 0 || n.peer(peer).LastError != "" {
		t.Errorf("trouble: %+v, %+v", c, s.Peers)
	}
}

func TestDeclaredFlightIsAllThatCanPileUp(t *testing.T) {
	r, a, b := pair(t, declaring, func(s *settings) { relying(s); s.SRQ.Size = 2 })
	tx, rx := r.handshake(a, b)
	first := a.connection(b)
	for range 5 {
		rx.announce(60 << 20)
		r.run(10 * ms)
		b.frozen = true
		tx.write(declared / segmentSize)
		r.run(50 * ms)
		b.frozen = false
		r.run(10 * ms)
		rx.received(t, declared/segmentSize)
	}
	if s := b.status().SRQ; s.Target-s.Floor > 2*declared/segmentSize || s.UncoveredBytes != 0 || s.OpenWindowBytes < 50<<20 {
		t.Errorf("got %+v", s)
	}
	if a.connection(b) != first {
		t.Error("the connection was replaced")
	}
	unharmed(t, a, b)
}

func TestOutgrownFlightIsDeclaredAnew(t *testing.T) {
	r, a, b := pair(t, func(s *settings) { s.Flight = 64 * segmentSize }, relying)
	tx, rx := r.handshake(a, b)
	rx.announce(60 << 20)
	r.run(10 * ms)

	// One segment more than was declared.
	tx.write(64)
	r.run(10 * ms)
	rx.received(t, 64)
	posted := r.postedWhen(b, []byte("ipbd")) // the mark in the REP
	tx.write(1)
	r.run(10 * ms)
	rx.received(t, 1)
	if got := a.peer(b).FlightBytes; got != 128*segmentSize {
		t.Errorf("%d bytes declared", got)
	}

	// With packets in flight and more behind them, twice over.
	tx.write(400)
	r.run(500 * ms)
	rx.received(t, 400)
	if got := a.peer(b).FlightBytes; got != 512*segmentSize {
		t.Errorf("%d bytes declared", got)
	}
	if p := *posted; len(p) != 3 || p[0] < srq.DefaultSize+128 || p[1] < srq.DefaultSize+256 || p[2] < srq.DefaultSize+512 {
		t.Errorf("the REPs left with %d buffers posted", p)
	}
	unharmed(t, a, b)

	// A connection that ends for want of use takes the larger figure with it.
	r.run(5 * time.Minute)
	a.send(b, 0, 1, 9000)
	r.run(10 * ms)
	if got := a.peer(b).FlightBytes; got != 64*segmentSize {
		t.Errorf("%d bytes declared after a pause", got)
	}
}

func TestFlightBeyondAnyWindowIsNotDeclared(t *testing.T) {
	r, a, b := pair(t, declaring, relying)
	tx, rx := r.handshake(a, b)
	rx.announce(60 << 20)
	tx.next += srq.MaxFlight - segmentSize // as when the ACKs come by another link
	tx.write(1)
	r.run(10 * ms)
	rx.received(t, 1)
	if s := b.status().SRQ; a.peer(b).FlightBytes != 0 || s.Posted < 60<<20/segmentSize {
		t.Errorf("%+v, and the receiver has %+v", a.peer(b), s)
	}
	unharmed(t, a, b)
}

func TestFlightNeedsBothEnds(t *testing.T) {
	for name, ends := range map[string][2]func(*settings){"not relied on": {declaring, asIs}, "not declared": {asIs, relying}} {
		t.Run(name, func(t *testing.T) {
			r, a, b := pair(t, ends[0], ends[1])
			tx, rx := r.handshake(a, b)
			rx.announce(60 << 20)
			r.run(10 * ms)
			first := a.connection(b)
			tx.write(100)
			r.run(100 * ms)
			rx.received(t, 100)
			if s := b.status().SRQ; a.connection(b) != first || int64(s.Target-s.Floor)*segmentSize < s.OpenWindowBytes {
				t.Errorf("the connection was replaced, or the window is not counted whole: %+v", s)
			}
		})
	}
}
