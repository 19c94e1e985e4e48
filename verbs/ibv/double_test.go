//go:build !interop

package ibv

import (
	"math/bits"
	"net/netip"
	"os"
	"sync"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/dl"
	"github.com/ipoibd/ipoibd/verbs"
)

// model is an adapter: what ibv_devinfo shows of one, and how its driver sizes a send queue.
type model struct {
	attr      cDeviceAttr
	maxInline uint32
	sendRing  func(requests, inline uint32) uint32
}

func powerOfTwo(n uint32) uint32  { return 1 << bits.Len32(n-1) }
func roundUp(n, to uint32) uint32 { return (n + to - 1) / to * to }

var (
	// A ConnectX-6. A request has room for the 192 bytes of binding a memory window, and takes whole blocks of 64.
	mlx5 = model{
		cDeviceAttr{maxQP: 131072, maxQPWR: 32768, maxCQE: 4194303, maxGroups: 2097152, maxSRQ: 8388608, maxSRQWR: 32767, ackDelay: 16}, 512,
		func(requests, inline uint32) uint32 {
			return powerOfTwo(requests * roundUp(192+roundUp(4+inline, 16), 64))
		},
	}
	// A ConnectX-3. A request takes a power of two, and the ring has 2 KiB and one request to spare.
	mlx4 = model{
		cDeviceAttr{maxQP: 393144, maxQPWR: 16351, maxCQE: 4194303, maxGroups: 131072, maxSRQ: 65472, maxSRQWR: 16383, ackDelay: 15}, 512,
		func(requests, inline uint32) uint32 {
			size := powerOfTwo(64 + inline)
			return powerOfTwo(requests+2048/size+1) * size
		},
	}
)

// double is libibverbs with one RoCE card, and the kernel's account of pinned
// memory. Its sends succeed at once. The test plays the network.
type double struct {
	model
	t    *testing.T
	host host
	// transmit is given each message, outside the lock. For RC, to is the far QP.
	transmit func(to verbs.GID, qpn verbs.QPN, message []byte)

	mu            sync.Mutex
	arena         []byte
	limit, pinned int
	objects       map[uintptr]*thing
	nextQPN       verbs.QPN
	qps           int
	datagrams     *thing // the last UD QP
	cq            []cWC
	cqSize        int
	vectors       []int // of the completion queues
	bell          int
	armed         bool
}

// thing is any object of the library's.
type thing struct {
	pinned    int
	qpn       verbs.QPN
	remote    verbs.GID
	remoteQPN verbs.QPN
	recvs     []recv
}

var (
	current     *double
	cardAddress = gid("198.18.0.1")
)

func newDouble(t *testing.T, m model, limit int) *double {
	d := &double{model: m, t: t, host: host(t.TempDir()), limit: limit, objects: map[uintptr]*thing{}, nextQPN: 0x100}
	port := d.host.class("infiniband", "card0", "ports", "1")
	write(t, port, "link_layer", "Ethernet", "state", "4: ACTIVE", "pkeys/0", "0xffff")
	writeGID(t, port, 0, cardAddress.Addr().String(), v2, "card-eth")
	write(t, d.host.class("infiniband_verbs", "uverbs0"), "ibdev", "card0")
	write(t, dir(d.host), "dev/infiniband/uverbs0", "")
	arena, err := mapMemory(64 << 20)
	check(t, err)

	realLib, realLoad, realPinned, realLimit := lib, load, pinned, memlockLimit
	t.Cleanup(func() {
		lib, load, pinned, memlockLimit = realLib, realLoad, realPinned, realLimit
		check(t, unix.Munmap(arena))
	})
	current, d.arena, load = d, arena, func() error { return nil }
	memlockLimit = func() uint64 { return uint64(limit) }
	pinned = func() int {
		d.mu.Lock()
		defer d.mu.Unlock()
		return d.pinned
	}
	installDouble()
	return d
}

// callbacks are made once each, since a process can have only so many.
var callbacks = map[string]dl.Func{}

// function returns a C function that calls f with the double locked.
func function(name string, f func(d *double, a, b, c uintptr) uintptr) dl.Func {
	if callbacks[name] == 0 {
		callbacks[name] = dl.Func(purego.NewCallback(func(a, b, c uintptr) uintptr {
			current.mu.Lock()
			defer current.mu.Unlock()
			return f(current, a, b, c)
		}))
	}
	return callbacks[name]
}

func refuse(errno unix.Errno) uintptr {
	symbol, _ := purego.Dlsym(purego.RTLD_DEFAULT, "__errno_location")
	location, _, _ := purego.SyscallN(symbol)
	*dl.Pointer[int32](location) = int32(errno)
	return 0
}

