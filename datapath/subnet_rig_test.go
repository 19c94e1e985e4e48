package datapath

import (
	"maps"
	"slices"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/test/ibswitch"
	"github.com/ipoibd/ipoibd/verbs"
)

// simSubnet is a switch with a subnet manager that answers at once, and sends no
// notices. The tests of test/fabric have the real one.
type simSubnet struct {
	*ibswitch.Switch
	fabric *ibswitch.Fabric
	prefix byte
	ports  []*simPort
	router []verbs.LID

	silent    bool
	routingSL uint8         // bits that it sets in every path, as torus-2QoS does
	life      verbs.Timeout // of a packet on every path
	broadcast samad.MemberRecord
	groups    map[verbs.GID]*simGroup
	lastLID   verbs.LID
	lastMLID  verbs.LID
}

type simGroup struct {
	samad.MemberRecord
	members map[verbs.GID]samad.JoinState
}

type simPort struct {
	subnet  *simSubnet
	state   verbs.PortState
	card    *ibswitch.Card
	queries []samad.PathRecord
}

const smLID = 1

func newSubnetRig(seed uint64) *rig {
	r := newRig(seed)
	r.subnet = newSimSubnet(&ibswitch.Fabric{Delay: r.Delay}, 1)
	return r
}

func newSimSubnet(f *ibswitch.Fabric, prefix byte) *simSubnet {
	s := &simSubnet{Switch: f.NewSwitch(), fabric: f, prefix: prefix, lastLID: 10, lastMLID: 0xc000}
	s.broadcast = samad.MemberRecord{MGID: arp.BroadcastMGID(verbs.DefaultPKey), QKey: 0x1234, MTU: verbs.MTU2048, PKey: verbs.DefaultPKey}
	s.restart(false)
	return s
}

func (s *simSubnet) add(id byte) *simPort {
	s.lastLID++
	p := &simPort{subnet: s, state: verbs.PortState{
		Active: true, GID: verbs.GID{0xfe, 0xc0, 7: s.prefix, 15: id}, LID: s.lastLID, SMLID: smLID, MTU: verbs.MTU4096,
		PKeys: []verbs.PKey{verbs.DefaultPKey},
	}}
	s.ports = append(s.ports, p)
	return p
}

func (p *simPort) open(seed uint64) *ibswitch.Card {
	p.card = must(p.subnet.Plug(p.state, seed, p.ask))
	return p.card
}

func (p *simPort) set(change func(*verbs.PortState)) {
	change(&p.state)
	p.card.SetState(p.state)
}

func (p *simPort) moveLID() {
	p.subnet.lastLID++
	p.set(func(s *verbs.PortState) { s.LID = p.subnet.lastLID })
}

// restart forgets all groups, and makes the broadcast group anew at another MLID.
func (s *simSubnet) restart(tellPorts bool) {
	s.ForgetGroups()
	s.groups = map[verbs.GID]*simGroup{}
	if s.broadcast.MGID != (verbs.GID{}) {
		s.create(s.broadcast)
	}
	for _, p := range s.ports {
		if tellPorts {
			p.card.Reregister()
		}
	}
}

func (s *simSubnet) create(r samad.MemberRecord) *simGroup {
	s.lastMLID++
	r.MLID = s.lastMLID
	s.groups[r.MGID] = &simGroup{r, map[verbs.GID]samad.JoinState{}}
	return s.groups[r.MGID]
}

func (s *simSubnet) members(mgid verbs.GID) map[verbs.GID]samad.JoinState {
	if g := s.groups[mgid]; g != nil {
		return maps.Clone(g.members)
	}
	return nil
}

func (p *simPort) ask(to verbs.LID, request []byte) {
	m, err := samad.Parse(request)
	const rmppType, rmppAck = mad.HeaderLen + 1, 2
	if err != nil || to != smLID || p.subnet.silent || request[rmppType] == rmppAck {
		return
	}
	switch m.Attribute {
	case samad.AttrPath:
		r := must(samad.ParsePath(m.Data))
		p.queries = append(p.queries, r)
		m.Status = p.path(&r)
		m.Data = r.Append(nil)
	case samad.AttrMember:
		r := must(samad.ParseMember(m.Data))
		m.Status = p.subnet.membership(m, &r)
		m.Data = r.Append(nil)
		if m.Method == mad.MethodGetTable && m.Status == samad.NoRecords {
			m.Status, m.Data = samad.OK, nil
		}
	default:
		m.Status = samad.Denied
	}
	m.Method = m.Method.Response()
	answer := m.MAD()
	if m.Method == mad.MethodGetTable.Response() {
		// The RMPP header of the only segment: version, DATA, active and first and last, its number and its length.
		copy(answer[mad.HeaderLen:], []byte{1, 1, 7, 7: 1, 11: byte(samad.HeaderLen + len(m.Data))})
	}
	p.card.DeliverMAD(smLID, answer[:])
}

func (p *simPort) path(r *samad.PathRecord) samad.Status {
	s := p.subnet
	r.SLID, r.MTU, r.PacketLife = p.state.LID, verbs.MTU2048, s.life
	r.SL |= s.routingSL
	switch at := slices.IndexFunc(s.ports, func(to *simPort) bool { return to.state.GID == r.DGID && to.state.Active }); {
	case at >= 0:
		r.DLID = s.ports[at].state.LID
	case r.DGID[7] == s.prefix || len(s.router) == 0:
		return samad.NoRecords
	case r.DLID == 0:
		r.DLID, r.HopLimit = s.router[0], 255
	case slices.Contains(s.router, r.DLID):
		r.HopLimit, r.TrafficClass, r.FlowLabel = 9, 8, 7
	default:
		return samad.InvalidRequest
	}
	return samad.OK
}

func (s *simSubnet) membership(m samad.Message, r *samad.MemberRecord) samad.Status {
	g, port, as := s.groups[r.MGID], r.PortGID, r.JoinState
	if g == nil && m.Method == mad.MethodSet && m.Mask&samad.MemberQKey != 0 {
		g = s.create(*r)
	}
	switch {
	case m.Method == mad.MethodGetTable && (g == nil || m.Mask&samad.MemberPortGID != 0 && g.members[port] == 0):
		return samad.NoRecords
	case g == nil:
		return samad.InvalidRequest
	case m.Method == mad.MethodSet:
		g.members[port] |= as
	case m.Method == mad.MethodDelete:
		g.members[port] &^= as
	}
	*r = g.MemberRecord
	r.PortGID, r.JoinState = port, g.members[port]
	return samad.OK
}

// upset does one of the things that subnet managers do.
func (s *simSubnet) upset(t *rapid.T, p *simPort) {
	switch rapid.SampledFrom([]string{"LID", "restart", "Q_Key", "silence", "cable", "partitions"}).Draw(t, "upset") {
	case "LID":
		p.moveLID()
	case "restart":
		s.restart(rapid.Bool().Draw(t, "with ClientReregister"))
	case "Q_Key":
		s.broadcast.QKey++
		s.restart(true)
	case "silence":
		s.silent = !s.silent
	case "cable":
		p.set(func(s *verbs.PortState) { s.Active = !s.Active })
	default:
		table := rapid.SampledFrom([][]verbs.PKey{{0x8001}, {0x8001, 0xffff}, {0x7fff}, {0xffff}}).Draw(t, "table")
		p.set(func(s *verbs.PortState) { s.PKeys = table })
	}
}

func (s *simSubnet) heal() {
	s.silent = false
	for _, p := range s.ports {
		p.set(func(s *verbs.PortState) { s.Active, s.PKeys = true, []verbs.PKey{verbs.DefaultPKey} })
	}
}
