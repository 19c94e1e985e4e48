package tuntap

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/test/need"
)

var pinnedMAC = packet.MAC{2, 0, 0, 0, 1, 2}

// wantQueue returns the queue of a frame, or false for IP that is malformed or too short for ports, which any queue may get.
func wantQueue(frame []byte, n int, pins ...packet.MAC) (int, bool) {
	if len(frame) < packet.EthernetLen {
		return 0, true
	}
	var e packet.Ethernet
	e.Decode((*[packet.EthernetLen]byte)(frame))
	if e.Dst.IsMulticast() || slices.Contains(pins, e.Dst) || e.Type != packet.IPv4 && e.Type != packet.IPv6 {
		return 0, true
	}
	p, err := packet.ParseIP(e.Type, frame[packet.EthernetLen:])
	const portsLen = 4
	if err != nil || p.Is4() && len(p) < int(p[0]&0xf)*4+portsLen || !p.Is4() && len(p) < packet.IPv6HeaderLen+portsLen {
		return 0, false
	}
	return int(p.FlowHash() % uint32(n)), true
}

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// randomFrame returns a frame that is most often sound IP, and may have padding or be cut short.
func randomFrame(r *rand.Rand) []byte {
	e := packet.Ethernet{Dst: peerMAC, Src: hostMAC, Type: oneOf(r, packet.IPv4, packet.IPv6)}
	header, payload := packet.IPv6HeaderLen, oneOf(r, r.IntN(6), r.IntN(1400))
	if e.Type == packet.IPv4 {
		header = oneOf(r, 20, 20+4*r.IntN(11))
	}
	frame := make([]byte, packet.EthernetLen+header+payload+oneOf(r, 0, 8))
	for i := range frame {
		frame[i] = byte(r.Uint32())
	}
	p, protocol := frame[packet.EthernetLen:], oneOf[byte](r, 6, 6, 6, 17, 17, 1, 58, 0, 44, 60, 132)
	if e.Type == packet.IPv4 {
		p[0], p[9] = 0x40|byte(header/4), protocol
		binary.BigEndian.PutUint16(p[2:], uint16(header+payload))
		binary.BigEndian.PutUint16(p[6:], oneOf[uint16](r, 0, 0, 0x4000, 0x4000, 0x8000, 0x2000, 1<<r.IntN(13)))
	} else {
		p[0], p[6] = 0x60, protocol
		binary.BigEndian.PutUint16(p[4:], uint16(payload))
	}
	switch r.IntN(16) {
	case 0:
		e.Dst = oneOf(r, packet.Broadcast, packet.MulticastMAC(host6.Next()), packet.MAC{1, 0, 0x5e, 0, 0, 1})
	case 1:
		e.Dst = pinnedMAC
	case 2:
		e.Type = oneOf(r, packet.ARP, packet.InBandCM)
	case 3:
		frame = frame[:packet.EthernetLen+r.IntN(header+1)]
	case 4:
		p[r.IntN(8)] = byte(r.Uint32())
	}
	e.Encode((*[packet.EthernetLen]byte)(frame))
	return frame
}

func setQueues(t *testing.T, d *Device, n int) []*Queue {
	t.Helper()
	queues, err := d.SetQueues(n)
	must(t, err)
	if len(queues) != n {
		t.Fatalf("got %d queues, want %d", len(queues), n)
	}
	return queues
}

// nextFrame waits for a frame on any queue.
func nextFrame(t *testing.T, queues []*Queue) (queue int, h Header, frame []byte) {
	t.Helper()
	frame = make([]byte, packet.EthernetLen+maxMTU)
	for deadline := time.Now().Add(20 * time.Second); time.Now().Before(deadline); {
		var fds []unix.PollFd
		for i, q := range queues {
			n, err := q.Read(&h, frame[packet.EthernetLen:])
			if !errors.Is(err, ErrEmpty) {
				must(t, err)
				h.Encode((*[packet.EthernetLen]byte)(frame))
				return i, h, frame[:packet.EthernetLen+n]
			}
			fds = append(fds, unix.PollFd{Fd: int32(q.FD()), Events: unix.POLLIN})
		}
		must(t, poll.Wait(fds, deadline))
	}
	t.Fatal("no frame came")
	return
}

// checkSteering has h send random frames through tap0, and checks the queue of each.
func checkSteering(t *testing.T, h *host.Host, queues []*Queue, frames int, pins ...packet.MAC) {
	t.Helper()
	link, err := h.Netlink().LinkByName("tap0")
	must(t, err)
	var fd int
	must(t, h.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		return err
	}))
	defer func() { _ = unix.Close(fd) }()
	r, used := rand.New(rand.NewPCG(1, uint64(len(queues)))), map[int]bool{}
	for range frames {
		sent := randomFrame(r)
		must(t, unix.Sendto(fd, sent, 0, &unix.SockaddrLinklayer{Ifindex: link.Attrs().Index}))
		for frame := []byte(nil); !slices.Equal(frame, sent); { // the host has frames of its own
			var got int
			got, _, frame = nextFrame(t, queues)
			if want, ok := wantQueue(frame, len(queues), pins...); ok && got != want {
				t.Fatalf("queue %d of %d, want %d: %x", got, len(queues), want, frame)
			}
			used[got] = true
		}
	}
	if len(used) != len(queues) {
		t.Errorf("%d of %d queues had a frame", len(used), len(queues))
	}
}

