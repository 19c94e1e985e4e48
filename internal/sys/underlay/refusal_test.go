package underlay

import (
	"bytes"
	"errors"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/verbs"
)

func succeed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listenOnPair(t *testing.T) (pair *host.Pair, a, b *UDP) {
	need.Root(t)
	pair, err := host.NewPair(9000, []netip.Prefix{netip.MustParsePrefix("192.0.2.1/24")}, []netip.Prefix{netip.MustParsePrefix("192.0.2.2/24")})
	succeed(t, err)
	t.Cleanup(pair.Close)
	listen := func(h *host.Host) (u *UDP) {
		succeed(t, h.Do(func() error {
			e, err := Find(host.Device)
			if err == nil {
				u, err = Listen(e, true)
			}
			return err
		}))
		t.Cleanup(func() { succeed(t, u.Close()) })
		return u
	}
	return pair, listen(pair.A), listen(pair.B)
}

var runSizes = []int{4096, 4096, 4096, 301}

func sendRun(from, to *UDP, qpn verbs.QPN) {
	for i, size := range runSizes {
		from.Send(to.endpoint.Addr, &roce.Header{Opcode: roce.SendMiddle, DestQPN: qpn, PSN: verbs.PSN(i)}, bytes.Repeat([]byte{byte(i)}, size))
	}
	from.Flush(time.Now())
}

// fromEachPort runs a test from the RoCEv2 port, and from another source port.
func fromEachPort(t *testing.T, test func(t *testing.T, pair *host.Pair, a, b *UDP, qpn verbs.QPN)) {
	for _, qpn := range []verbs.QPN{roce.FirstRCQPN, roce.FirstRCQPN + 1} {
		t.Run(qpn.String(), func(t *testing.T) {
			pair, a, b := listenOnPair(t)
			succeed(t, a.Connect(qpn))
			test(t, pair, a, b, qpn)
		})
	}
}

func TestRefusedRunIsSentSingly(t *testing.T) { fromEachPort(t, testRefusedRun) }

func testRefusedRun(t *testing.T, _ *host.Pair, a, b *UDP, qpn verbs.QPN) {
	// Linux segments nothing for a socket that sends no UDP checksums.
	succeed(t, a.sources[roce.QueueOf(qpn)].set(option{unix.SOL_SOCKET, unix.SO_NO_CHECK, 1}))
	for _, want := range []error{unix.EINVAL, nil} {
		sendRun(a, b, qpn)
		if err := a.OffloadError(); !errors.Is(err, want) {
			t.Fatalf("the link says %v, want %v", err, want)
		}
		for i, size := range runSizes {
			p, _ := receive(t, b)
			var h roce.Header
			payload, err := h.Parse(p.Data)
			// A card would insist on the ID that the kernel gives a lone packet.
			if id, _ := b.in.icrc.Check(p.Data[:len(p.Data)+roce.ICRCLen]); err != nil || id != 0 || !bytes.Equal(payload, bytes.Repeat([]byte{byte(i)}, size)) {
				t.Fatalf("packet %d came as %+v with %d bytes, for ID %d: %v", i, h, len(payload), id, err)
			}
		}
	}
}

func TestRefusedOffloadIsTriedAgain(t *testing.T) {
	_, a, b := listenOnPair(t)
	for n, refuses := range []int{1, 1, 0} {
		succeed(t, a.sources[0].set(option{unix.SOL_SOCKET, unix.SO_NO_CHECK, refuses}))
		a.Flush(time.Now().Add(2 * refusedFor))
		sendRun(a, b, roce.FirstRCQPN)
		var id uint16 // which counts up within a segmented send
		for range runSizes {
			p, _ := receive(t, b)
			id, _ = b.in.icrc.Check(p.Data[:len(p.Data)+roce.ICRCLen])
		}
		if err := a.OffloadError(); (id == 0) != (refuses == 1) || (err != nil) != (n == 0) {
			t.Errorf("the last packet of run %d has ID %d, and the link says %v", n, id, err)
		}
	}
}

func TestRunThatIsTooLargeKeepsTheOffload(t *testing.T) { fromEachPort(t, testRunTooLarge) }

func testRunTooLarge(t *testing.T, pair *host.Pair, a, b *UDP, qpn verbs.QPN) {
	need.Tools(t, "ip")
	_, err := pair.A.Run("ip", "link", "set", host.Device, "mtu", "1500")
	succeed(t, err)
	sendRun(a, b, qpn)
	if size, lost := a.TooLarge(b.endpoint.Addr), a.Drops()[drop.SendFailed]; size != 4096 || lost != 4 || !a.out.segment || a.OffloadError() != nil {
		t.Errorf("%d bytes are too large, %d packets were lost, and segmentation is %v", size, lost, a.out.segment)
	}
}
