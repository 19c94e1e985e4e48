package soft

import "github.com/ipoibd/ipoibd/verbs"

// ReserveUD is that of [verbs.SubnetDevice], for an engine that stands in for a card.
// A QP admits nothing while its P_Key is 0.
func (d *Device) ReserveUD(sendDepth, recvDepth int) (verbs.ReservedUD, error) {
	qp, err := d.CreateUD(verbs.UDConfig{SendDepth: sendDepth, RecvDepth: recvDepth})
	if err != nil {
		return nil, err
	}
	return qp.(*ud), nil
}

func (q *ud) Bind(pkey verbs.PKey, qkey verbs.QKey) error {
	if q.sends.Len()+q.buffers.Len() > 0 {
		return verbs.ErrNotReady
	}
	q.config.PKey, q.config.QKey = pkey, qkey
	return nil
}

func (q *ud) Unbind() error {
	q.config.PKey = 0
	q.flush()
	return nil
}
