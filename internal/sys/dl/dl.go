// Package dl calls C libraries that are loaded at run time, so that the program
// builds without their headers and starts without them.
package dl

import (
	"errors"
	"math/bits"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
)

// Func is a C function whose arguments and result are integers or pointers.
type Func uintptr

// Load opens a library for good, and points each of funcs at the function of its name.
func Load(soname string, funcs map[string]*Func) error {
	if bits.UintSize != 64 {
		return errors.New("only 64-bit machines can load C libraries")
	}
	lib, err := purego.Dlopen(soname, purego.RTLD_NOW|purego.RTLD_GLOBAL)
	if err != nil {
		return err
	}
	for name, f := range funcs {
		address, err := purego.Dlsym(lib, name)
		if err != nil {
			return err
		}
		*f = Func(address)
	}
	return nil
}

// errnoLocation returns where the calling thread keeps errno. It is in the C
// library, which has been loaded by the time that any Func can be called.
var errnoLocation = sync.OnceValue(func() uintptr {
	address, err := purego.Dlsym(purego.RTLD_DEFAULT, "__errno_location")
	if err != nil {
		panic(err)
	}
	return address
})

// Call calls f, and returns its result and the errno that it left. A Go pointer
// that is converted to uintptr in the argument list stays valid for the call.
//
//go:uintptrescapes
func (f Func) Call(args ...uintptr) (uintptr, syscall.Errno) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	location, _, _ := purego.SyscallN(errnoLocation())
	errno := Pointer[int32](location)
	*errno = 0
	result, _, _ := purego.SyscallN(uintptr(f), args...)
	return result, syscall.Errno(*errno)
}

// Caller makes calls that allocate nothing and leave errno alone, for one
// goroutine. It must itself be on the heap, and pointer arguments must be to
// memory that Go does not manage.
type Caller struct{ args [3]uintptr }

// Int calls a function of up to three arguments that returns an int.
func (c *Caller) Int(f Func, a1, a2, a3 uintptr) int {
	c.args = [...]uintptr{a1, a2, a3}
	result, _, _ := purego.SyscallN(uintptr(f), c.args[:]...)
	return Int(result)
}

// Int reads a result as C's int, which leaves the top of its register undefined.
func Int(result uintptr) int { return int(int32(result)) }

// Pointer reads a result as a pointer to memory that C owns.
func Pointer[T any](result uintptr) *T { return *(**T)(unsafe.Pointer(&result)) }
