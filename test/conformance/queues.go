package conformance

import (
	"fmt"
	"sync"
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

// further has a further queue's methods in place of its device's.
type further struct {
	verbs.Queue
	embeddedDevice
}

type embeddedDevice struct{ verbs.Device }

func closing(t *testing.T, d verbs.Device) verbs.Device {
	t.Cleanup(func() { check(t, d.Close()) })
	return d
}

func openQueue(t *testing.T, d verbs.Device) verbs.Device {
	q, err := d.OpenQueue()
	check(t, err)
	if got, want := q.Port(), d.Port(); got.GID != want.GID || got.GUID != want.GUID || got.LID != want.LID {
		t.Errorf("a queue has the port %+v, and its device %+v", got, want)
	}
	return closing(t, further{q, embeddedDevice{d}})
}

// RunConcurrently opens all the queues of two devices while the earlier ones carry
// traffic, each pair on a goroutine of its own. It closes the devices.
func RunConcurrently(t *testing.T, a, b verbs.Device) {
	var owners sync.WaitGroup
	defer owners.Wait()
	first, second := closing(t, a), closing(t, b)
	for i := range verbs.MaxQueues {
		if i > 0 {
			first, second = openQueue(t, a), openQueue(t, b)
		}
		x, y := first, second
		owners.Go(func() {
			t.Run(fmt.Sprint("Queue", i), func(t *testing.T) { testOrder(newHosts(t, x, y)) })
		})
		a.PortCounters()
	}
	_, err := a.OpenQueue()
	wantError(t, "one queue too many", err, verbs.ErrNoQueue)
}
