package sa

import (
	"errors"
	"maps"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/fabric/internal/rmpp"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// failer is what testing.T and rapid.T share.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

var broadcast = arp.BroadcastMGID(verbs.DefaultPKey)

func gid(text string) verbs.GID { return netip.MustParseAddr(text).As16() }

func peer(n int) PathKey {
	return PathKey{DGID: verbs.GID{0xfe, 0x80, 13: 1, 14: byte(n >> 8), 15: byte(n)}, PKey: verbs.DefaultPKey}
}

func mgid(n int) verbs.GID {
	return arp.MGID(broadcast, netip.AddrFrom4([4]byte{239, 1, byte(n >> 8), byte(n)}))
}

// owner does what the datapath does with events, and checks their promises.
type owner struct {
	*Client
	t        failer
	attached map[attachment]verbs.LID
	events   map[EventKind]int
	waiting  map[PathKey]bool
	kernel   KernelGroups
	manual   bool // the test does the listings
}

type attachment struct {
	link *Link
	mgid verbs.GID
}

func newOwner(t failer, cfg Config) *owner {
	if cfg.Rand == nil {
		cfg.Rand = rand.NewPCG(1, 2)
	}
	return &owner{New(cfg), t, map[attachment]verbs.LID{}, map[EventKind]int{}, map[PathKey]bool{}, KernelGroups{map[verbs.GID]bool{}, true}, false}
}

func (o *owner) drainEvents(now time.Time) {
	if !o.manual && o.BeginListing() {
		o.SetKernelGroups(now, KernelGroups{maps.Clone(o.kernel.Groups), o.kernel.Complete})
	}
	for e, ok := o.NextEvent(); ok; e, ok = o.NextEvent() {
		o.events[e.Kind]++
		switch at := (attachment{e.Link, e.MGID}); {
		case e.Kind == Attach && o.attached[at] != 0, e.Kind == Detach && o.attached[at] != e.MLID:
			o.t.Fatalf("%+v while attached at %#x", e, o.attached[at])
		case e.Kind == Attach:
			o.attached[at] = e.MLID
		case e.Kind == Detach:
			delete(o.attached, at)
		case e.Kind == PathChanged:
			delete(o.waiting, e.Key)
		}
	}
}

// model is an SA that answers as OpenSM does, for one port.
type model struct {
	port       verbs.PortState
	lids       map[verbs.GID]verbs.LID
	groups     map[verbs.GID]*samad.MemberRecord // JoinState is the port's
	subscribed map[samad.Trap]bool
	mlids      verbs.LID
	refuse     func(samad.Message) samad.Status
}

func (s *model) create(mgid verbs.GID, mtu verbs.MTU) {
	s.mlids++
	s.groups[mgid] = &samad.MemberRecord{MGID: mgid, MLID: 0xc000 + s.mlids, QKey: 0xb1b, MTU: mtu, Rate: 3, SL: 1}
}

func (s *model) restart() {
	s.groups, s.subscribed = map[verbs.GID]*samad.MemberRecord{}, map[samad.Trap]bool{}
	s.create(broadcast, verbs.MTU2048)
}

func (s *model) state(mgid verbs.GID) samad.JoinState {
	if g := s.groups[mgid]; g != nil {
		return g.JoinState
	}
	return 0
}

func (s *model) record(key PathKey) samad.PathRecord {
	return samad.PathRecord{DGID: key.DGID, SGID: s.port.GID, DLID: s.lids[key.DGID], SLID: s.port.LID, PKey: key.PKey, MTU: verbs.MTU2048, PacketLife: 18}
}

func (s *model) answer(m samad.Message) samad.Message {
	var record samad.Record
	if s.refuse != nil {
		m.Status = s.refuse(m)
	}
	switch {
	case m.Status != samad.OK:
	case m.Attribute == samad.AttrPath:
		r, _ := samad.ParsePath(m.Data)
		if record = s.record(PathKey{DGID: r.DGID, PKey: r.PKey}); s.lids[r.DGID] == 0 {
			m.Status = samad.NoRecords
		}
	case m.Attribute == samad.AttrInformInfo:
		r, _ := samad.ParseInform(m.Data)
		s.subscribed[r.Trap] = r.Subscribe
	default:
		record, m.Status = s.member(m)
	}
	if m.Method == mad.MethodGetTable && m.Status == samad.NoRecords {
		m.Status, m.Data = samad.OK, nil
	}
	if m.Method = m.Method.Response(); record != nil {
		m.Data = record.Append(nil)
	}
	return m
}

func (s *model) member(m samad.Message) (samad.Record, samad.Status) {
	r, _ := samad.ParseMember(m.Data)
	if s.groups[r.MGID] == nil && m.Method == mad.MethodSet && m.Mask == createMask {
		s.create(r.MGID, r.MTU)
	}
	switch g := s.groups[r.MGID]; {
	case m.Method == mad.MethodGetTable:
		if g == nil || m.Mask&samad.MemberPortGID != 0 && (g.JoinState == 0 || r.PortGID != s.port.GID) ||
			m.Mask&samad.MemberJoinState != 0 && g.JoinState != r.JoinState {
			return nil, samad.NoRecords
		}
		hidden := *g
		hidden.JoinState = 0
		return hidden, samad.OK
	case g == nil || g.MTU > s.port.MTU || m.Mask == createMask && r.MTU != g.MTU:
		return nil, samad.InvalidRequest
	case m.Method == mad.MethodSet:
		g.JoinState |= r.JoinState
		return *g, samad.OK
	case r.JoinState&^g.JoinState != 0:
		return nil, samad.InvalidRequest
	default:
		g.JoinState &^= r.JoinState
		return nil, samad.OK
	}
}

// rig is a client and a model on a stepped clock.
type rig struct {
	*owner
	sa  *model
	now time.Time
	// delay returns when the answer to a request arrives. Below 0, the request is lost.
	delay   func() time.Duration
	sent    []samad.Message
	answers []delivery
	acks    int
	// mlx4, if set, stands between the client and the model.
	mlx4 *mlx4
}

type delivery struct {
	at  time.Time
	mad mad.MAD
}

func prompt() time.Duration { return time.Millisecond }

func lost() time.Duration { return -1 }

func newRig(t failer, cfg Config) *rig {
	r := &rig{owner: newOwner(t, cfg), now: time.Unix(1e9, 0), delay: prompt, sa: &model{
		port: verbs.PortState{Active: true, GID: gid("fe80::11"), LID: 7, SMLID: 1, SMSL: 2, MTU: verbs.MTU2048, PKeys: []verbs.PKey{0xffff, 0}},
		lids: map[verbs.GID]verbs.LID{},
	}}
	for n := range 100 {
		r.sa.lids[peer(n).DGID] = verbs.LID(100 + n)
	}
	r.sa.restart()
	r.SetPort(r.now, r.sa.port)
	return r
}

func (r *rig) drain() {
	r.drainEvents(r.now)
	for out, ok := r.NextMAD(); ok; out, ok = r.NextMAD() {
		m, err := samad.Parse(out.MAD[:])
		if err != nil || out.To.DLID != r.port.SMLID || out.To.SL != r.port.SMSL || !r.managed() {
			r.t.Fatalf("sent %+v from %+v: %v", out, r.port, err)
		}
		if rmpp.Active(out.MAD[:]) {
			r.acks++
			continue
		}
		r.sent = append(r.sent, m)
		if d := r.delay(); d >= 0 && !m.Method.IsResponse() {
			m.TID |= 0xabcd << 32 // as the kernel does
			if answer, ok := r.ask(m); ok {
				r.answers = append(r.answers, delivery{r.now.Add(d), encode(answer)})
			}
		}
	}
}

func (r *rig) ask(m samad.Message) (answer samad.Message, ok bool) {
	if r.mlx4 != nil {
		return r.mlx4.multiplex(m)
	}
	return r.sa.answer(m), true
}

// encode gives a table the RMPP header of an only segment: version, DATA, active and
// first and last, its number and its length.
func encode(m samad.Message) mad.MAD {
	out := m.MAD()
	if m.Method == mad.MethodGetTable.Response() && m.Status == samad.OK {
		copy(out[mad.HeaderLen:], []byte{1, 1, 7, 7: 1, 11: byte(samad.HeaderLen + len(m.Data))})
	}
	return out
}

func (r *rig) fromSM(payload []byte) error {
	return r.Receive(r.now, verbs.Source{LID: r.sa.port.SMLID}, payload)
}

func (r *rig) report(n samad.Notice) {
	m := samad.Request(mad.MethodReport, 0, n).MAD()
	_ = r.fromSM(m[:])
	r.drain()
}

func (r *rig) run(d time.Duration) {
	for end := r.now.Add(d); ; {
		r.drain()
		at, first := r.Deadline(), -1
		for i, a := range r.answers {
			if at.IsZero() || a.at.Before(at) {
				at, first = a.at, i
			}
		}
		if at.IsZero() || at.After(end) {
			r.now = end
			return
		}
		if r.now = at; first < 0 {
			r.Tick(at)
			continue
		}
		answer := r.answers[first].mad
		r.answers = append(r.answers[:first], r.answers[first+1:]...)
		if err := r.fromSM(answer[:]); errors.Is(err, ErrMalformed) {
			r.t.Fatalf("%x is called malformed", answer)
		}
	}
}

const moment = 50 * time.Millisecond

// count returns how many MADs of a kind have been sent.
func (r *rig) count(method mad.Method, attribute mad.Attribute) (n int) {
	r.drain()
	for _, m := range r.sent {
		if m.Method == method && m.Attribute == attribute {
			n++
		}
	}
	return n
}

func (r *rig) path(key PathKey) (Path, error) {
	r.drain()
	p, err := r.Path(r.now, key)
	if errors.Is(err, ErrPending) {
		r.waiting[key.full()] = true
	}
	return p, err
}

// wantPath takes a LID with a nil error, or 0 with another.
func (r *rig) wantPath(key PathKey, lid verbs.LID, want error) {
	r.t.Helper()
	if p, err := r.path(key); p.DLID != lid || !errors.Is(err, want) {
		r.t.Fatalf("path to %v: LID %d and %v, want %d and %v", key.DGID, p.DLID, err, lid, want)
	}
}

func (r *rig) resolve(keys ...PathKey) {
	r.t.Helper()
	for _, key := range keys {
		_, _ = r.path(key)
	}
	r.run(moment)
	for _, key := range keys {
		r.wantPath(key, r.sa.lids[key.DGID], nil)
	}
}

func (r *rig) up(groups ...verbs.GID) *Link {
	r.t.Helper()
	l := r.Open(r.now, broadcast)
	equal(r.t, "SetGroups", l.SetGroups(r.now, groups), nil)
	r.run(moment)
	equal(r.t, "fault", l.State().Fault, NoFault)
	return l
}

func (r *rig) wantGroup(l *Link, mgid verbs.GID, want error) {
	r.t.Helper()
	p, err := l.Group(r.now, mgid)
	if !errors.Is(err, want) || err == nil && (p.DLID != r.sa.groups[mgid].MLID || r.sa.state(mgid) == 0) {
		r.t.Fatalf("group %v: %+v and %v, want %v; the SA has %+v", mgid, p, err, want, r.sa.groups[mgid])
	}
}

func equal[T comparable](t failer, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}