func TestSteeringFollowsTheHashAndPins(t *testing.T) {
	h := newHost(t)
	d := open(t, h, config())
	for _, n := range []int{2, 16, 4, 1, 8} {
		queues := setQueues(t, d, n)
		checkSteering(t, h, queues, 1000) // the last round's pin is gone
		must(t, d.Pin(pinnedMAC, true))
		must(t, d.Pin(peerMAC, true))
		must(t, d.Pin(peerMAC, false))
		must(t, d.Pin(peerMAC, false))
		checkSteering(t, h, queues, 1000, pinnedMAC)
	}
}

func TestSteeringOutlastsDownAndAMove(t *testing.T) {
	h, other := newHost(t), newHost(t)
	d := open(t, h, config())
	queues := setQueues(t, d, 4)
	must(t, d.Pin(pinnedMAC, true))
	ip(t, h, "link set tap0 down")
	ip(t, h, "link set tap0 up")
	checkSteering(t, h, queues, 300, pinnedMAC)
	move(t, "tap0", h, other)
	ip(t, other, "link set tap0 up")
	checkSteering(t, other, queues, 300, pinnedMAC)
	checkSteering(t, other, setQueues(t, d, 8), 300)
}

// The host's own TCP, in frames that are still to be segmented, with their payload outside the skb's head.
func TestSteeringOfLargeFrames(t *testing.T) {
	a, b := newHost(t), newHost(t)
	near, far := config(), config()
	near.MTU, far.MTU, far.MAC = 1500, 1500, peerMAC
	far.Addrs = []netip.Prefix{netip.PrefixFrom(peer4, 24), netip.PrefixFrom(peer6, 64)}
	da, db := open(t, a, near), open(t, b, far)
	for _, d := range []*Device{da, db} {
		_, err := d.SetOffload(true)
		must(t, err)
	}
	const n = 4
	queues := append(setQueues(t, da, n), setQueues(t, db, n)...)
	var l net.Listener
	must(t, b.Do(func() (err error) { l, err = net.Listen("tcp", ":5201"); return err }))
	defer func() { _ = l.Close() }()

	for i := range uint16(16) {
		client := netip.AddrPortFrom(near.Addrs[i%2].Addr(), 40000+i)
		server := netip.AddrPortFrom(far.Addrs[i%2].Addr(), 5201)
		go func() {
			_ = a.Do(func() error {
				conn, err := (&net.Dialer{}).DialTCP(t.Context(), "tcp", client, server)
				if err != nil {
					return err
				}
				_, _ = conn.Write(make([]byte, 8000))
				return conn.Close()
			})
		}()
		for seen, deadline := false, time.Now().Add(time.Minute); !seen; {
			got, header, frame := nextFrame(t, queues)
			if want, _ := wantQueue(frame, n); got%n != want {
				t.Fatalf("queue %d, want %d: %x", got%n, want, frame)
			}
			p := packet.IP(frame[packet.EthernetLen:])
			must(t, queues[(got+n)%(2*n)].Write(&header, p))
			seen = header.Virtio.GSOSize != 0 && p.FlowHash() == packet.FlowHash(server, client)
			if time.Now().After(deadline) {
				t.Fatalf("no large frame had the hash of the socket at %v", client)
			}
		}
	}
}

func TestPinsAreBounded(t *testing.T) {
	h := newHost(t)
	d := open(t, h, config())
	queues := setQueues(t, d, 2)
	must(t, d.Pin(pinnedMAC, true))
	for i := range maxPins - 1 {
		must(t, d.Pin(packet.MAC{6, 0, 0, 0, byte(i >> 8), byte(i)}, true))
	}
	must(t, d.Pin(pinnedMAC, true))
	if err := d.Pin(peerMAC, true); !errors.Is(err, unix.E2BIG) {
		t.Errorf("one pin too many: %v", err)
	}
	checkSteering(t, h, queues, 300, pinnedMAC)
}

func TestSteeringLeavesAKeptDevice(t *testing.T) {
	h, c := newHost(t), config()
	c.Keep = true
	// The program is all that holds its pins, once the daemon is gone.
	start := func() (*Device, ebpf.MapID) {
		d := open(t, h, c)
		checkSteering(t, h, setQueues(t, d, 4), 300)
		must(t, d.Pin(pinnedMAC, true))
		info, err := d.pins.Info()
		must(t, err)
		id, _ := info.ID()
		return d, id
	}
	kill := func(d *Device) {
		must(t, d.pins.Close())
		d.pins = nil
		must(t, d.Close())
	}
	wantFreed := func(id ebpf.MapID, after string) {
		for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(10 * time.Millisecond) {
			if next, _ := ebpf.MapGetNextID(id - 1); next != id {
				return
			}
			if time.Now().After(deadline) {
				t.Fatalf("the program outlived %s", after)
			}
		}
	}
	d, first := start()
	kill(d)
	d, second := start()
	wantFreed(first, "the next start")
	must(t, d.Close())
	wantFreed(second, "Close")
	d, third := start()
	kill(d)
	checkSteering(t, h, setQueues(t, open(t, h, c), 1), 100)
	wantFreed(third, "a start with one queue")
}

