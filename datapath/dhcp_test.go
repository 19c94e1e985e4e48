package datapath

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/internal/base/drop"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
)

// dhcpDiscover returns a broadcast request whose client identifier is its MAC.
func dhcpDiscover(mac packet.MAC) packet.IP {
	p := make([]byte, 328)
	copy(p, []byte{0x45, 2: 1, 328 - 256, 8: 64, 17, 16: 255, 255, 255, 255, 0, 68, 0, 67, 1, 308 - 256, 0, 0, 1, 1, 6})
	copy(p[28+28:], mac[:])
	copy(p[28+236:], slices.Concat([]byte{99, 130, 83, 99, 53, 1, 1, 61, 7, 1}, mac[:], []byte{255}))
	binary.BigEndian.PutUint16(p[10:], packet.Checksum(p[:20]))
	return p
}

// A card gives a restarted daemon another QPN, and so another MAC.
func TestDHCPIdentifierOutlastsQPN(t *testing.T) {
	r := newRig(1)
	defer r.close()
	server, client := r.add(), r.add()
	discover := func() packet.IP {
		client.sendIP(packet.Broadcast, dhcpDiscover(client.mac))
		r.run(time.Millisecond)
		if len(server.inbox) != 1 {
			t.Fatalf("the server got %d packets", len(server.inbox))
		}
		p := server.inbox[0]
		server.inbox = nil
		return p
	}
	before, mac := discover(), client.mac
	client.kill()
	client.start(3)
	if client.mac == mac {
		t.Fatal("the MAC has not changed")
	}
	gid := client.ifc.Address().GID
	if after := discover(); !bytes.Equal(after, before) || !bytes.Contains(after, gid[:]) {
		t.Errorf("the server got\n%x\nand then\n%x", before, after)
	}
}

func TestMalformedDHCPIsCounted(t *testing.T) {
	r := newRig(1)
	defer r.close()
	server, client := r.add(), r.add()
	p := dhcpDiscover(client.mac)
	p[28+244] = 200 // the identifier's length
	client.sendIP(packet.Broadcast, p)
	r.run(time.Millisecond)
	if n := client.dropped(drop.BadFrame); n != 1 || len(server.inbox) != 0 {
		t.Errorf("%d dropped, and %d delivered", n, len(server.inbox))
	}
}
