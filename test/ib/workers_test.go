//go:build ib

package ib

import (
	"fmt"
	"slices"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
)

// Between daemons every worker gets its share of the flows, whatever the two counts.
func TestWorkersBetweenDaemons(t *testing.T) {
	s := newSubnet(t)
	a, b := s.a.daemon("--queues 4"), s.b.daemon("--queues 2 --cm qp1")
	a.reach(b.ip4, large)
	await(t, func() error {
		a.SendFile(t, b.Machine, b.ip4, 200e3)
		b.SendFile(t, a.Machine, a.ip6, 200e3)
		workers := slices.Concat(a.status().Workers, b.status().Workers)
		if len(workers) != 6 || slices.ContainsFunc(workers, func(w datapath.WorkerStatus) bool { return w.Sent.Bytes+w.Received.Bytes < 200e3 }) {
			return fmt.Errorf("a worker has been left out: %+v", workers)
		}
		return nil
	})
}

// A kernel gets one connection each way, on the first worker.
func TestWorkersWithKernel(t *testing.T) {
	for _, queues := range []int{1, 2, 4} {
		t.Run(fmt.Sprint(queues), func(t *testing.T) {
			s := newSubnet(t)
			d, k := s.a.daemon(fmt.Sprint("--cm qp1 --queues ", queues)), s.b.kernel(datapath.Connected)
			d.reach(k.ip4, large)
			for range queues {
				d.SendFile(t, k.Machine, k.ip4, 200e3)
				k.SendFile(t, d.Machine, d.ip6, 200e3)
			}
			status := d.status()
			lab.Check(t, equal(len(status.Workers), queues))
			lab.Check(t, equal(status.Peers[0].Connections, 2))
			lab.Check(t, equal(status.Workers[0].Connections, 2))
		})
	}
}
