package dl

import (
	"strings"
	"syscall"
	"testing"
)

const libc = "libc.so.6"

func TestLoadNamesWhatIsMissing(t *testing.T) {
	if err := Load("libabsent.so.1", nil); err == nil || !strings.Contains(err.Error(), "libabsent.so.1") {
		t.Errorf("a missing library gives %v", err)
	}
	if err := Load(libc, map[string]*Func{"absent": new(Func)}); err == nil || !strings.Contains(err.Error(), "absent") {
		t.Errorf("a missing function gives %v", err)
	}
}

func TestCall(t *testing.T) {
	var closeFD, abs Func
	if err := Load(libc, map[string]*Func{"close": &closeFD, "abs": &abs}); err != nil {
		t.Fatal(err)
	}
	minusOne := ^uintptr(0)
	if result, errno := closeFD.Call(minusOne); Int(result) != -1 || errno != syscall.EBADF {
		t.Errorf("close(-1) = %d, %v", Int(result), errno)
	}
	if result, errno := abs.Call(minusOne); Int(result) != 1 || errno != 0 {
		t.Errorf("abs(-1) = %d, %v", Int(result), errno)
	}

	caller := new(Caller)
	allocs := testing.AllocsPerRun(1000, func() {
		if got := caller.Int(abs, minusOne, 0, 0); got != 1 {
			t.Fatalf("abs(-1) = %d", got)
		}
	})
	if allocs != 0 {
		t.Errorf("a Caller allocates %v times a call", allocs)
	}
}
