//go:build !interop

package ibv

import (
	"slices"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

// openQueues opens queues until there are count, or one fails.
func openQueues(t *testing.T, card *double, memory, count int) ([]verbs.Queue, error) {
	d, err := card.host.open(Config{Memory: memory})
	check(t, err)
	queues := []verbs.Queue{d}
	t.Cleanup(func() {
		for _, q := range slices.Backward(queues) {
			check(t, q.Close())
		}
		if card.pinned != 0 {
			t.Errorf("%d bytes are still pinned", card.pinned)
		}
	})
	for len(queues) < count {
		q, err := d.OpenQueue()
		if err != nil {
			return queues, err
		}
		queues = append(queues, q)
	}
	return queues, nil
}

func TestQueuesTakeVectorsInTurnAndShareQPs(t *testing.T) {
	small := mlx5
	small.attr.maxQP = 4
	card := newDouble(t, small, unlimited)
	queues, err := openQueues(t, card, 0, 5)
	check(t, err)
	if !slices.Equal(card.vectors, []int{0, 1, 2, 0, 1}) {
		t.Errorf("the vectors are %v", card.vectors)
	}
	for i, q := range queues {
		srq, err := q.CreateSRQ(1, 0)
		check(t, err)
		_, err = q.CreateRC(verbs.RCConfig{SRQ: srq, PKey: verbs.DefaultPKey, SendDepth: 1})
		if refused := err != nil && strings.Contains(err.Error(), "no queue pair left"); refused != (i == 4) {
			t.Errorf("QP %d: %v", i, err)
		}
	}
}

func TestQueuesLeaveTheBuffersTheirMemory(t *testing.T) {
	const memory = 4 << 20
	queues, err := openQueues(t, newDouble(t, mlx5, memory+56<<20), memory, verbs.MaxQueues)
	if len(queues) != 3 || !strings.Contains(err.Error(), "ulimit -l") { // 16 MiB each, and 8 for rings
		t.Fatalf("%d queues opened, and then: %v", len(queues), err)
	}
	last := queues[len(queues)-1]
	_, err = last.Alloc(memory)
	check(t, err)
	check(t, checkMemlock(QueueMemory/2))
}
