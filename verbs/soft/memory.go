package soft

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/verbs"
)

var page = os.Getpagesize()

// region is an anonymous mapping, so a page costs nothing until it is touched.
type region struct {
	device *Device
	key    uint32
	data   []byte
	// resident says, for the buffer that begins in each page, whether it has been written since it was last discarded.
	resident []bool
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
	r := &region{d, d.lastKey, data, make([]bool, size/page+1)}
	d.regions[r.key] = r
	return r, nil
}

func (r *region) Buffer() verbs.Buffer { return verbs.Buffer{Data: r.data, Key: r.key} }

func (r *region) Free() error {
	delete(r.device.regions, r.key)
	return os.NewSyscallError("munmap", unix.Munmap(r.data))
}

// resident returns where it is noted whether b has pages.
func (d *Device) resident(b verbs.Buffer) *bool {
	if r := d.regions[b.Key]; r != nil {
		offset := uintptr(unsafe.Pointer(unsafe.SliceData(b.Data))) - uintptr(unsafe.Pointer(&r.data[0]))
		if offset < uintptr(len(r.data)) {
			return &r.resident[int(offset)/page]
		}
	}
	return &d.unregistered
}

// discard gives the whole pages within b back to the kernel.
func discard(b []byte) {
	skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(b)))) & (page - 1)
	if n := (len(b) - skip) &^ (page - 1); n > 0 {
		_ = unix.Madvise(b[skip:][:n], unix.MADV_DONTNEED) // at worst they stay resident
	}
}
