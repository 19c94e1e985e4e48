//go:build !interop

package ibv

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/fabric/cm"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	unlimited = -1
	// atOnce is how many peers dial together.
	atOnce = 25
	// The QPNs of every peer.
	peerUD, peerOut, peerIn verbs.QPN = 0x11, 0x12, 0x13
)

var defaultMemory = int(datapath.MaxMemory(datapath.Config{}))

// hub is a datapath on a double of a card, with the host above it and the peers
// around it. Each peer dials, and once it is connected the host sends it a large packet.
type hub struct {
	datapath.TAP // for the calls that only InfiniBand needs

	card    *double
	port    *datapath.Port
	ifc     *datapath.Interface
	mu      sync.Mutex // of peers
	peers   map[verbs.GID]*cm.Manager
	frames  chan packet.MAC
	bell    int
	reached chan verbs.GID
}

func newHub(t *testing.T, card *double) *hub {
	h := &hub{card: card, peers: map[verbs.GID]*cm.Manager{}, frames: make(chan packet.MAC, 1000), bell: int(card.eventFD()), reached: make(chan verbs.GID, 1000)}
	card.transmit = h.transmit
	device, err := card.host.open(Config{Memory: defaultMemory})
	check(t, err)
	h.port, err = datapath.NewPort(device, datapath.PortConfig{CM: datapath.InBand})
	check(t, err)
	h.ifc, err = h.port.AddInterface(datapath.Config{Mode: datapath.Connected, PKey: verbs.DefaultPKey, Tuning: datapath.Tuning{RNRTimer: 1, AckTimeout: 22}})
	check(t, err)

	ctx, stop := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- h.port.Run(ctx) }()
	t.Cleanup(func() {
		stop()
		check(t, <-ended)
		card.transmit = func(verbs.GID, verbs.QPN, []byte) {}
		check(t, h.port.Close())
	})
	link := tuntap.Link{MAC: h.ifc.Address().MAC(), MTU: datapath.MaxMTU, Carrier: true}
	check(t, h.ifc.Serve(datapath.Attachment{TAP: h, Queues: []datapath.Queue{h}, Link: link}))
	for posted := 0; posted < atOnce; h.port.Ping() { // the peers do not repeat a request that finds no buffer
		card.mu.Lock()
		posted = len(card.datagrams.recvs)
		card.mu.Unlock()
	}
	return h
}

func (*hub) route() cm.Route {
	return cm.Route{Path: verbs.Path{DGID: cardAddress, PKey: verbs.DefaultPKey, Global: true}, Via: peerUD}
}

func (h *hub) dial(n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	gid := verbs.GIDFromAddr(netip.AddrFrom4([4]byte{198, 19, byte(n >> 8), byte(n)}))
	m := cm.New(cm.Config{Port: verbs.Port{GID: gid, GUID: verbs.GUID(n + 1), MTU: verbs.MTU4096, LinkLayer: verbs.Ethernet}, Rand: rand.NewPCG(uint64(n), 0)})
	terms := cm.Interface{QPN: peerUD, PKey: verbs.DefaultPKey, ReceiveMTU: datapath.MaxMTU + 4}
	m.Listen(terms)
	h.peers[gid] = m
	_, _ = m.Dial(time.Now(), cm.Dial{Route: h.route(), PeerQPN: h.ifc.Address().QPN, Interface: terms, QPN: peerOut, AckTimeout: 22, ResponseTimeout: 24})
	h.answer(gid)
}

func (h *hub) transmit(to verbs.GID, qpn verbs.QPN, message []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.peers[to] == nil, len(message) == 0: // an empty one drains a QP
	case qpn == peerIn:
		h.reached <- to
	case packet.EtherType(binary.BigEndian.Uint16(message)) == packet.InBandCM:
		_ = h.peers[to].Receive(time.Now(), h.route(), message[4:]) // a repeat may be stray
		h.answer(to)
	}
}

func (h *hub) answer(gid verbs.GID) {
	m := h.peers[gid]
	for e, ok := m.NextEvent(); ok; e, ok = m.NextEvent() {
		switch e.Kind {
		case cm.Requested:
			m.Accept(time.Now(), e.Conn, peerIn, 0)
		case cm.Replied:
			m.Confirm(time.Now(), e.Conn)
			h.frames <- arp.Address{QPN: peerUD, GID: gid}.MAC()
			_, _ = unix.Write(h.bell, []byte{0: 1, 7: 0})
		default:
		}
	}
	for out, ok := m.NextMAD(); ok; out, ok = m.NextMAD() {
		h.card.receive(gid.Addr(), peerUD, append(binary.BigEndian.AppendUint32(nil, uint32(packet.InBandCM)<<16), out.MAD[:]...))
	}
}

