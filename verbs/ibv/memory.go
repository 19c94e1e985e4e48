package ibv

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/dl"
	"github.com/ipoibd/ipoibd/verbs"
)

type region struct {
	dev    *device
	mr     uintptr
	buffer verbs.Buffer
}

func (d *device) Alloc(size int) (verbs.Region, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.leave()

	data, err := mapMemory(size)
	if err != nil {
		return nil, err
	}
	d.unallocated.Add(-int64(size))
	mr, err := object(lib.regMR.Call(d.pd, addressOf(&data[0]), uintptr(size), accessLocalWrite))
	if err != nil {
		_ = unix.Munmap(data)
		err = pinError(fmt.Sprintf("registering %d bytes", size), size, err)
		d.unallocated.Add(int64(size))
		return nil, err
	}
	r := &region{dev: d, mr: mr, buffer: verbs.Buffer{Data: data, Key: dl.Pointer[cMR](mr).lkey}}
	d.regions.put(mr, r)
	return r, nil
}

func (r *region) Buffer() verbs.Buffer { return r.buffer }

func (r *region) Free() error {
	if r.dev.enter() != nil {
		return nil // closing the device has freed it
	}
	defer r.dev.leave()
	registered := r.dev.regions.remove(r.mr, r)
	if !registered {
		return nil
	}
	return r.release()
}

func (r *region) release() error {
	if err := destroy(lib.deregMR, "a memory region", r.mr); err != nil {
		return err
	}
	r.dev.unallocated.Add(int64(len(r.buffer.Data)))
	return os.NewSyscallError("munmap", unix.Munmap(r.buffer.Data))
}

// mapMemory returns pages that the collector neither moves nor frees, and that
// a child process does not share: a copy on write would part them from the card.
func mapMemory(size int) ([]byte, error) {
	data, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("mapping %d bytes: %w", size, err)
	}
	if err := unix.Madvise(data, unix.MADV_DONTFORK); err != nil {
		return nil, errors.Join(os.NewSyscallError("madvise", err), unix.Munmap(data))
	}
	return data, nil
}
