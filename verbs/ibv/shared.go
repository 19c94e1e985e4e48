package ibv

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/ipoibd/ipoibd/internal/sys/poll"
)

// This file holds all that the owner shares with other goroutines.

// table lists the live objects of one kind.
type table[K, V comparable] struct {
	mu      sync.Mutex
	objects map[K]V
}

func (t *table[K, V]) put(key K, v V) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.objects == nil {
		t.objects = map[K]V{}
	}
	t.objects[key] = v
}

func (t *table[K, V]) get(key K) V {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.objects[key]
}

// remove takes v out, and reports whether it was there.
func (t *table[K, V]) remove(key K, v V) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.objects[key] != v {
		return false
	}
	delete(t.objects, key)
	return true
}

func (t *table[K, V]) each(do func(V) error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	var errs []error
	for _, v := range t.objects {
		errs = append(errs, do(v))
	}
	return errors.Join(errs...)
}

// budget is what is left of the device's QPs and of the completion queue.
type budget struct {
	mu      sync.Mutex
	entries int
	qps     *atomic.Int64 // shared by the queues
}

func (b *budget) take(qps, entries int) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if entries > b.entries {
		return fmt.Errorf("the completion queue has room for %d more work requests, not %d", b.entries, entries)
	}
	if left := b.qps.Add(-int64(qps)); left < 0 && qps > 0 {
		b.qps.Add(int64(qps))
		return errors.New("the device has no queue pair left")
	}
	b.entries -= entries
	return nil
}

func (b *budget) give(qps, entries int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.qps.Add(int64(qps))
	b.entries += entries
}

// mailbox lets a background goroutine hand the end of its job to the owner. It
// holds at most one callback for each closing QP and each MAD being sent.
type mailbox struct {
	bell      *poll.Bell
	mu        sync.Mutex
	callbacks []func()
}

func (m *mailbox) send(callback func()) {
	m.mu.Lock()
	m.callbacks = append(m.callbacks, callback)
	m.mu.Unlock()
	m.bell.Ring()
}

// deliver runs the callbacks in order. It silences the bell first, so that one
// that comes meanwhile rings it again.
func (m *mailbox) deliver() {
	m.bell.Answer()
	m.mu.Lock()
	callbacks := m.callbacks
	m.callbacks = nil
	m.mu.Unlock()
	for _, callback := range callbacks {
		callback()
	}
}
