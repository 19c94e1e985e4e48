package fq

import (
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/verbs"
)

// stride puts every second flow in one bucket.
const stride = verbs.MaxQueues * buckets / 2

// message has its serial number as its time of birth.
func message(flow, size, serial int) tx.Message {
	return tx.Message{State: tx.State{Hash: uint32(flow * stride), Size: size, Born: time.Unix(int64(serial), 0)}}
}

func flowOf(m *tx.Message) int { return int(m.Hash / stride) }

// Two queues on one store give back all that they were given, each flow in order, and a lone small packet before any large one.
func TestFlowsStayInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var store Store
		queues := [2]Queue{store.NewQueue(), store.NewQueue()}
		var waiting [2][6][]tx.Message
		serial := 0
		pop := func(at int) {
			next, _ := queues[at].Peek()
			want := waiting[at][flowOf(next)][0]
			if got := queues[at].Pop(time.Time{}); got.State != want.State {
				t.Fatalf("got %+v, want %+v", got.State, want.State)
			}
			waiting[at][flowOf(&want)] = waiting[at][flowOf(&want)][1:]
		}
		anyQueue := rapid.IntRange(0, 1)
		t.Repeat(map[string]func(*rapid.T){
			"push": func(t *rapid.T) {
				at, flow := anyQueue.Draw(t, "queue"), rapid.IntRange(0, 5).Draw(t, "flow")
				serial++
				m := message(flow, rapid.SampledFrom([]int{40, sparseSize, sparseSize + 1, 65000}).Draw(t, "size"), serial)
				waiting[at][flow] = append(waiting[at][flow], m)
				length, _ := queues[at].Push(m)
				if next, sparse := queues[at].Peek(); length != len(waiting[at][flow]) || length == 1 && m.Size <= sparseSize && (!sparse || next.Size > sparseSize) {
					t.Fatalf("its flow has %d, and the next is %+v", length, next.State)
				}
			},
			"pop": func(t *rapid.T) {
				if at := anyQueue.Draw(t, "queue"); queues[at].Len() > 0 {
					pop(at)
				}
			},
		})
		for at := range queues {
			for queues[at].Len() > 0 {
				pop(at)
			}
			for flow, left := range waiting[at] {
				if len(left) > 0 || queues[at].table != nil {
					t.Fatalf("flow %d has lost %d, or the table is kept", flow, len(left))
				}
			}
		}
	})
}

func TestBusyFlowsGetEqualBytes(t *testing.T) {
	q, sizes := new(Store).NewQueue(), []int{200, 9000, 65000}
	for flow, size := range sizes {
		for range 2_000_000 / size {
			q.Push(message(flow, size, 0))
		}
	}
	var bytes [3]int
	for bytes[0] < 1_000_000 {
		m := q.Pop(time.Time{})
		bytes[flowOf(&m)] += m.Size
	}
	if most, least := max(bytes[0], bytes[1], bytes[2]), min(bytes[0], bytes[1], bytes[2]); most-least > 65000+quantum {
		t.Errorf("the flows got %v", bytes)
	}
}

func TestStandingQueueKeepsASegmentWithOnlyACKsBehindIt(t *testing.T) {
	const count = 20
	q := new(Store).NewQueue()
	for serial, size := range slices.Concat([]int{60, 60, 200}, slices.Repeat([]int{60}, count)) {
		q.Push(message(0, size, serial))
	}
	late := time.Unix(100, 0)
	q.Pop(late)
	q.Pop(late.Add(standingFor))
	if packets, large := q.Waiting(0); packets != 1+count || large != 1 {
		t.Errorf("%d packets are left, and %d of them are large", packets, large)
	}
}
