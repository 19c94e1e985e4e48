package ibswitch

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/ipoibd/ipoibd/verbs"
)

var errAgentMulticast = errors.New("QP 1 cannot join a multicast group")

// agent is one class's share of QP 1.
type agent struct {
	card    *Card
	config  verbs.AgentConfig
	qpn     verbs.QPN
	buffers []posted
}

type posted struct {
	id   uint64
	data []byte
}

type arrivedMAD struct {
	from verbs.LID
	data []byte
}

// OpenAgent implements [verbs.SubnetDevice].
func (c *Card) OpenAgent(config verbs.AgentConfig) (verbs.UD, error) {
	a := &agent{card: c, config: config, qpn: verbs.QPN(len(c.agents)+1)<<24 | verbs.GSIQPN}
	c.agents = append(c.agents, a)
	return a, nil
}

func (a *agent) QPN() verbs.QPN                  { return a.qpn }
func (*agent) Close()                            {}
func (*agent) Attach(verbs.GID, verbs.LID) error { return errAgentMulticast }
func (*agent) Detach(verbs.GID, verbs.LID) error { return errAgentMulticast }

func (a *agent) PostRecv(id uint64, b verbs.Buffer) error {
	a.buffers = append(a.buffers, posted{id, b.Data})
	return nil
}

func (a *agent) PostSend(id uint64, b verbs.Buffer, to verbs.Destination) error {
	c, mad := a.card, bytes.Clone(b.Data)
	c.ready = append(c.ready, verbs.Completion{Kind: verbs.Sent, QPN: a.qpn, ID: id})
	if c.current().Active {
		c.overhear(mad)
		c.manage(to.AH.(*handle).dlid, mad)
	}
	return nil
}

// DeliverMAD gives the card a MAD for one of its agents.
func (c *Card) DeliverMAD(from verbs.LID, mad []byte) {
	c.overhear(mad)
	c.fabric.mu.Lock()
	defer c.fabric.mu.Unlock()
	if len(mad) > offsetMethod && len(c.mads) < portQueue {
		c.mads = append(c.mads, arrivedMAD{from, bytes.Clone(mad)})
		c.link.wake()
	}
}

func (c *Card) receiveMADs() {
	for len(c.mads) > 0 {
		m := c.mads[0]
		class, method := m.data[offsetClass], m.data[offsetMethod]
		i := slices.IndexFunc(c.agents, func(a *agent) bool {
			return a.config.Class == class && (method&response != 0 || slices.Contains(a.config.Methods, method))
		})
		if i >= 0 {
			a := c.agents[i]
			if len(a.buffers) == 0 {
				return // it waits, as it would in the kernel
			}
			b := a.buffers[0]
			a.buffers = a.buffers[1:]
			w := verbs.Completion{Kind: verbs.Received, QPN: a.qpn, ID: b.id, Status: verbs.LocalLengthError}
			if copy(b.data[verbs.GRHLen:], m.data) == len(m.data) {
				w.Status, w.Len, w.From = verbs.Success, len(m.data), verbs.Source{LID: m.from, QPN: verbs.GSIQPN, PKey: verbs.DefaultPKey}
			}
			c.ready = append(c.ready, w)
		}
		c.mads = c.mads[1:]
	}
}

// What a switch needs to know of MADs, to follow joins and leaves.
const (
	offsetClass, offsetMethod, offsetStatus, offsetTID, offsetAttribute = 1, 3, 4, 12, 16
	offsetMLID, offsetJoinState                                         = 56 + 36, 56 + 48

	classSA, attributeMember          = 0x03, 0x38
	methodSet, methodDelete, response = 0x02, 0x15, 0x80
)

type joinState uint8

// receivingMember is the states to which switches forward a group.
const receivingMember joinState = 1 | 2

type membership struct {
	state joinState
	leave bool
}

// overhear programs the switches with each join or leave that the administrator grants.
func (c *Card) overhear(mad []byte) {
	be := binary.BigEndian
	if len(mad) <= offsetJoinState || mad[offsetClass] != classSA || be.Uint16(mad[offsetAttribute:]) != attributeMember {
		return
	}
	c.fabric.mu.Lock()
	defer c.fabric.mu.Unlock()
	tid, method := be.Uint32(mad[offsetTID:]), mad[offsetMethod]
	if method == methodSet || method == methodDelete {
		c.asked[tid] = membership{joinState(mad[offsetJoinState] & 0xf), method == methodDelete}
		return
	}
	m, asked := c.asked[tid]
	delete(c.asked, tid)
	if !asked || method&response == 0 || be.Uint16(mad[offsetStatus:]) != 0 {
		return
	}
	mlid := verbs.LID(be.Uint16(mad[offsetMLID:]))
	if !m.leave {
		c.groups[mlid] |= m.state
	} else if c.groups[mlid] &^= m.state; c.groups[mlid] == 0 {
		delete(c.groups, mlid)
	}
}
