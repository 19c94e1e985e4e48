package memory

import (
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// LockLimit returns how many bytes the process may lock or pin, or [unix.RLIM_INFINITY].
func LockLimit() uint64 {
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	if !exemptFromLockLimit() {
		_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // it fails only on a bad argument
	}
	return limit.Cur
}

// exemptFromLockLimit reports whether the process has CAP_IPC_LOCK, which counts only in the first user namespace.
func exemptFromLockLimit() bool {
	const firstUserNamespace = 0xeffffffd // its inode, which Linux fixes
	var ns unix.Stat_t
	if unix.Stat("/proc/self/ns/user", &ns) == nil && ns.Ino != firstUserNamespace {
		return false
	}
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}

// CheckLock returns why this process cannot lock its memory, or nil. No limit will do,
// since Linux counts address space against it, and Go cannot outlive a refusal to map more.
func CheckLock() error {
	if LockLimit() != unix.RLIM_INFINITY {
		return errors.New("its pages may be evicted: set ulimit -l unlimited or LimitMEMLOCK=infinity, or grant CAP_IPC_LOCK")
	}
	return nil
}

// Program is the code and constants of a process whose memory is locked.
type Program struct {
	unneeded  []string
	loaded    bool
	code      procfs.ProcMap // as it was before loadCode split it
	libraries int64          // their size, when it was last loaded
}

// Lock keeps the heap, the stacks and the pools in memory, each page from when it is first used.
//
// The program's own pages follow when the result has been given to [NewBudget], and there is room. Those are loaded whether they have
// been used or not, since what replaces a connection may not have run yet. Functions whose names begin with one of unneeded are left out.
func Lock(unneeded ...string) (*Program, error) {
	if err := CheckLock(); err != nil {
		return nil, err
	}
	if err := unix.Mlockall(unix.MCL_CURRENT | unix.MCL_FUTURE | unix.MCL_ONFAULT); err != nil {
		return nil, fmt.Errorf("its pages may be evicted: let it call mlockall: %w", err)
	}
	for _, m := range programMaps() {
		call(unix.SYS_MUNLOCK, m.StartAddr, m.EndAddr, 0)
	}
	return &Program{unneeded: unneeded}, nil
}

// programMaps returns the mappings of the executable and its libraries.
func programMaps() []*procfs.ProcMap {
	self, err := procfs.Self()
	if err != nil {
		return nil
	}
	maps, _ := self.ProcMaps()
	return slices.DeleteFunc(maps, func(m *procfs.ProcMap) bool { return m.Inode == 0 || !m.Perms.Private || !m.Perms.Read })
}

// call makes a system call on a range of addresses. A failure leaves the pages as they were, which is all that could be done about it.
func call(number, start, end, flags uintptr) {
	if start < end {
		_, _, _ = unix.Syscall(number, start, end-start, flags)
	}
}

// ProgramSpare is the spare memory from which the program is locked. It takes about 30 MiB, and with less the host needs those more.
const ProgramSpare int64 = 64 << 20

// load locks the program once there is room, and the libraries that it has opened since.
func (p *Program) load(libraries int64, spare int64) {
	if p.loaded && libraries == p.libraries || spare < ProgramSpare {
		return
	}
	const onFault = 1 // MLOCK_ONFAULT
	for _, m := range programMaps() {
		if here := reflect.ValueOf(Lock).Pointer(); !p.loaded && m.StartAddr <= here && here < m.EndAddr {
			p.code = *m
			p.loadCode(m)
		}
		switch {
		case m.Perms.Write: // of which a plain mlock would make a copy
			call(unix.SYS_MLOCK2, m.StartAddr, m.EndAddr, onFault)
			call(unix.SYS_MADVISE, m.StartAddr, m.EndAddr, unix.MADV_POPULATE_READ)
		case m.StartAddr < p.code.StartAddr || m.StartAddr >= p.code.EndAddr:
			call(unix.SYS_MLOCK, m.StartAddr, m.EndAddr, 0)
		}
	}
	p.libraries, p.loaded = libraries, true
}

// loadCode goes through the functions from the last to the first, and loads each run of those that are needed.
func (p *Program) loadCode(m *procfs.ProcMap) {
	const alignment = 16
	runEnd := m.EndAddr
	for end := m.EndAddr; end > m.StartAddr; {
		f := runtime.FuncForPC(end - 1)
		if f == nil { // not Go's
			end -= alignment
			continue
		}
		name := runtime.FuncForPC(f.Entry()).Name() // f itself may be one that was inlined
		if slices.ContainsFunc(p.unneeded, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
			call(unix.SYS_MLOCK, end, runEnd, 0)
			runEnd = f.Entry()
		}
		end = f.Entry()
	}
	call(unix.SYS_MLOCK, m.StartAddr, runEnd, 0)
}

// ShunHugePages keeps a byte that is touched from taking 2 MiB, which would double an idle daemon. It passes on at exec.
func ShunHugePages() {
	_ = unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0) // it fails only on a bad argument
}
