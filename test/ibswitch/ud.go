package ibswitch

import (
	"github.com/ipoibd/ipoibd/verbs"
)

// ud is one of the engine's datagram QPs, addressed by LID.
type ud struct {
	verbs.UD
	card *Card
}

// OpenGSI implements [verbs.Device].
func (c *Card) OpenGSI(sendDepth, recvDepth int) (verbs.UD, error) {
	qp, err := c.Device.OpenGSI(sendDepth, recvDepth)
	if err != nil {
		return nil, err
	}
	return ud{qp, c}, nil
}

// CreateUD implements [verbs.Device].
func (c *Card) CreateUD(config verbs.UDConfig) (verbs.UD, error) {
	qp, err := c.ReserveUD(config.SendDepth, config.RecvDepth)
	if err != nil {
		return nil, err
	}
	return qp, qp.Bind(config.PKey, config.QKey)
}

func (q ud) PostSend(id uint64, b verbs.Buffer, to verbs.Destination) error {
	if len(b.Data) > q.card.current().MTU.Bytes() {
		return verbs.ErrTooLong
	}
	to.AH = to.AH.(*handle).AH
	return q.UD.PostSend(id, b, to)
}

func (q ud) Attach(group verbs.GID, lid verbs.LID) error {
	return q.UD.Attach(q.card.fabric.name(remote{lid: lid, gid: group}), 0)
}

func (q ud) Detach(group verbs.GID, lid verbs.LID) error {
	return q.UD.Detach(q.card.fabric.name(remote{lid: lid, gid: group}), 0)
}

type reservedUD struct {
	ud
	keys verbs.ReservedUD
}

// ReserveUD implements [verbs.SubnetDevice].
func (c *Card) ReserveUD(sendDepth, recvDepth int) (verbs.ReservedUD, error) {
	qp, err := c.Device.ReserveUD(sendDepth, recvDepth)
	if err != nil {
		return nil, err
	}
	return reservedUD{ud{qp, c}, qp}, nil
}

func (q reservedUD) Bind(pkey verbs.PKey, qkey verbs.QKey) error {
	own, err := q.card.member(pkey)
	if err != nil {
		return err
	}
	return q.keys.Bind(own, qkey)
}

func (q reservedUD) Unbind() error { return q.keys.Unbind() }
