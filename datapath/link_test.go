package datapath

import "testing"

func TestPeersLearnANewMTU(t *testing.T) {
	r, a, b := pair(t, asIs, func(s *settings) { s.mtu = 9000 })
	a.send(b, 0, 1, 9000)
	r.run(10 * ms)
	expect(t, b, series(0, 1))

	link := b.ifc.link
	link.MTU = MaxMTU
	b.ifc.SetLink(link)
	r.run(10 * ms)
	a.send(b, 1, 1, MaxMTU)
	r.run(10 * ms)
	expect(t, b, series(1, 1))

	// No other change costs the connection.
	conn := a.ifc.peers.find(b.mac).out
	link.Name = "storage"
	b.ifc.SetLink(link)
	if r.run(10 * ms); !conn.ready {
		t.Error("a new name ended the connection")
	}
}
