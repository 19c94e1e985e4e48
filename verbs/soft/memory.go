package soft

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/verbs"
)

var page = os.Getpagesize()

// residency says whether a buffer has pages.
type residency uint8

const (
	bare    residency = iota
	written           // since it was last discarded
	kept              // for good
)

// region is an anonymous mapping, so a page costs nothing until it is touched.
type region struct {
	device *Device
	key    uint32
	data   []byte
	// pages has the state of the buffer that begins in each page.
	pages []residency
}

// Alloc implements [verbs.Device].
func (d *Device) Alloc(size int) (verbs.Region, error) {
	data, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", size, err)
	}
	// With huge pages one small message would make 2 MiB resident. Kernels without them refuse this.
	_ = unix.Madvise(data, unix.MADV_NOHUGEPAGE)
	d.lastKey++
	for d.lastKey == 0 || d.regions[d.lastKey] != nil {
		d.lastKey++
	}
	r := &region{d, d.lastKey, data, make([]residency, size/page+1)}
	d.regions[r.key] = r
	return r, nil
}

func (r *region) Buffer() verbs.Buffer { return verbs.Buffer{Data: r.data, Key: r.key} }

func (r *region) Free() error {
	delete(r.device.regions, r.key)
	return os.NewSyscallError("munmap", unix.Munmap(r.data))
}

// resident returns where it is noted whether b has pages.
func (d *Device) resident(b verbs.Buffer) *residency {
	if r := d.regions[b.Key]; r != nil {
		offset := uintptr(unsafe.Pointer(unsafe.SliceData(b.Data))) - uintptr(unsafe.Pointer(&r.data[0]))
		if offset < uintptr(len(r.data)) {
			return &r.pages[int(offset)/page]
		}
	}
	return &d.unregistered
}

// discard gives the whole pages within b back to the kernel.
func discard(b []byte) {
	skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(b)))) & (page - 1)
	if n := (len(b) - skip) &^ (page - 1); n > 0 {
		if unix.Madvise(b[skip:][:n], unix.MADV_DONTNEED) != nil { // as it does for locked memory
			_ = unix.Madvise(b[skip:][:n], unix.MADV_DONTNEED_LOCKED) // before Linux 5.18 they stay until the region is freed
		}
	}
}

// KeepResident implements [verbs.Elastic].
func (d *Device) KeepResident(b verbs.Buffer) {
	for at := 0; at < len(b.Data); at += page {
		b.Data[at] = 0
		*d.resident(b.Slice(at, at+1)) = kept
	}
}

// The engine's own memory is in equal parts: its unicast socket, its groups' sockets, and the packets that it holds behind gaps.
const memoryParts = 3

// MaxMemory implements [verbs.Elastic].
func (*Device) MaxMemory() int64 { return memoryParts * maxHeld * heldSize }

// LimitMemory implements [verbs.Elastic]. Senders hear of a smaller socket in the credits of their next ACK.
func (d *Device) LimitMemory(bytes int64) {
	part := int(bytes / memoryParts)
	d.unheld = maxHeld - part/heldSize
	if link, ok := d.link.Link.(underlay.Buffered); ok {
		link.LimitBuffers(part)
		d.lostBurst = max(d.port.Burst-d.link.Burst(), 0)
	}
}
