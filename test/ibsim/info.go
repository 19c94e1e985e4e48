package ibsim

import (
	"errors"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/verbs"
)

// Subnet management packets that are routed hop by hop. With no hops, our own port answers.
const (
	classDirected mad.Class = 0x81

	attrNodeInfo  mad.Attribute = 0x11
	attrPortInfo  mad.Attribute = 0x15
	attrPKeyTable mad.Attribute = 0x16

	smpData     = 64
	stateActive = 4
)

// Info reads what the SM has made of the port by now.
func (p *Port) Info() (verbs.PortState, error) {
	node, nodeErr := p.get(attrNodeInfo)
	port, portErr := p.get(attrPortInfo)
	table, tableErr := p.get(attrPKeyTable)
	if err := errors.Join(nodeErr, portErr, tableErr); err != nil {
		return verbs.PortState{}, err
	}
	info := verbs.PortState{
		Active: port[32]&0xf == stateActive,
		LID:    verbs.LID(be.Uint16(port[16:])),
		SMLID:  verbs.LID(be.Uint16(port[18:])),
		SMSL:   port[36] & 0xf,
		MTU:    verbs.MTU(port[36] >> 4),
	}
	copy(info.GID[:8], port[8:])
	copy(info.GID[8:], node[20:])
	for ; len(table) > 0; table = table[2:] {
		if key := verbs.PKey(be.Uint16(table)); key<<1 != 0 {
			info.PKeys = append(info.PKeys, key)
		}
	}
	return info, nil
}

func (p *Port) get(attribute mad.Attribute) ([]byte, error) {
	p.smpLock.Lock()
	defer p.smpLock.Unlock()
	p.smpTID++
	m := mad.New(mad.Header{Class: classDirected, ClassVersion: 1, Method: mad.MethodGet, TID: uint64(p.smpTID), Attribute: attribute})
	be.PutUint16(m[32:], uint16(verbs.PermissiveLID))
	be.PutUint16(m[34:], uint16(verbs.PermissiveLID))
	if err := p.send(verbs.PermissiveLID, 0, m[:]); err != nil {
		return nil, err
	}
	for timeout := time.After(patience); ; {
		select {
		case answer := <-p.smps:
			if h := (*mad.MAD)(answer).Header(); h.Method.IsResponse() && uint32(h.TID) == p.smpTID {
				return answer[smpData:][:64], nil
			}
		case <-timeout:
			return nil, errors.New("ibsim does not answer")
		}
	}
}
