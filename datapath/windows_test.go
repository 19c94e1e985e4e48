package datapath

import (
	"bytes"
	"testing"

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
	r, a, b := pair(t, classless, slowSetup)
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

func unharmed(t *testing.T, n, peer *node) {
	t.Helper()
	s := n.status()
	if c := s.Counters; c.Reconnects+c.RetryExceeded+c.RNRRetryExceeded+*c.RNRNaksReceived > 0 || n.peer(peer).LastError != "" {
		t.Errorf("trouble: %+v, %+v", c, s.Peers)
	}
}
