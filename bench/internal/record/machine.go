package record

import (
	"runtime"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/verbs"
)

// Machine is where one end of a sweep ran.
type Machine struct {
	Provider verbs.Provider `json:"provider"`
	Device   string         `json:"device"`
	// Emulated says that software did a card's work: the embedded engine, or Linux's rxe.
	Emulated bool   `json:"emulated"`
	Kernel   string `json:"kernel"`
	CPU      string `json:"cpu"`
	Cores    int    `json:"cores"`
}

// ThisMachine describes the machine that it is called on.
func ThisMachine(provider verbs.Provider, device string, emulated bool) Machine {
	var name unix.Utsname
	_ = unix.Uname(&name) // it fails only on a bad pointer
	m := Machine{
		Provider: provider, Device: device, Emulated: emulated,
		Kernel: unix.ByteSliceToString(name.Release[:]), CPU: runtime.GOARCH, Cores: runtime.NumCPU(),
	}
	if proc, err := procfs.NewDefaultFS(); err == nil {
		if cpus, _ := proc.CPUInfo(); len(cpus) > 0 && cpus[0].ModelName != "" {
			m.CPU = cpus[0].ModelName
		}
	}
	return m
}
