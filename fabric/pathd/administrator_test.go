package pathd

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/rmpp"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// load is the SA's work. Joins and subscriptions of hosts, which pathd does not spare it, are left out.
type load struct{ queries, records, reports int }

// administrator is a simulated SA. It answers at once, however much is asked.
type administrator struct {
	*node
	subnet *subnet
	tables *rmpp.Endpoint[verbs.LID]
	load   load

	guid      uint64
	started   time.Time
	silent    bool
	cutTables bool // as ibsim does
	oneWay    bool // no path is reversible
	sl        func(from, to *node) uint8
	members   map[*node]bool
	listeners map[samad.Trap]map[*node]bool
}

func newAdministrator(s *subnet) *administrator {
	a := &administrator{node: s.addNode(), subnet: s, guid: 1}
	a.machine = a
	a.sl = func(from, to *node) uint8 { return (from.gid[15] ^ to.gid[15]) % 4 } // not to be guessed from any third port
	a.restart()
	return a
}

func (a *administrator) restart() {
	a.tables = rmpp.New[verbs.LID](rmpp.Limits{Transfers: 1 << 10, Bytes: 1 << 30})
	a.started, a.members = a.subnet.now, map[*node]bool{}
	a.listeners = map[samad.Trap]map[*node]bool{samad.TrapInService: {}, samad.TrapOutOfService: {}}
}

func (a *administrator) record(from, to *node, pkey verbs.PKey) samad.PathRecord {
	return samad.PathRecord{
		SGID: from.gid, DGID: to.gid, SLID: from.lid, DLID: to.lid, PKey: pkey, Reversible: !a.oneWay,
		SL: a.sl(from, to), MTUSelector: samad.Exactly, MTU: min(from.mtu, to.mtu), Rate: 16, PacketLife: 18,
	}
}

// raise reports each of some ports to every subscriber. All the reports are counted,
// and those are delivered that can have an effect.
func (a *administrator) raise(trap samad.Trap, subjects ...*node) {
	raised := map[*node]bool{}
	for _, n := range subjects {
		raised[n] = true
	}
	for _, to := range a.subnet.nodes {
		if !a.listeners[trap][to] || to.lid == 0 {
			continue
		}
		a.load.reports += len(subjects)
		interests := subjects
		if h, ok := to.machine.(*host); ok {
			interests = slices.DeleteFunc(slices.Clone(h.peers), func(n *node) bool { return !raised[n] })
		}
		for _, n := range interests {
			a.subnet.send(smLID, to.lid, samad.Request(mad.MethodReport, 0, samad.GIDNotice(trap, n.gid)).MAD())
		}
	}
}

func (a *administrator) Receive(now time.Time, from verbs.Source, b []byte) error {
	m, err := samad.Parse(b)
	asker := a.subnet.byLID[from.LID]
	if err != nil || a.silent || asker == nil || m.Method.IsResponse() {
		return err
	}
	if rmpp.Active(b) {
		_, err := a.tables.Receive(now, from.LID, b)
		return err
	}
	if m.Attribute == samad.AttrPath || asker == a.subnet.pathd {
		a.load.queries++
	}
	switch m.Attribute {
	case samad.AttrPath:
		if m.Method == mad.MethodGetTable {
			return a.sendTable(now, from.LID, m)
		}
		want, _ := samad.ParsePath(m.Data)
		if src, dst := a.subnet.byGID[want.SGID], a.subnet.byGID[want.DGID]; src == nil || dst == nil || src.lid == 0 || dst.lid == 0 {
			m.Status = samad.NoRecords
		} else {
			m.Data = a.record(src, dst, want.PKey).Append(nil)
			a.load.records++
		}
	case samad.AttrMember:
		if a.members[asker] = a.members[asker] || m.Method == mad.MethodSet; !a.members[asker] {
			m.Status = samad.NoRecords
		}
		m.Data = samad.MemberRecord{MGID: broadcast, MLID: 0xc000, QKey: 0xb1b, MTU: verbs.MTU2048, PKey: 0xffff, JoinState: samad.FullMember}.Append(nil)
	case samad.AttrInformInfo:
		if info, _ := samad.ParseInform(m.Data); a.listeners[info.Trap] != nil {
			a.listeners[info.Trap][asker] = info.Subscribe
		}
	default: // SMInfoRecord
		binary.BigEndian.PutUint64(m.Data[4:], a.guid)
		binary.BigEndian.PutUint32(m.Data[20:], uint32(now.Sub(a.started).Milliseconds()))
	}
	m.Method = m.Method.Response()
	a.subnet.send(smLID, from.LID, m.MAD())
	return nil
}

func (a *administrator) sendTable(now time.Time, to verbs.LID, m samad.Message) error {
	want, _ := samad.ParsePath(m.Data)
	m.Method, m.Stride = m.Method.Response(), samad.PathLen
	headers := m.MAD()
	table := slices.Clone(headers[:saDataAt])
	for _, dst := range a.subnet.nodes {
		if src := a.subnet.byGID[want.SGID]; src != nil && src.lid != 0 && dst.lid != 0 {
			table = a.record(src, dst, want.PKey).Append(table)
			a.load.records++
		}
	}
	if !a.cutTables {
		return a.tables.Send(now, to, table)
	}
	copy(headers[:], table)
	copy(headers[24:], []byte{1, 1, 1})
	a.subnet.send(smLID, to, headers)
	return nil
}

func (a *administrator) Tick(now time.Time)  { a.tables.Tick(now) }
func (a *administrator) Deadline() time.Time { return a.tables.Deadline() }

func (a *administrator) NextMAD() (sa.Outgoing, bool) {
	to, m, ok := a.tables.NextMAD()
	return sa.Outgoing{To: verbs.Path{DLID: to}, MAD: m}, ok
}
