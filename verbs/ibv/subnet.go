package ibv

import (
	"fmt"

	"github.com/ipoibd/ipoibd/verbs"
)

var _ verbs.SubnetDevice = (*device)(nil)

func (d *device) State() verbs.PortState {
	s := d.sysfs.state(d.gid.Index)
	d.lid.Store(uint32(s.LID))
	d.pkeys.Store(new(s.PKeys))
	if d.enter() == nil {
		defer d.leave()
		s.MTU, _ = queryMTU(d.context, d.info.Number)
	}
	s.Active = s.Active && s.MTU.Valid()
	return s
}

// state reads all of a port's state but its MTU.
func (d dir) state(gidIndex int) verbs.PortState {
	lid, _ := d.number("lid")
	smLID, _ := d.number("sm_lid")
	smSL, _ := d.number("sm_sl")
	entry, _ := d.gid(gidIndex)
	s := verbs.PortState{Active: d.word("state") == "ACTIVE", GID: entry.GID, LID: verbs.LID(lid), SMLID: verbs.LID(smLID), SMSL: uint8(smSL)}
	for key, ok := d.pkey(0); ok; key, ok = d.pkey(uint16(len(s.PKeys))) {
		s.PKeys = append(s.PKeys, key)
	}
	return s
}

// ReserveUD leaves the QP in the Reset state for its first keys. It waits in Error for later ones.
func (d *device) ReserveUD(sendDepth, recvDepth int) (verbs.ReservedUD, error) {
	if min(sendDepth, recvDepth) < 1 || max(sendDepth, recvDepth) > d.port.MaxSendDepth {
		return nil, fmt.Errorf("a work queue on %s holds 1 to %d requests, not %d and %d", d.port.Name, d.port.MaxSendDepth, sendDepth, recvDepth)
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	qp, err := d.reserveQP(cQPInitAttr{qpType: qpTypeUD, maxSendWR: uint32(sendDepth), maxRecvWR: uint32(recvDepth), maxRecvSGE: 1}, sendDepth)
	if err != nil {
		return nil, err
	}
	return d.addUD(qp, recvDepth), nil
}

// Bind goes by way of Reset, the only one to another entry of the partition table that all cards have.
func (q *ud) Bind(pkey verbs.PKey, qkey verbs.QKey) error {
	d := q.dev
	if err := d.enter(); err != nil {
		return err
	}
	defer d.leave()
	index, err := d.sysfs.pkeyIndex(pkey)
	if err != nil {
		return fmt.Errorf("%s: %w", d.port.Name, err)
	}
	if err := q.modify(cQPAttr{state: stateReset}, 0); err != nil {
		return err
	}
	if err := q.toInit(index, qkey, attrQKey); err != nil {
		return err
	}
	return q.makeDatagramsReady()
}

func (q *ud) Unbind() error {
	if err := q.dev.enter(); err != nil {
		return err
	}
	defer q.dev.leave()
	return q.modify(cQPAttr{state: stateError}, 0)
}
