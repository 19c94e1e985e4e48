package ibv

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"unsafe"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

// defaultHopLimit is for a RoCE path that gives none, where it is the IP TTL.
const defaultHopLimit = 64

// administratorGUID, behind a subnet's prefix, is the well-known GID of its SA.
const administratorGUID = 0x0200_0000_0000_0002

var errBadAH = errors.New("the address handle is closed, or is another device's")

type ah struct {
	dev    *device
	handle uintptr // 0 once closed

	// QP 1 takes the address itself with each MAD, and a partition too.
	attr      cAHAttr
	pkeyIndex uint16
	pkeyErr   error
}

func (d *device) addressVector(p verbs.Path) (attr cAHAttr, err error) {
	roce := d.port.LinkLayer == verbs.Ethernet
	attr = cAHAttr{sl: p.SL, rate: p.Rate, port: uint8(d.info.Number)}
	if !roce {
		attr.dlid = p.DLID
		if p.DLID == 0 {
			return attr, fmt.Errorf("the path to %v has no LID", p.DGID)
		}
		lmc, _ := d.sysfs.number("lid_mask_count")
		attr.pathBits = uint8(p.SLID) & (1<<lmc - 1)
	}
	attr.global = roce || d.needsGRH || p.Global || p.HopLimit > 0 || p.DGID.IsMulticast()
	if !attr.global {
		return attr, nil
	}
	attr.dgid, attr.flowLabel, attr.trafficClass, attr.hopLimit = p.DGID, p.FlowLabel, p.TrafficClass, p.HopLimit
	if roce && p.HopLimit == 0 {
		attr.hopLimit = defaultHopLimit
	}
	if d.needsGRH && p.DGID == (verbs.GID{}) { // only the subnet administrator is known by its LID alone
		attr.dgid = d.gid.GID
		binary.BigEndian.PutUint64(attr.dgid[8:], administratorGUID)
	}
	attr.sgidIndex, err = d.sysfs.findGID(d.gid)
	return attr, err
}

func (d *device) CreateAH(p verbs.Path) (verbs.AH, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()
	attr, err := d.addressVector(p)
	if err != nil {
		return nil, err
	}
	h := &ah{dev: d, attr: attr}
	h.pkeyIndex, h.pkeyErr = d.sysfs.pkeyIndex(p.PKey)
	h.handle, err = object(lib.createAH.Call(d.pd, uintptr(unsafe.Pointer(&attr))))
	if err != nil {
		return nil, fmt.Errorf("making an address handle for %v: %w", p.DGID.Addr(), err)
	}
	d.ahs.put(h.handle, h)
	return h, nil
}

func (d *device) ownAH(handle verbs.AH) (*ah, error) {
	if h, ok := handle.(*ah); ok && h.dev == d && h.handle != 0 {
		return h, nil
	}
	return nil, errBadAH
}

func (h *ah) Close() error {
	if h.dev.enter() != nil {
		return nil // closing the device has released it
	}
	defer h.dev.leave()
	h.dev.ahs.remove(h.handle, h)
	return h.release()
}

func (h *ah) release() error {
	handle := h.handle
	h.handle = 0
	return destroy(lib.destroyAH, "an address handle", handle)
}

// source reads who sent a datagram from its completion and the start of its buffer.
func source(link verbs.LinkLayer, wc *cWC, grh *[verbs.GRHLen]byte) verbs.Source {
	from := verbs.Source{QPN: wc.srcQPN}
	if link == verbs.InfiniBand {
		from.LID, from.SL = wc.slid, wc.sl
	}
	if wc.flags&wcHasGRH == 0 {
		return from
	}
	var to verbs.GID
	if link == verbs.Ethernet && holdsIPv4(grh) {
		from.GID = netip.AddrFrom4([4]byte(grh[32:])).As16()
		to = netip.AddrFrom4([4]byte(grh[36:])).As16()
	} else {
		from.GID, to = verbs.GID(grh[8:]), verbs.GID(grh[24:])
	}
	from.Multicast = to.IsMulticast()
	return from
}

// holdsIPv4 reports whether the room for a GRH ends in an IPv4 header. RoCEv2
// leaves the first half undefined then, so if that looks like IPv6, the header
// checksum has to decide.
func holdsIPv4(grh *[verbs.GRHLen]byte) bool {
	if grh[0]>>4 != 6 {
		return true
	}
	header := grh[20:]
	return header[0] == 0x45 && packet.Checksum(header) == 0
}
