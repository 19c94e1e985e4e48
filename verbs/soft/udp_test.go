package soft

import (
	"net/netip"
	"os"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/test/conformance"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/test/netsim"
	"github.com/ipoibd/ipoibd/verbs"
)

// openPair starts engines on two hosts that a veth joins.
func openPair(t *testing.T, prefixA, prefixB string, noOffload bool) (a, b *Device) {
	need.Root(t)
	pair := must(host.NewPair(9000, []netip.Prefix{netip.MustParsePrefix(prefixA)}, []netip.Prefix{netip.MustParsePrefix(prefixB)}))
	t.Cleanup(pair.Close)
	c := Config{Device: host.Device, NoOffload: noOffload}
	check(pair.A.Do(func() (err error) { a, err = Open(c); return err }))
	check(pair.B.Do(func() (err error) { b, err = Open(c); return err }))
	return a, b
}

func TestConformance(t *testing.T) {
	for name, open := range map[string]func(*testing.T) (a, b verbs.Device){
		"simulated": func(*testing.T) (a, b verbs.Device) {
			n := netsim.New(0)
			return must(New(n.Attach(addrA, 9000), nil, 1)), must(New(n.Attach(addrB, 9000), nil, 2))
		},
		"ipv4":       func(t *testing.T) (a, b verbs.Device) { return openPair(t, "192.0.2.1/24", "192.0.2.2/24", false) },
		"ipv6":       func(t *testing.T) (a, b verbs.Device) { return openPair(t, "2001:db8::1/64", "2001:db8::2/64", false) },
		"no-offload": func(t *testing.T) (a, b verbs.Device) { return openPair(t, "192.0.2.1/24", "192.0.2.2/24", true) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			conformance.Run(t, open)
		})
	}
}

func TestMessagesCostNoAllocation(t *testing.T) {
	da, db := openPair(t, "192.0.2.1/24", "192.0.2.2/24", false)
	a, b := &node{Device: da, srq: must(da.CreateSRQ(4, 0))}, &node{Device: db, srq: must(db.CreateSRQ(4, 0))}
	t.Cleanup(func() { check(a.Close()); check(b.Close()) })
	q, _ := connect(a, b, func(p *verbs.RCParams) { p.Path.MTU, p.AckTimeout = verbs.MTU4096, 18 })
	out, in, done := buffer(65524), buffer(65524), make([]verbs.Completion, 4)
	turn := func(d *Device) int {
		check(d.Wait(nil, poll.Now))
		defer d.Flush(time.Now())
		return d.Poll(time.Now(), done)
	}
	allocs := testing.AllocsPerRun(50, func() {
		check(b.srq.PostRecv(0, in))
		check(q.PostSend(0, out))
		for turn(da) == 0 {
			turn(db)
		}
		if done[0].Status != verbs.Success {
			t.Fatal(done[0].Status)
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations for each message", allocs)
	}
}

func TestUnusedBuffersLoseTheirPages(t *testing.T) {
	r := newRig(0)
	a, b := r.add(addrA), r.add(addrB)
	q, _ := connect(a, b, func(*verbs.RCParams) {})
	const slot = 1 << 16
	memory := must(b.Alloc(slot)).Buffer()
	t.Cleanup(func() { check(b.Close()) })
	resident := func() bool {
		pages := make([]byte, slot/os.Getpagesize())
		if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&memory.Data[0])), slot, uintptr(unsafe.Pointer(&pages[0]))); errno != 0 {
			t.Fatal(errno)
		}
		return pages[0]&1 != 0
	}
	check(b.srq.PostRecv(0, memory))
	check(q.PostSend(0, buffer(65524)))
	r.run(time.Millisecond)
	check(b.srq.PostRecv(0, memory))
	if r.run(trimPeriod); !resident() {
		t.Error("a buffer that was just used has lost its pages")
	}
	if r.run(trimPeriod); resident() {
		t.Error("an unused buffer is still resident")
	}
}

func TestNewBuffersWaitBehindUsedOnes(t *testing.T) {
	r := newRig(0)
	a, b := r.add(addrA), r.add(addrB)
	qa, _ := connect(a, b, func(*verbs.RCParams) {})
	memory := must(b.Alloc(100 * page))
	defer func() { check(memory.Free()) }()
	post := func(id int) { check(b.srq.PostRecv(uint64(id), memory.Buffer().Slice(id*page, (id+1)*page))) }
	post(0)
	for id := 1; id < 100; id++ {
		check(qa.PostSend(0, buffer(100)))
		r.run(10 * time.Millisecond)
		if used := b.completed(verbs.Received)[id-1].ID; used != 0 {
			t.Fatalf("message %d touched buffer %d", id, used)
		}
		post(0)
		post(id)
	}
}

func TestQueuesRunConcurrently(t *testing.T) {
	a, b := openPair(t, "192.0.2.1/24", "192.0.2.2/24", false)
	conformance.RunConcurrently(t, a, b)
}
