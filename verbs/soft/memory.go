package soft

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/verbs"
)

// region is an anonymous mapping, so a page costs nothing until it is touched.
type region struct {
	device *Device
	data   []byte
}

// Alloc implements [verbs.Device].
func (d *Device) Alloc(size int) (verbs.Region, error) {
	data, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", size, err)
	}
	// With huge pages one small message would make 2 MiB resident. Kernels without them refuse this.
	_ = unix.Madvise(data, unix.MADV_NOHUGEPAGE)
	r := &region{d, data}
	d.regions[r] = struct{}{}
	return r, nil
}

func (r *region) Buffer() verbs.Buffer { return verbs.Buffer{Data: r.data} }

func (r *region) Free() error {
	delete(r.device.regions, r)
	return os.NewSyscallError("munmap", unix.Munmap(r.data))
}

// discard gives the whole pages within b back to the kernel.
func discard(b []byte) {
	page := os.Getpagesize()
	skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(b)))) & (page - 1)
	if n := (len(b) - skip) &^ (page - 1); n > 0 {
		_ = unix.Madvise(b[skip:][:n], unix.MADV_DONTNEED) // at worst they stay resident
	}
}
