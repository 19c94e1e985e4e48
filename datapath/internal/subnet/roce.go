package subnet

import (
	"errors"
	"time"

	"github.com/ipoibd/ipoibd/arp"
	"github.com/ipoibd/ipoibd/datapath/internal/neigh"
	"github.com/ipoibd/ipoibd/datapath/internal/ud"
	"github.com/ipoibd/ipoibd/datapath/internal/worker"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

const (
	// hopLimit is the TTL of RoCE packets.
	hopLimit = 64
	// QKey is that of every link where no subnet manager gives one. It is OpenSM's default.
	QKey verbs.QKey = 0x0b1b
)

// roce is the subnet of a port on Ethernet, where a GID is all that a packet needs, and
// the network interface beneath the port gives the carrier. With a partition, it is also a member.
type roce struct {
	device    verbs.Device
	mtu       verbs.MTU
	partition verbs.PKey
}

// NewRoCE returns the subnet of a port on Ethernet.
func NewRoCE(device verbs.Device) Subnet { return roce{device: device, mtu: device.Port().MTU} }

func (r roce) path(gid verbs.GID) verbs.Path {
	return verbs.Path{DGID: gid, PKey: r.partition, MTU: r.mtu, Global: true, HopLimit: hopLimit}
}

func (r roce) OpenUD(partition verbs.PKey) (worker.UD, Terms, error) {
	port := r.device.Port()
	r.partition = partition
	terms := Terms{Keys: ud.Keys{PKey: partition, QKey: QKey}, MTU: r.mtu, LoopbackKey: partition.Full()}
	c := worker.UD{Keys: terms.Keys, Broadcast: arp.UnderlayGroup(partition, port.GID), Path: r.path}
	qp, err := r.device.CreateUD(verbs.UDConfig{PKey: partition, QKey: QKey, SendDepth: ud.SendDepth, RecvDepth: ud.RecvDepth})
	if err != nil {
		return c, terms, err
	}
	c.QP, _ = qp.(verbs.ReservedUD)
	if c.QP == nil {
		err = errors.New("the provider's datagram QP cannot be reset")
	} else if !port.NoMulticast {
		err = qp.Attach(c.Broadcast, 0)
	}
	return c, terms, err
}

func (r roce) Join(_ time.Time, c MemberConfig) Member {
	r.partition = c.Partition
	return r
}

func (r roce) Back(from verbs.Source, pkey verbs.PKey) verbs.Path {
	r.partition = pkey
	return r.path(from.GID)
}

func (r roce) Route(_ time.Time, p *neigh.Peer, _ verbs.LID) (Path, error) {
	return Path{Path: r.path(p.Address.GID)}, nil
}

func (roce) PortChanged(bool)                          {}
func (roce) Turn(time.Time)                            {}
func (roce) Deadline() time.Time                       { return time.Time{} }
func (roce) Close(time.Time)                           {}
func (roce) Leaving() int                              { return 0 }
func (roce) Stale(time.Time, *neigh.Peer)              {}
func (roce) HeardAt(time.Time, *neigh.Peer, verbs.LID) {}
func (roce) Answer(time.Time, verbs.GID)               {}
func (roce) SetLink(time.Time, tuntap.Link, bool)      {}
func (roce) SetSL(time.Time, verbs.Optional)           {}
func (roce) SetQP(ud.State)                            {}
func (roce) Snoop(time.Time, packet.IP)                {}
func (roce) GuestsChanged(bool)                        {}
func (roce) Reason() string                            { return "" }
func (roce) Status() *Status                           { return nil }
func (roce) LIDOf(*neigh.Peer) verbs.LID               { return 0 }
func (roce) Leave(time.Time)                           {}