// setQueuesWith calls SetQueues on a thread that has only these capabilities.
func setQueuesWith(t *testing.T, h *host.Host, n int, capabilities ...int) (d *Device, queues []*Queue, failure error) {
	t.Helper()
	must(t, h.Do(func() (err error) {
		var sets [2]unix.CapUserData
		for _, c := range capabilities {
			sets[c/32].Effective |= 1 << (c % 32)
			sets[c/32].Permitted |= 1 << (c % 32)
		}
		if err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
			return err
		}
		if d, err = Open(config()); err == nil {
			t.Cleanup(func() { _ = d.Close() })
			queues, failure = d.SetQueues(n)
		}
		return err
	}))
	return d, queues, failure
}

func TestSteeringNeedsOnlyCAPBPF(t *testing.T) {
	h := newHost(t)
	_, queues, err := setQueuesWith(t, h, 4, unix.CAP_NET_ADMIN, unix.CAP_BPF)
	must(t, err)
	checkSteering(t, h, queues, 300)
}

func TestOneQueueWhenMoreCannotBeHad(t *testing.T) {
	check := func(t *testing.T, h *host.Host, d *Device, err, want error, cure string) {
		if !errors.Is(err, want) || !strings.Contains(err.Error(), cure) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, want one line with %q and %q", err, want, cure)
		}
		checkSteering(t, h, setQueues(t, d, 1), 100)
	}
	t.Run("single queue", func(t *testing.T) {
		h := newHost(t)
		ip(t, h, "tuntap add tap0 mode tap")
		d := open(t, h, config())
		_, err := d.SetQueues(2)
		check(t, h, d, err, ErrSingleQueue, "multi_queue")
	})
	t.Run("no eBPF", func(t *testing.T) {
		h := newHost(t)
		d, _, err := setQueuesWith(t, h, 2, unix.CAP_NET_ADMIN)
		if disabled, _ := os.ReadFile("/proc/sys/kernel/unprivileged_bpf_disabled"); string(disabled) == "0\n" {
			must(t, err) // this kernel lets anyone load such a program
			return
		}
		check(t, h, d, err, ErrNoSteering, "CAP_BPF")
	})
}

func FuzzSteering(f *testing.F) {
	need.Root(f)
	const n = 1 << 30 // shows nearly all of the hash
	program, pins, err := loadSteering(n)
	must(f, err)
	f.Cleanup(func() { _, _ = program.Close(), pins.Close() })
	must(f, pins.Put(pinnedMAC[:], byte(0)))
	r := rand.New(rand.NewPCG(1, 1))
	for range 200 {
		f.Add(randomFrame(r))
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		frame = frame[:min(len(frame), 2000)] // a test run takes less than a page
		// A test run strips an Ethernet header, which the TAP does not.
		got, err := program.Run(&ebpf.RunOptions{Data: append(make([]byte, packet.EthernetLen), frame...)})
		must(t, err)
		if want, ok := wantQueue(frame, n, pinnedMAC); ok && int(got) != want {
			t.Errorf("got %#x, want %#x", got, want)
		}
	})
}

// TCP joins segments into packets of over 64 KiB, and the kernel steers those before it cuts them up again.
func TestSteeringOfPacketsPast64KiB(t *testing.T) {
	need.Root(t)
	const queues = 16
	program, pins, err := loadSteering(queues)
	must(t, err)
	defer func() { _, _ = program.Close(), pins.Close() }()
	for port := range uint16(64) {
		ports := binary.BigEndian.AppendUint32(nil, uint32(port)<<16|5201)
		v4 := slices.Concat([]byte{0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, 6, 0, 0}, host4.AsSlice(), host4.Next().AsSlice(), ports)
		v6 := slices.Concat([]byte{0x60, 0, 0, 0, 0, 0, 6, 64}, host6.AsSlice(), host6.Next().AsSlice(), ports)
		jumbo := slices.Concat(v6[:6], []byte{0}, v6[7:40], []byte{6, 0, 0xc2, 4, 0, 2, 0, 0}, ports)
		for _, ip := range [][]byte{v4, v6, jumbo} {
			e, src := packet.Ethernet{Dst: peerMAC, Type: packet.IPv6}, host6
			if ip[0] == 0x45 {
				e.Type, src = packet.IPv4, host4
			}
			var header [packet.EthernetLen]byte
			e.Encode(&header)
			// A test run takes off one Ethernet header.
			got, _, err := program.Test(slices.Concat(header[:], header[:], ip, make([]byte, 64)))
			must(t, err)
			if want := packet.FlowHash(netip.AddrPortFrom(src, port), netip.AddrPortFrom(src.Next(), 5201)) % queues; got != want {
				t.Fatalf("queue %d, want %d: %x", got, want, ip)
			}
		}
	}
}
