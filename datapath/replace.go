package datapath

import "time"

// srqUsers is the QPs on an interface's SRQ, of which there may be none while that is replaced.
type srqUsers struct {
	count    int // made or being made, and not yet closed
	vacating bool
	vacant   bool
	waiting  []func() // to make a QP on the next SRQ
}

// replaceSRQ takes the next step of a replacement that the receive queue asks for.
func (i *Interface) replaceSRQ(now time.Time) {
	u := &i.srqUsers
	if !u.vacating && i.srq.WantsReplacing() {
		u.vacating = true
		for _, p := range i.peers.byID {
			if p != nil {
				p.hangUp(now)
			}
		}
	}
	if u.vacating && !u.vacant && u.count == 0 {
		u.vacant = true
		i.srq.Replace(u.resume)
	}
}

func (u *srqUsers) resume() {
	waiting := u.waiting
	u.vacating, u.vacant, u.waiting = false, false, nil
	for _, prepare := range waiting {
		prepare()
	}
}
