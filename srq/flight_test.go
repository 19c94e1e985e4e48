package srq

import "testing"

func TestFlightCountsWhatWasDeclared(t *testing.T) {
	r := newRig(t, oldestFirst, false, Config{Policy: Flight})
	wide, narrow := r.conn(0).accept(), r.conn(1).accept()
	wide.announce(16384)
	narrow.announce(100)
	const open, small = 16<<20 + 100<<10, 4
	r.expect(open, slotsFor(16<<20, halfMSS)+small)

	r.Declare(r.now, 2, 1<<20) // another peer
	r.expect(open, slotsFor(16<<20, halfMSS)+small)
	r.Declare(r.now, 1, 1<<20)
	r.expect(open, slotsFor(1<<20, halfMSS)+small)
	r.conn(2).accept().announce(16384)
	r.expect(open+16<<20, 2*slotsFor(1<<20, halfMSS)+small)
	r.Declare(r.now, 1, 0)
	r.expect(open+16<<20, 2*slotsFor(16<<20, halfMSS)+small)

	// The next peer of that number has declared nothing.
	r.Declare(r.now, 1, 1<<20)
	r.ForgetPeer(1)
	r.conn(0).accept().announce(16384)
	r.expect(16<<20, slotsFor(16<<20, halfMSS))
}

func TestOnlyFlightListens(t *testing.T) {
	for _, policy := range []Policy{Windows, Clamp} {
		r := newRig(t, oldestFirst, false, Config{Policy: policy})
		r.Declare(r.now, 1, 1<<20)
		r.conn(0).accept().announce(16384)
		r.expect(16<<20, slotsFor(16<<20, halfMSS))
	}
}

// The host's ACKs go to one router, and the data comes by another.
func TestDeclarationDoesNotBindAnotherPeer(t *testing.T) {
	r := newRig(t, oldestFirst, false, Config{Policy: Flight})
	r.Declare(r.now, 1, 1<<20)
	c := r.conn(0).accept()
	c.announce(16384)
	r.Inbound(r.now, 2, c.peerPacket(header{flags: flagACK, length: 1024}))
	r.expect(16<<20-1024, slotsFor(16<<20-1024, halfMSS))
}

func TestUncoveredBytesUnderFlight(t *testing.T) {
	r := newRig(t, oldestFirst, false, Config{Policy: Flight, MemoryLimit: 32 << 20})
	r.Declare(r.now, 1, 2<<20)
	r.bulk()
	if s := r.Stats(); s.OpenWindowBytes != 64<<20 || s.UncoveredBytes != 0 {
		t.Errorf("with 16 MiB declared in all: %+v", s)
	}
	r.Declare(r.now, 1, 6<<20)
	if s := r.Stats(); s.UncoveredBytes>>20 != 16 {
		t.Errorf("with 48 MiB declared in all: %+v", s)
	}
}

func TestLargerDeclarationWaitsForItsBuffers(t *testing.T) {
	r := newRig(t, oldestFirst, true, Config{Policy: Flight})
	r.Declare(r.now, 1, 1<<20)
	r.bulk()
	if r.Declare(r.now, 1, 4<<20) {
		t.Fatal("ready at once")
	}
	r.dev.finishJobs()
	if r.Growing() || len(r.dev.buffers) < DefaultSize+8*(4<<20)/testMSS {
		t.Errorf("got %+v", r.Stats())
	}
}

func TestOutboundTellsTheFlight(t *testing.T) {
	r := plainRig(t)
	c := r.conn(0).accept()
	expect := func(h header, want int) {
		t.Helper()
		if _, got := r.Outbound(r.now, 1, c.hostPacket(h)); got != want {
			t.Errorf("%+v: %d bytes in flight, want %d", h, got, want)
		}
	}
	expect(header{flags: flagACK, length: 4000}, 4000)
	expect(header{flags: flagACK, seq: 4000, length: 4000}, 8000) // past the wrap
	expect(header{flags: flagACK, seq: 8000}, 0)
	expect(header{flags: flagACK, length: 4000}, 4000)
	c.peer(header{flags: flagACK, ack: 6000})
	expect(header{flags: flagACK, length: 4000}, 0)
	expect(header{flags: flagACK | flagFIN, seq: 8000, length: 500}, 2500)

	var refused *flow
	if got := refused.flight(&segment{flags: flagACK, length: 1}); got != MaxFlight {
		t.Errorf("a flow that is not in the ledger has %d bytes in flight", got)
	}
}