func (h *hub) Read(header *tuntap.Header, payload []byte) (int, error) {
	const size, experimental = 9000, 253
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.frames) == 0 {
		_, _ = unix.Read(h.bell, make([]byte, 8))
		return 0, tuntap.ErrEmpty
	}
	*header = tuntap.Header{Ethernet: packet.Ethernet{Dst: <-h.frames, Src: h.ifc.Address().MAC(), Type: packet.IPv4}}
	copy(payload, []byte{0x45, 0, size >> 8, size & 0xff, 0, 0, 0x40, 0, 64, experimental, 0, 0, 198, 51, 100, 1, 198, 51, 100, 2})
	return size, nil
}

func (h *hub) FD() int                                       { return h.bell }
func (*hub) ForgetPathMTUs() error                           { return nil }
func (*hub) Write(*tuntap.Header, []byte) error              { return nil }
func (*hub) Neighbors(packet.MAC) ([]tuntap.Neighbor, error) { return nil, nil }

func TestTenThousandPeers(t *testing.T) {
	const peers = 10_000
	for name, m := range map[string]model{"mlx5": mlx5, "mlx4": mlx4} {
		t.Run(name, func(t *testing.T) {
			h := newHub(t, newDouble(t, m, unlimited))
			for first := 0; first < peers; first += atOnce {
				for n := range atOnce {
					h.dial(first + n)
				}
				for n := range atOnce {
					select {
					case <-h.reached:
					case <-time.After(30 * time.Second):
						t.Fatalf("only %d peers were reached over RC", first+n)
					}
				}
			}
			status, err := h.ifc.Snapshot()
			check(t, err)
			connected := len(filter(status.Peers, func(p datapath.PeerStatus) bool { return p.State == datapath.PeerConnected && p.Inbound != nil }))
			if connected != peers {
				t.Errorf("%d peers have a connection each way", connected)
			}
			t.Logf("%d MiB are pinned", pinned()>>20)
		})
	}
}

func openDouble(t *testing.T, card *double, memory int) (verbs.Device, verbs.SRQ) {
	device, err := card.host.open(Config{Memory: memory})
	check(t, err)
	t.Cleanup(func() { check(t, device.Close()) })
	srq, err := device.CreateSRQ(4096, 0)
	check(t, err)
	return device, srq
}

// Under the least limit that passes, the rings of many QPs fit, and no number of them takes the buffers' memory.
func TestRingsCountAgainstTheLimit(t *testing.T) {
	const memory, chunk = 64 << 20, 2 << 20
	for name, m := range map[string]model{"mlx5": mlx5, "mlx4": mlx4} {
		t.Run(name, func(t *testing.T) {
			_, err := newDouble(t, m, memory+QueueMemory-1).host.open(Config{Memory: memory})
			wantMessage(t, err, "too little lockable memory", "ulimit -l 81920")

			device, srq := openDouble(t, newDouble(t, m, memory+QueueMemory), memory)
			qps := -1
			for err = nil; err == nil; qps++ {
				_, err = device.CreateRC(verbs.RCConfig{SRQ: srq, PKey: verbs.DefaultPKey, SendDepth: 256})
			}
			if wantMessage(t, err, "creating a queue pair", "too little lockable memory", "LimitMEMLOCK"); qps < 60 {
				t.Errorf("only %d QPs fit", qps)
			}
			for range memory / chunk {
				_, err := device.Alloc(chunk)
				check(t, err)
			}
			// Now it is the kernel that refuses.
			_, err = device.CreateRC(verbs.RCConfig{SRQ: srq, PKey: verbs.DefaultPKey, SendDepth: 256})
			wantMessage(t, err, "creating a queue pair", "too little lockable memory")
		})
	}
}

// More sends than the completion queue holds wait their turn, and all complete in order.
func TestSendsShareTheCompletionQueue(t *testing.T) {
	const qps, depth = 80, 256
	small := mlx5
	small.attr.maxCQE = 16383
	card := newDouble(t, small, unlimited)
	card.transmit = func(verbs.GID, verbs.QPN, []byte) {}
	device, srq := openDouble(t, card, 0)
	for range qps {
		qp, err := device.CreateRC(verbs.RCConfig{SRQ: srq, PKey: verbs.DefaultPKey, SendDepth: depth})
		check(t, err)
		check(t, qp.Connect(verbs.RCParams{Path: verbs.Path{DGID: cardAddress, MTU: verbs.MTU4096}, RNRTimer: 1, AckTimeout: 14}))
		for id := range uint64(depth) {
			check(t, qp.PostSend(id, verbs.Buffer{}))
		}
	}
	next, out := map[verbs.QPN]uint64{}, make([]verbs.Completion, 100)
	for done, end := 0, time.Now().Add(30*time.Second); done < qps*depth; {
		device.Flush(time.Now())
		if check(t, device.Wait(nil, end)); time.Now().After(end) {
			t.Fatalf("only %d sends have completed", done)
		}
		for _, c := range out[:device.Poll(time.Now(), out)] {
			if c.Kind != verbs.Sent || c.Status != verbs.Success || c.ID != next[c.QPN] {
				t.Fatalf("after %d sends of its QP came %+v", next[c.QPN], c)
			}
			next[c.QPN]++
			done++
		}
	}
}
