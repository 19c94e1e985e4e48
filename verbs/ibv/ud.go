package ibv

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/verbs"
)

var errNoRoomForGRH = fmt.Errorf("a buffer for datagrams needs more than %d bytes", verbs.GRHLen)

type ud struct {
	queuePair
	recvs  recvQueue
	groups table[verbs.GID, *membership]
}

// membership is a QP's attachment to a multicast group.
type membership struct {
	gid verbs.GID
	lid verbs.LID
	// On RoCE, attaching tells only the card. The socket is a member of the IP
	// group, which makes the host accept its packets and ask switches for them.
	socket *os.File
}

func (d *device) CreateUD(c verbs.UDConfig) (verbs.UD, error) {
	if c.RecvDepth < 1 || c.RecvDepth > d.port.MaxSendDepth {
		return nil, fmt.Errorf("a receive queue on %s holds 1 to %d buffers, not %d", d.port.Name, d.port.MaxSendDepth, c.RecvDepth)
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	if d.port.LinkLayer == verbs.Ethernet {
		if err := d.sysfs.checkLimited(c.PKey); err != nil {
			return nil, fmt.Errorf("%s: %w", d.port.Name, err)
		}
	}
	init := cQPInitAttr{qpType: qpTypeUD, maxSendWR: uint32(c.SendDepth), maxRecvWR: uint32(c.RecvDepth), maxRecvSGE: 1}
	qp, err := d.createQP(init, c.SendDepth, c.PKey, c.QKey)
	if err != nil {
		return nil, err
	}
	if err := qp.makeDatagramsReady(); err != nil {
		qp.discard()
		return nil, err
	}
	return d.addUD(qp, c.RecvDepth), nil
}

// checkLimited refuses a limited membership that the table has only as a full one.
// With no subnet manager to have decided that, it would pass for an isolation that is not there.
func (d dir) checkLimited(key verbs.PKey) error {
	index, err := d.pkeyIndex(key)
	if err != nil {
		return err
	}
	if have, _ := d.pkey(index); have != key && have == key.Full() {
		return fmt.Errorf("the card sends only as a full member of partition %v, so it cannot be the limited member %v: use P_Key %[1]v, or the embedded engine", have, key)
	}
	return nil
}

// makeDatagramsReady moves a UD QP from Init to RTS.
func (q *queuePair) makeDatagramsReady() error {
	if err := q.modify(cQPAttr{state: stateRTR}, 0); err != nil {
		return err
	}
	return q.modify(cQPAttr{state: stateRTS}, attrSendPSN)
}

func (d *device) addUD(qp queuePair, recvDepth int) *ud {
	q := &ud{queuePair: qp, recvs: recvQueue{dev: d, handle: qp.qp, postTo: d.ops.postRecv, qpn: qp.qpn, depth: recvDepth}}
	d.uds.put(q.qpn, q)
	return q
}

func (q *ud) PostRecv(id uint64, b verbs.Buffer) error {
	if len(b.Data) <= verbs.GRHLen {
		return errNoRoomForGRH
	}
	return q.recvs.PostRecv(id, b)
}

func (q *ud) PostSend(id uint64, b verbs.Buffer, to verbs.Destination) error {
	h, err := q.dev.ownAH(to.AH)
	switch {
	case err != nil:
		return err
	case q.recvs.closing:
		return verbs.ErrNotReady
	case len(b.Data) > q.dev.port.MTU.Bytes():
		return verbs.ErrTooLong
	}
	return q.post(send{id: id, sge: sgeOf(b), ah: h.handle, qpn: to.QPN, qkey: to.QKey})
}

func (q *ud) Attach(group verbs.GID, lid verbs.LID) (err error) {
	d := q.dev
	if !group.IsMulticast() {
		return fmt.Errorf("%v is not a multicast group", group)
	}
	if err := d.enter(); err != nil {
		return err
	}
	defer d.leave()
	if q.groups.get(group) != nil {
		return nil
	}
	m := &membership{gid: group, lid: lid}
	if d.port.LinkLayer == verbs.Ethernet {
		m.socket, err = joinIP(group.Addr(), d.port.NetDevice)
		if err != nil {
			return fmt.Errorf("joining %v on %s: %w", group.Addr(), d.gid.NetDevice, err)
		}
	}
	if err := status(lib.attachMcast.Call(q.qp, uintptr(unsafe.Pointer(&m.gid)), uintptr(lid))); err != nil {
		return errors.Join(fmt.Errorf("attaching to %v: %w", group, err), m.leaveIP())
	}
	q.groups.put(group, m)
	return nil
}

func (q *ud) Detach(group verbs.GID, _ verbs.LID) error {
	if err := q.dev.enter(); err != nil {
		return err
	}
	defer q.dev.leave()
	m := q.groups.get(group)
	if m == nil {
		return fmt.Errorf("QP %v is not attached to %v", q.qpn, group)
	}
	q.groups.remove(group, m)
	return q.detach(m)
}

func (q *ud) detach(m *membership) error {
	err := status(lib.detachMcast.Call(q.qp, uintptr(unsafe.Pointer(&m.gid)), uintptr(m.lid)))
	if err != nil {
		err = fmt.Errorf("detaching from %v: %w", m.gid, err)
	}
	return errors.Join(err, m.leaveIP())
}

// Close needs no drain, unlike an RC QP's: the owner knows every buffer that this one holds.
func (q *ud) Close() {
	d := q.dev
	if q.recvs.closing || d.enter() != nil {
		return
	}
	defer d.leave()
	q.due = false
	q.recvs.stop()
	d.background.Go(func() {
		_ = d.inKernel(q.release) // only a dead card refuses
		d.mailbox.send(func() {
			d.reapAll()
			q.recvs.abandon()
			q.recvs.forget()
			q.closed()
		})
	})
}

// release detaches the QP first, since one that is attached cannot be destroyed.
func (q *ud) release() error {
	if q.qp == 0 {
		return nil
	}
	return errors.Join(q.groups.each(q.detach), q.queuePair.release())
}

// joinIP returns an unbound socket, which receives nothing, that is in a group.
func joinIP(group netip.Addr, link int) (*os.File, error) {
	family := unix.AF_INET6
	if group.Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	if group.Is4() {
		err = unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, &unix.IPMreqn{Multiaddr: group.As4(), Ifindex: int32(link)})
	} else {
		err = unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: group.As16(), Interface: uint32(link)})
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("setsockopt", err)
	}
	return os.NewFile(uintptr(fd), group.String()), nil
}

func (m *membership) leaveIP() error {
	if m.socket == nil {
		return nil
	}
	return m.socket.Close()
}
