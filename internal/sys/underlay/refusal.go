package underlay

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/roce"
)

// maxTooLarge bounds the hosts that a refusal is remembered for. A QP that misses its own soon causes another.
const maxTooLarge = 1024

// refusedFor is how long segmented sends are left out after the kernel has refused one. A try loses nothing.
const refusedFor = 5 * time.Second

// refusals is what the kernel's errors have taught, until the engine asks.
type refusals struct {
	tooLarge map[netip.Addr]int
	offload  error

	everRefused bool      // a segmented send
	segmentAt   time.Time // when they are tried again, or zero
}

// TooLarge implements [Link].
func (r *refusals) TooLarge(dst netip.Addr) int {
	defer delete(r.tooLarge, dst)
	return r.tooLarge[dst]
}

// OffloadError implements [Link].
func (r *refusals) OffloadError() (err error) {
	err, r.offload = r.offload, nil
	return err
}

// refused deals with a run that the kernel did not take. The errors for a
// segmentation that it cannot do also stand for packets that are too large, so
// the run is tried again one by one, and that tells which it was.
func (u *UDP) refused(r *run, m *message, errno unix.Errno) {
	if r.stamped {
		u.neighbors.expect(r.dst, nil)
	}
	if r.packets > 1 && (errno == unix.EIO || errno == unix.EINVAL || errno == unix.EMSGSIZE) {
		cause := errno
		errno = u.sendSingly(r, m)
		if errno == 0 {
			if !u.everRefused {
				u.offload = cause
			}
			u.out.segment, u.everRefused, u.segmentAt = false, true, time.Now().Add(refusedFor)
			return
		}
	}
	// To the transport this is loss: it resends, and slows down.
	u.drops[drop.SendFailed] += uint64(r.packets)
	if errno == unix.EMSGSIZE {
		if u.tooLarge == nil || len(u.tooLarge) == maxTooLarge {
			u.tooLarge = map[netip.Addr]int{}
		}
		u.tooLarge[r.dst] = min(cmp.Or(u.tooLarge[r.dst], r.payload), r.payload)
	}
}

// retryOffload turns segmented sends on again, when that is due.
func (u *UDP) retryOffload(now time.Time) {
	if !u.segmentAt.IsZero() && now.After(u.segmentAt) {
		u.out.segment, u.segmentAt = true, time.Time{}
	}
}

// sendSingly sends the packets of a run until one is refused, and leaves in r.packets how many remain.
func (u *UDP) sendSingly(r *run, m *message) unix.Errno {
	icrc := &u.out.icrc
	icrc.SetFlow(r.source.name(), netip.AddrPortFrom(r.dst, roce.UDPPort))
	var vector unix.Iovec
	var v envelope
	one := make([]message, 1)
	v.address(&one[0], &u.endpoint, netip.AddrPortFrom(r.dst, roce.UDPPort))
	one[0].Iov = &vector
	one[0].SetIovlen(1)
	for packet := range slices.Chunk(m.gather(), r.size) {
		end := len(packet) - roce.ICRCLen
		binary.LittleEndian.PutUint32(packet[end:], icrc.Sum(0, packet[:end], nil)) // each now has IP ID 0
		vector.Base = &packet[0]
		vector.SetLen(len(packet))
		if _, errno := r.source.move(unix.SYS_SENDMMSG, one, 0); errno != 0 {
			return errno
		}
		r.packets--
	}
	return 0
}
