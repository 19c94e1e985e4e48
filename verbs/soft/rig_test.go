package soft

import (
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/verbs"
)

var (
	addrA = netip.MustParseAddr("192.0.2.1")
	addrB = netip.MustParseAddr("192.0.2.2")
)

// must is for set-up that cannot fail unless the test itself is wrong.
func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// rig runs engines on a simulated network and a stepped clock.
type rig struct {
	*netsim.Network
	now   time.Time
	nodes []*node
	wire  []seen // all that was sent
}

type seen struct {
	roce.Header
	payload []byte
}

type node struct {
	*Device
	srq  verbs.SRQ
	done []verbs.Completion
}

func newRig(seed uint64) *rig {
	r := &rig{Network: netsim.New(seed), now: time.Unix(1000, 0)}
	r.Filter = func(p underlay.Packet) bool {
		var s seen
		s.payload = must(s.Parse(p.Data))
		r.wire = append(r.wire, s)
		return true
	}
	return r
}

func (r *rig) add(addr netip.Addr, peers ...netip.Addr) *node {
	d := must(New(r.Attach(addr, 9000), peers, uint64(len(r.nodes))))
	n := &node{Device: d, srq: must(d.CreateSRQ(1024, 0))}
	r.nodes = append(r.nodes, n)
	return n
}

func (n *node) newRC() verbs.RC {
	return must(n.CreateRC(verbs.RCConfig{SRQ: n.srq, PKey: verbs.DefaultPKey, SendDepth: 256}))
}

func params(to netip.Addr, qpn verbs.QPN) verbs.RCParams {
	return verbs.RCParams{
		Path: verbs.Path{DGID: verbs.GIDFromAddr(to), MTU: verbs.MTU1024}, RemoteQPN: qpn,
		RNRTimer: 12, RNRRetry: 6, Retry: 6, AckTimeout: minAckTimeout,
	}
}

// connect joins a new QP on a to one on b. adjust changes the parameters of both.
func connect(a, b *node, adjust func(*verbs.RCParams)) (qa, qb verbs.RC) {
	qa, qb = a.newRC(), b.newRC()
	pa, pb := params(b.port.GID.Addr(), qb.QPN()), params(a.port.GID.Addr(), qa.QPN())
	adjust(&pa)
	adjust(&pb)
	check(qa.Connect(pa))
	check(qb.Connect(pb))
	return qa, qb
}

// run lets d pass.
func (r *rig) run(d time.Duration) {
	var out [16]verbs.Completion
	for end := r.now.Add(d); ; {
		var next time.Time
		for _, n := range r.nodes {
			n.done = append(n.done, out[:n.Poll(r.now, out[:])]...)
			n.Flush(r.now)
			next = timer.Earliest(next, n.Deadline())
		}
		if next = timer.Earliest(next, r.Deadline()); next.IsZero() || next.After(end) {
			r.now = end
			return
		}
		if next.After(r.now) {
			r.now = next
		}
	}
}

// inject sends a hand-made packet, and lets the engines answer.
func (r *rig) inject(src, dst netip.Addr, h roce.Header, payload []byte) {
	data := append(append(h.Append(nil, len(payload)), payload...), make([]byte, roce.Pad(len(payload)))...)
	r.Inject(r.now, underlay.Packet{Src: src, Dst: dst, Data: data})
	r.run(0)
}

func (n *node) completed(kind verbs.Kind) (all []verbs.Completion) {
	for _, c := range n.done {
		if c.Kind == kind {
			all = append(all, c)
		}
	}
	return all
}

func buffer(n int) verbs.Buffer { return verbs.Buffer{Data: make([]byte, n)} }