// create returns a new object that pins size bytes, or fails as ib_umem_get does.
func (d *double) create(size uint32) uintptr {
	pages := int(roundUp(size, uint32(os.Getpagesize())))
	if d.limit >= 0 && d.pinned+pages > d.limit {
		return refuse(unix.ENOMEM)
	}
	handle := addressOf(&d.arena[0])
	d.objects[handle], d.arena, d.pinned = &thing{pinned: pages}, d.arena[512:], d.pinned+pages
	return handle
}

func (d *double) eventFD() int32 {
	fd, _ := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	d.t.Cleanup(func() { _ = unix.Close(fd) })
	return int32(fd)
}

func installDouble() {
	nothing := function("nothing", func(*double, uintptr, uintptr, uintptr) uintptr { return 0 })
	release := function("release", func(d *double, handle, _, _ uintptr) uintptr {
		if d.pinned -= d.objects[handle].pinned; d.objects[handle].qpn != 0 {
			d.qps--
		}
		delete(d.objects, handle)
		return 0
	})
	lib.freeDeviceList, lib.ackCQEvents, lib.modifySRQ, lib.attachMcast, lib.detachMcast = nothing, nothing, nothing, nothing, nothing
	lib.closeDevice, lib.deallocPD, lib.deregMR, lib.destroyChannel = release, release, release, release
	lib.destroyCQ, lib.destroySRQ, lib.destroyQP, lib.destroyAH = release, release, release, release
	if callbacks["cq"] == 0 { // the one call whose fifth argument counts
		callbacks["cq"] = dl.Func(purego.NewCallback(func(_, entries, _, _, vector uintptr) uintptr { return current.createCQ(entries, vector) }))
	}
	lib.createCQ = callbacks["cq"]
	for f, named := range map[*dl.Func]struct {
		name string
		body func(d *double, a, b, c uintptr) uintptr
	}{
		&lib.getDeviceList: {"list", (*double).list}, &lib.getDeviceName: {"name", (*double).name},
		&lib.openDevice: {"open", (*double).open}, &lib.allocPD: {"pd", (*double).allocPD},
		&lib.queryDevice: {"device", (*double).queryDevice}, &lib.queryPort: {"port", (*double).queryPort},
		&lib.regMR: {"mr", (*double).regMR}, &lib.createChannel: {"channel", (*double).createChannel},
		&lib.getCQEvent: {"event", (*double).getCQEvent},
		&lib.createSRQ:  {"srq", (*double).createSRQ}, &lib.createAH: {"ah", (*double).createAH},
		&lib.createQP: {"qp", (*double).createQP}, &lib.modifyQP: {"modify", (*double).modifyQP},
	} {
		*f = function(named.name, named.body)
	}
}

func (d *double) list(count, _, _ uintptr) uintptr {
	*dl.Pointer[int32](count) = 1
	return d.create(0)
}

func (d *double) name(_, _, _ uintptr) uintptr {
	copy(d.arena, "card0")
	return d.create(0)
}

func (d *double) open(_, _, _ uintptr) uintptr {
	context, postRecv := d.create(0), function("recv", (*double).postRecv)
	*dl.Pointer[cContext](context) = cContext{
		pollCQ: function("poll", (*double).pollCQ), postSend: function("send", (*double).postSend), postRecv: postRecv, postSRQRecv: postRecv,
		reqNotifyCQ: function("arm", func(d *double, _, _, _ uintptr) uintptr { d.armed = true; return 0 }), asyncFD: d.eventFD(),
		numCompVectors: 3,
	}
	return context
}

func (d *double) allocPD(_, _, _ uintptr) uintptr  { return d.create(0) }
func (d *double) regMR(_, _, size uintptr) uintptr { return d.create(uint32(size)) }

func (d *double) queryDevice(_, attr, _ uintptr) uintptr {
	*dl.Pointer[cDeviceAttr](attr) = d.attr
	return 0
}

func (*double) queryPort(_, _, attr uintptr) uintptr {
	dl.Pointer[cPortAttr](attr).activeMTU = int32(verbs.MTU4096)
	return 0
}

func (d *double) createChannel(_, _, _ uintptr) uintptr {
	channel := d.create(0)
	d.bell = int(d.eventFD())
	dl.Pointer[cChannel](channel).fd = int32(d.bell)
	return channel
}

