package tuntap

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

const maxPins = 16384

// Pin sends all frames for mac to queue 0, or ends that. With one queue it does nothing.
func (d *Device) Pin(mac packet.MAC, pinned bool) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.pins == nil:
	case pinned:
		err = d.pins.Put(mac[:], byte(0))
	default:
		err = d.pins.Delete(mac[:])
	}
	if err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return fmt.Errorf("pin %v to one queue, as one of at most %d: %w", mac, maxPins, err)
	}
	return nil
}

// steer gives the device a program for n queues, with no pins.
func (d *Device) steer(n int) error {
	program, pins, err := loadSteering(n)
	if errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("%w: %w: give ipoibd CAP_BPF outside any user namespace, and before Linux 5.11 `ulimit -l unlimited`", ErrNoSteering, os.ErrPermission)
	}
	if err != nil {
		return fmt.Errorf("%w: %w: use a kernel built with CONFIG_BPF_SYSCALL", ErrNoSteering, err)
	}
	defer func() { _ = program.Close() }() // the device keeps it
	return d.setSteering(program.FD(), pins)
}

// setSteering replaces the device's program, with none if that is -1.
func (d *Device) setSteering(program int, pins *ebpf.Map) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	_ = d.pins.Close()
	d.pins = pins
	return os.NewSyscallError("TUNSETSTEERINGEBPF", unix.IoctlSetPointerInt(d.fd, unix.TUNSETSTEERINGEBPF, program))
}

// loadSteering loads a program that returns a frame's queue, of n. It must agree with [packet.IP.FlowHash].
//
// It sees TCP before the kernel has segmented it. Past 64 KiB, such a packet has 0 for its IP
// length and, over IPv6, may have a jumbo payload option that its segments will not.
func loadSteering(n int) (*ebpf.Program, *ebpf.Map, error) {
	pins, err := ebpf.NewMap(&ebpf.MapSpec{Name: "ipoibd_pins", Type: ebpf.Hash, KeySize: 6, ValueSize: 1, MaxEntries: maxPins, Flags: unix.BPF_F_NO_PREALLOC})
	if err != nil {
		return nil, nil, err
	}
	// LoadAbs and LoadInd read skb's big-endian bytes into R0. Past its end, they end the program with 0.
	const skb, sum, headerLen = asm.R6, asm.R7, asm.R8
	const ip, vlanPresent, key = packet.EthernetLen, 20, -8 // offsets in the frame, struct __sk_buff and the stack
	const jumboLen = 8
	multiplier := packet.FlowMultiplier // as a constant it would overflow an int64
	sumWords := func(from, to int32) (code asm.Instructions) {
		for ; from < to; from += 4 {
			code = append(code, asm.LoadAbs(from, asm.Word), asm.Add.Reg(sum, asm.R0))
		}
		return code
	}
	code := slices.Concat(asm.Instructions{
		asm.Mov.Reg(skb, asm.R1), asm.Mov.Imm(sum, 0),
		asm.LoadMem(asm.R0, skb, vlanPresent, asm.Word), asm.JNE.Imm(asm.R0, 0, "queue 0"), // the tag is not yet in the frame
		asm.LoadAbs(0, asm.Byte), asm.JSet.Imm(asm.R0, 1, "queue 0"), // multicast
		asm.StoreMem(asm.RFP, key, sum, asm.DWord), // without CAP_PERFMON, the verifier wants the key written first
		asm.Mov.Reg(asm.R1, skb), asm.Mov.Imm(asm.R2, 0), asm.Mov.Reg(asm.R3, asm.RFP), asm.Add.Imm(asm.R3, key), asm.Mov.Imm(asm.R4, 6),
		asm.FnSkbLoadBytes.Call(), // the destination MAC
		asm.LoadMapPtr(asm.R1, pins.FD()), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, key),
		asm.FnMapLookupElem.Call(), asm.JNE.Imm(asm.R0, 0, "queue 0"),
		asm.LoadAbs(12, asm.Half), asm.JEq.Imm(asm.R0, int32(packet.IPv6), "IPv6"), asm.JNE.Imm(asm.R0, int32(packet.IPv4), "queue 0"),
	}, sumWords(ip+12, ip+20), asm.Instructions{
		asm.LoadAbs(ip+6, asm.Half), asm.JSet.Imm(asm.R0, 0x3fff, "hash"), // a fragment
		asm.LoadAbs(ip, asm.Byte), asm.And.Imm(asm.R0, 0xf), asm.Mul.Imm(asm.R0, 4), asm.Mov.Reg(headerLen, asm.R0),
		asm.LoadAbs(ip+9, asm.Byte), asm.Ja.Label("protocol"),

		asm.Mov.Imm(headerLen, packet.IPv6HeaderLen).WithSymbol("IPv6"),
	}, sumWords(ip+8, ip+40), asm.Instructions{
		asm.LoadAbs(ip+4, asm.Word), asm.JGT.Imm(asm.R0, 0xff, "next header"), // no length, and hop-by-hop options
		asm.Add.Imm(headerLen, jumboLen), asm.LoadAbs(ip+packet.IPv6HeaderLen, asm.Byte), asm.Ja.Label("protocol"),
		asm.LoadAbs(ip+6, asm.Byte).WithSymbol("next header"),

		asm.JEq.Imm(asm.R0, int32(packet.TCP), "ports").WithSymbol("protocol"), asm.JNE.Imm(asm.R0, int32(packet.UDP), "hash"),
		asm.LoadInd(asm.R0, headerLen, ip, asm.Half).WithSymbol("ports"), asm.Add.Reg(sum, asm.R0),
		asm.LoadInd(asm.R0, headerLen, ip+2, asm.Half), asm.Add.Reg(sum, asm.R0),

		asm.LoadImm(asm.R0, int64(multiplier), asm.DWord).WithSymbol("hash"),
		asm.Mul.Reg(asm.R0, sum), asm.RSh.Imm(asm.R0, 32), asm.Mod.Imm(asm.R0, int32(n)), asm.Return(),

		asm.Mov.Imm(asm.R0, 0).WithSymbol("queue 0"), asm.Return(),
	})
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "ipoibd_steer", Type: ebpf.SocketFilter, Instructions: code})
	if err != nil {
		_ = pins.Close()
		return nil, nil, err
	}
	return program, pins, nil
}
