package loop

import (
	"bytes"
	"runtime"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestPipeIsAQueueWithinItsRoom(t *testing.T) {
	l := newLoop(t, Config{})
	rapid.Check(t, func(t *rapid.T) {
		values, size := rapid.IntRange(2, 8).Draw(t, "values"), rapid.IntRange(2, 64).Draw(t, "bytes")
		p := NewPipe[int](l, values, size)
		var waiting [][]byte
		pushed, taken := 0, 0
		push := func(t *rapid.T) {
			packet, used := bytes.Repeat([]byte{byte(pushed + 1)}, rapid.IntRange(0, size+1).Draw(t, "length")), len(slices.Concat(waiting...))
			crowded := p.Crowded()
			switch ok := p.Push(pushed, packet); {
			case ok && (len(waiting) == values || used+len(packet) > size):
				t.Fatalf("%d bytes were taken behind %d values of %d bytes", len(packet), len(waiting), used)
			case ok:
				waiting, pushed = append(waiting, packet), pushed+1
			case len(waiting) == 0 && len(packet) <= size, !crowded && len(packet) <= size/4:
				t.Fatalf("%d bytes were refused behind %d values of %d bytes", len(packet), len(waiting), used)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"push": push,
			"drain": func(t *rapid.T) {
				until, all := rapid.IntRange(taken, pushed).Draw(t, "until"), pushed
				emptied := p.Drain(func(v *int, packet []byte) bool {
					if rapid.Bool().Draw(t, "the producer runs meanwhile") {
						push(t)
					}
					if *v != taken || !bytes.Equal(packet, waiting[0]) || cap(packet) != len(packet) {
						t.Fatalf("got %d with %v, want %d with %v", *v, packet, taken, waiting[0])
					}
					if taken == until {
						return false
					}
					waiting, taken = waiting[1:], taken+1
					return true
				})
				if taken != until || emptied != (until == all) {
					t.Fatalf("%d of %d were taken, want %d; emptied is %t", taken, all, until, emptied)
				}
			},
			"": func(t *rapid.T) {
				half := len(waiting) >= values/2 || len(slices.Concat(waiting...)) >= size/2
				if p.Len() != len(waiting) || half && !p.Crowded() || len(waiting) == 0 && p.Crowded() {
					t.Fatalf("%d wait; the pipe has %d, and crowded is %t", len(waiting), p.Len(), p.Crowded())
				}
			},
		})
	})
}

func TestPipeWakesItsLoopForEveryPacket(t *testing.T) {
	const count = 50_000
	l := newLoop(t, Config{})
	p, next := NewPipe[int](l, 16, 1000), 0
	packetOf := func(n int) []byte { return bytes.Repeat([]byte{byte(n)}, n*7919%300) }
	ended := run(t, l, func() {
		p.Drain(func(n *int, packet []byte) bool {
			if *n != next || !bytes.Equal(packet, packetOf(next)) {
				t.Errorf("got %d with %v, want %d", *n, packet, next)
			}
			next++
			if next == count {
				l.Stop()
			}
			return true
		})
	})
	for n := 0; n < count && !t.Failed(); {
		pushed := p.Push(n, packetOf(n))
		if pushed {
			n++
		} else {
			runtime.Gosched()
		}
	}
	<-ended
}

func TestPipeAllocatesNothing(t *testing.T) {
	p, packet := NewPipe[int](newLoop(t, Config{}), 4, 1000), make([]byte, 300)
	if n := testing.AllocsPerRun(100, func() {
		p.Push(1, packet)
		p.Drain(func(*int, []byte) bool { return true })
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
