package ibv

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/sys/dl"
	"github.com/ipoibd/ipoibd/verbs"
)

// lib holds the functions that libibverbs exports. Those that post and poll are
// not among them: each open device has its own, in cContext.
var lib struct {
	getDeviceList, freeDeviceList, getDeviceName dl.Func
	openDevice, closeDevice                      dl.Func
	queryDevice, queryPort                       dl.Func
	getAsyncEvent, ackAsyncEvent                 dl.Func
	allocPD, deallocPD                           dl.Func
	regMR, deregMR                               dl.Func
	createChannel, destroyChannel                dl.Func
	createCQ, destroyCQ, getCQEvent, ackCQEvents dl.Func
	createSRQ, modifySRQ, destroySRQ             dl.Func
	createQP, queryQP, modifyQP, destroyQP       dl.Func
	createAH, destroyAH                          dl.Func
	attachMcast, detachMcast                     dl.Func
}

var load = sync.OnceValue(func() error {
	err := dl.Load("libibverbs.so.1", map[string]*dl.Func{
		"ibv_get_device_list":      &lib.getDeviceList,
		"ibv_free_device_list":     &lib.freeDeviceList,
		"ibv_get_device_name":      &lib.getDeviceName,
		"ibv_open_device":          &lib.openDevice,
		"ibv_close_device":         &lib.closeDevice,
		"ibv_query_device":         &lib.queryDevice,
		"ibv_query_port":           &lib.queryPort,
		"ibv_get_async_event":      &lib.getAsyncEvent,
		"ibv_ack_async_event":      &lib.ackAsyncEvent,
		"ibv_alloc_pd":             &lib.allocPD,
		"ibv_dealloc_pd":           &lib.deallocPD,
		"ibv_reg_mr":               &lib.regMR,
		"ibv_dereg_mr":             &lib.deregMR,
		"ibv_create_comp_channel":  &lib.createChannel,
		"ibv_destroy_comp_channel": &lib.destroyChannel,
		"ibv_create_cq":            &lib.createCQ,
		"ibv_destroy_cq":           &lib.destroyCQ,
		"ibv_get_cq_event":         &lib.getCQEvent,
		"ibv_ack_cq_events":        &lib.ackCQEvents,
		"ibv_create_srq":           &lib.createSRQ,
		"ibv_modify_srq":           &lib.modifySRQ,
		"ibv_destroy_srq":          &lib.destroySRQ,
		"ibv_create_qp":            &lib.createQP,
		"ibv_query_qp":             &lib.queryQP,
		"ibv_modify_qp":            &lib.modifyQP,
		"ibv_destroy_qp":           &lib.destroyQP,
		"ibv_create_ah":            &lib.createAH,
		"ibv_destroy_ah":           &lib.destroyAH,
		"ibv_attach_mcast":         &lib.attachMcast,
		"ibv_detach_mcast":         &lib.detachMcast,
	})
	if err != nil {
		return fmt.Errorf("cannot load libibverbs (%w): install libibverbs1 and ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora, RHEL)", err)
	}
	return nil
})

// CheckLibrary returns why libibverbs cannot be loaded, with the cure, or nil.
func CheckLibrary() error { return load() }

// object reads the outcome of a call that returns a pointer.
func object(r uintptr, errno syscall.Errno) (uintptr, error) {
	if r == 0 {
		return 0, cmp.Or(errno, syscall.EIO)
	}
	return r, nil
}

// status reads the outcome of a call that returns 0, or else an error number,
// or with some drivers a negative number and errno.
func status(r uintptr, errno syscall.Errno) error {
	switch n := dl.Int(r); {
	case n == 0:
		return nil
	case n > 0:
		return syscall.Errno(n)
	default:
		return cmp.Or(errno, syscall.Errno(-n))
	}
}

// destroy releases an object of the library's, if there is one. EIO is no
// failure: it means that the card was removed, and the object with it.
func destroy(f dl.Func, what string, handle uintptr) error {
	if handle == 0 {
		return nil
	}
	if err := status(f.Call(handle)); err != nil && !errors.Is(err, syscall.EIO) {
		return fmt.Errorf("releasing %s: %w", what, err)
	}
	return nil
}

// addressOf returns the address of memory that Go does not manage.
func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// openContext opens the device that p is a port of.
func openContext(p PortInfo) (uintptr, error) {
	if err := load(); err != nil {
		return 0, err
	}
	if err := p.Verbs.Err; err != nil {
		return 0, err
	}
	var count int32
	list, err := object(lib.getDeviceList.Call(uintptr(unsafe.Pointer(&count))))
	if err != nil {
		return 0, fmt.Errorf("libibverbs cannot list devices: %w", err)
	}
	defer func() { _, _ = lib.freeDeviceList.Call(list) }()

	for _, dev := range unsafe.Slice(dl.Pointer[uintptr](list), count) {
		if name, _ := lib.getDeviceName.Call(dev); unix.BytePtrToString(dl.Pointer[byte](name)) != p.Device {
			continue
		}
		context, err := object(lib.openDevice.Call(dev))
		if err != nil {
			return 0, fmt.Errorf("cannot open %s: %w", p.Device, err)
		}
		return context, nil
	}
	return 0, fmt.Errorf("libibverbs has no driver for %s: install ibverbs-providers (Debian, Ubuntu), or the vendor's", p.Device)
}

// queryMTU returns a port's active MTU, which sysfs does not show.
func queryMTU(context uintptr, port int) (verbs.MTU, error) {
	attr, err := queryPort(context, port)
	return mtuOf(attr.activeMTU), err
}

func queryPort(context uintptr, port int) (cPortAttr, error) {
	var attr cPortAttr
	if err := status(lib.queryPort.Call(context, uintptr(port), uintptr(unsafe.Pointer(&attr)))); err != nil {
		return cPortAttr{}, fmt.Errorf("ibv_query_port: %w", err)
	}
	return attr, nil
}

func mtuOf(code int32) verbs.MTU { return verbs.MTU(min(code, int32(verbs.MTU4096))) }
