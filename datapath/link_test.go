package datapath

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/tuntap"
	"github.com/ipoibd/ipoibd/verbs"
)

func TestPeersLearnANewMTU(t *testing.T) {
	r, a, b := pair(t, asIs, func(s *settings) { s.mtu = 9000 })
	a.send(b, 0, 1, 9000)
	r.run(10 * ms)
	expect(t, b, series(0, 1))

	link := b.ifc.link.state
	link.MTU = MaxMTU
	b.ifc.SetLink(link)
	r.run(10 * ms)
	a.send(b, 1, 1, MaxMTU)
	r.run(10 * ms)
	expect(t, b, series(1, 1))

	// No other change costs the connection.
	qp := a.connection(b)
	link.Name = "storage"
	b.ifc.SetLink(link)
	r.run(10 * ms)
	if qp.closed {
		t.Error("a new name ended the connection")
	}
}

// slowTAP is in Groups from when it closes entered until leave is closed.
type slowTAP struct {
	*simTAP
	entered, leave chan struct{}
}

func (s *slowTAP) Groups() ([]netip.Addr, error) {
	close(s.entered)
	<-s.leave
	return nil, nil
}

// The TAP's owner closes it as soon as Run has returned.
func TestRunOutlastsItsUseOfTheTAP(t *testing.T) {
	port := must(NewPort(newSubnetRig(1).subnet.add(1).open(1), PortConfig{}))
	defer func() { must(0, port.Close()) }()
	sim, queues := newRig(1).newTAP(&stack{}, 1)
	tap := &slowTAP{sim, make(chan struct{}), make(chan struct{})}
	i := must(port.AddInterface(Config{Mode: Datagram, PKey: verbs.DefaultPKey}))
	must(0, i.Serve(Attachment{TAP: tap, Queues: queues, Link: tuntap.Link{MTU: 2044}}))

	ctx, stop := context.WithCancel(t.Context())
	returned := make(chan error, 1)
	go func() { returned <- port.Run(ctx) }()
	<-tap.entered
	stop()
	for port.control.Do(func() {}) == nil { // until the loop has ended
		time.Sleep(ms)
	}
	select {
	case err := <-returned:
		t.Errorf("Run returned %v during a call on the TAP", err)
		close(tap.leave)
	case <-time.After(100 * ms):
		close(tap.leave)
		must(0, <-returned)
	}
}
