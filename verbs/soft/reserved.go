package soft

import "github.com/ipoibd/ipoibd/verbs"

// reservedUD is a datagram QP that admits nothing while its P_Key is 0.
type reservedUD struct{ *ud }

// ReserveUD is that of [verbs.SubnetDevice], for an engine that stands in for a card.
func (d *Device) ReserveUD(sendDepth, recvDepth int) (verbs.ReservedUD, error) {
	qp, err := d.CreateUD(verbs.UDConfig{SendDepth: sendDepth, RecvDepth: recvDepth})
	if err != nil {
		return nil, err
	}
	return reservedUD{qp.(*ud)}, nil
}

func (q reservedUD) Bind(pkey verbs.PKey, qkey verbs.QKey) error {
	if q.sends.Len()+q.buffers.Len() > 0 {
		return verbs.ErrNotReady
	}
	q.config.PKey, q.config.QKey = pkey, qkey
	return nil
}

func (q reservedUD) Unbind() error {
	q.config.PKey = 0
	q.flush()
	return nil
}