func (d *double) createCQ(entries, vector uintptr) uintptr {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.vectors = append(d.vectors, int(vector))
	if d.cqSize = int(entries); d.cqSize > int(d.attr.maxCQE) {
		return refuse(unix.EINVAL)
	}
	return d.create(powerOfTwo(uint32(entries)+1) * 64)
}

func (d *double) getCQEvent(_, _, _ uintptr) uintptr {
	_, _ = unix.Read(d.bell, make([]byte, 8))
	return 0
}

func (d *double) createSRQ(_, init, _ uintptr) uintptr {
	if d.attr.maxSRQ == 0 {
		return refuse(unix.EOPNOTSUPP)
	}
	return d.create(powerOfTwo(dl.Pointer[cSRQInitAttr](init).attr.maxWR+1) * 32)
}

func (d *double) createAH(_, attr, _ uintptr) uintptr {
	handle := d.create(0)
	d.objects[handle].remote = dl.Pointer[cAHAttr](attr).dgid
	return handle
}

func (d *double) createQP(_, attr, _ uintptr) uintptr {
	init := dl.Pointer[cQPInitAttr](attr)
	switch {
	case init.maxInline > d.maxInline || init.maxSendWR > uint32(d.attr.maxQPWR):
		return refuse(unix.EINVAL)
	case d.qps == int(d.attr.maxQP):
		return refuse(unix.ENOMEM)
	}
	handle := d.create(d.sendRing(init.maxSendWR, init.maxInline) + init.maxRecvWR*16)
	if handle != 0 {
		d.qps++
		d.nextQPN++
		d.objects[handle].qpn, dl.Pointer[cQP](handle).qpn = d.nextQPN, d.nextQPN
		if init.qpType == qpTypeUD {
			d.datagrams = d.objects[handle]
		}
	}
	return handle
}

func (d *double) modifyQP(qp, attr, mask uintptr) uintptr {
	if a := dl.Pointer[cQPAttr](attr); mask&attrAV != 0 {
		d.objects[qp].remote, d.objects[qp].remoteQPN = a.ah.dgid, a.remoteQPN
	}
	return 0
}

func bytesOf(sge uintptr, count int32) []byte {
	if count == 0 {
		return nil
	}
	s := dl.Pointer[cSGE](sge)
	return unsafe.Slice(dl.Pointer[byte](s.addr), s.length)
}

func (d *double) postRecv(queue, first, _ uintptr) uintptr {
	for q, wr := d.objects[queue], dl.Pointer[cRecvWR](first); wr != nil; wr = dl.Pointer[cRecvWR](wr.next) {
		q.recvs = append(q.recvs, recv{id: uint64(wr.id), buffer: verbs.Buffer{Data: bytesOf(wr.sge, wr.numSGE)}})
	}
	return 0
}

func (d *double) postSend(qp, first, _ uintptr) uintptr {
	for q, wr := d.objects[qp], dl.Pointer[cSendWR](first); wr != nil; wr = dl.Pointer[cSendWR](wr.next) {
		to, qpn := q.remote, q.remoteQPN
		if wr.ah != 0 {
			to, qpn = d.objects[wr.ah].remote, wr.remoteQPN
		}
		d.mu.Unlock()
		d.transmit(to, qpn, bytesOf(wr.sge, wr.numSGE))
		d.mu.Lock()
		// A failure gives every send a completion, signalled or not.
		d.complete(cWC{id: wr.id, qpn: q.qpn})
	}
	return 0
}

// receive gives the UD QP a datagram, if it has a buffer.
func (d *double) receive(from netip.Addr, qpn verbs.QPN, message []byte) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if q := d.datagrams; len(q.recvs) > 0 {
		r := q.recvs[0]
		q.recvs = q.recvs[1:]
		copy(r.buffer.Data[32:], append(from.AsSlice(), cardAddress[12:]...))
		n := copy(r.buffer.Data[verbs.GRHLen:], message)
		d.complete(cWC{id: workID(r.id), qpn: q.qpn, srcQPN: qpn, length: uint32(verbs.GRHLen + n), flags: wcHasGRH})
	}
}

func (d *double) complete(wc cWC) {
	if d.cq = append(d.cq, wc); len(d.cq) == d.cqSize+1 {
		d.t.Errorf("the completion queue of %d has overflowed", d.cqSize)
	}
	if d.armed {
		d.armed = false
		_, _ = unix.Write(d.bell, []byte{0: 1, 7: 0})
	}
}

func (d *double) pollCQ(_, limit, out uintptr) uintptr {
	n := copy(unsafe.Slice(dl.Pointer[cWC](out), limit), d.cq)
	d.cq = d.cq[n:]
	return uintptr(n)
}
