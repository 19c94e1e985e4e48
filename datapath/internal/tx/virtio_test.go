package tx_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/datapath/internal/tx"
	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/sys/poll"
	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/test/gso"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
	"github.com/ipoibd/ipoibd/tuntap"
)

const allOffloads = packet.OffloadTCP | packet.OffloadUDP | packet.OffloadTunnel

// relay is Linux between two TAPs. It sends what is written to one out of the other, and segments it if that has no offloads.
type relay struct {
	in, out *tuntap.Device
	kinds   packet.Offloads
}

func newRelay(t *testing.T, offloads bool) (r relay) {
	need.Root(t)
	need.Tools(t, "ip")
	h, err := host.New()
	lab.Check(t, err)
	t.Cleanup(h.Close)
	lab.Check(t, h.Sysctl("ipv6/conf/default/disable_ipv6", "1"))
	lab.Run(t, h, "ip link add br0 up type bridge mcast_snooping 0")
	for name, d := range map[string]**tuntap.Device{"in": &r.in, "out": &r.out} {
		lab.Check(t, h.Do(func() (err error) {
			*d, err = tuntap.Open(tuntap.Config{Name: name, MTU: tx.MaxMTU})
			return err
		}))
		t.Cleanup(func() { _ = (*d).Close() })
		lab.Run(t, h, "ip link set dev "+name+" master br0 up")
	}
	r.kinds, err = r.in.SetOffload(true)
	lab.Check(t, err)
	_, err = r.out.SetOffload(offloads)
	lab.Check(t, err)
	lab.Eventually(t, time.Minute, func() error {
		ports := lab.Run(t, h, "ip -d link show master br0")
		if strings.Count(ports, "state forwarding") < 2 {
			return errors.New(ports)
		}
		return nil
	})
	return r
}

func (r *relay) write(t *testing.T, u *packet.Offloaded) {
	t.Helper()
	eth := packet.Ethernet{Dst: packet.MAC{2, 0, 0, 0, 0, 2}, Src: packet.MAC{2, 0, 0, 0, 0, 1}, Type: u.Type()}
	lab.Check(t, r.in.Write(&tuntap.Header{Virtio: tx.Virtio(u), Ethernet: eth}, u.IP))
}

func (r *relay) read(t *testing.T) (h tuntap.Header, payload []byte) {
	t.Helper()
	payload = make([]byte, 1<<16)
	for deadline := time.Now().Add(time.Minute); ; {
		n, err := r.out.Read(&h, payload)
		if !errors.Is(err, tuntap.ErrEmpty) || time.Now().After(deadline) {
			lab.Check(t, err)
			return h, payload[:n]
		}
		lab.Check(t, poll.Wait([]unix.PollFd{{Fd: int32(r.out.FD()), Events: unix.POLLIN}}, deadline))
	}
}

// eachShape runs f on packets of every shape that this kernel takes.
func (r *relay) eachShape(t *testing.T, f func(*testing.T, *packet.Offloaded)) {
	for _, shape := range gso.Shapes() {
		t.Run(shape.String(), func(t *testing.T) {
			for _, c := range []struct{ size, length int }{{1398, 64000}, {1001, 3003}, {8, 9}, {30000, 60001}} {
				u, ok := shape.Build(c.size, c.length).Offloaded()
				if !ok {
					t.Fatalf("%+v is refused", c)
				}
				if !r.kinds.Has(u.Kinds) {
					t.Skip("this kernel has no such offload")
				}
				r.write(t, &u)
				f(t, &u)
			}
		})
	}
}

func TestSegmentsAreThoseThatLinuxMakes(t *testing.T) {
	r := newRelay(t, false)
	r.eachShape(t, func(t *testing.T, u *packet.Offloaded) {
		for n := range u.Segments() {
			_, want := r.read(t)
			if got := u.Segment(make([]byte, u.Largest()), n); !bytes.Equal(got, want) {
				t.Fatalf("segment %d of %d begins\n%x, and Linux's\n%x", n, u.Segments(), got[:u.Data], want[:u.Data])
			}
		}
	})
}

func TestLinuxDescribesWorkAsItWasTold(t *testing.T) {
	r := newRelay(t, true)
	r.eachShape(t, func(t *testing.T, sent *packet.Offloaded) {
		h, payload := r.read(t)
		u, ok := tx.OffloadedBy(&h.Virtio, h.Type, payload)
		want := tx.Virtio(sent)
		want.HeaderLen = h.Virtio.HeaderLen // which is only a hint
		if !ok || h.Virtio != want || u.Offload != sent.Offload || !bytes.Equal(u.IP, sent.IP) {
			t.Fatalf("Linux says %+v of %d bytes, and was told %+v of %d", h.Virtio, len(payload), want, len(sent.IP))
		}
	})
}

func trailerOf(work packet.Offload) []byte {
	return binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, work.Size()), work.Inner())
}

func TestTrailers(t *testing.T) {
	tcp, udp := gso.Shape{}.Build(1000, 3000), gso.Shape{UDP: true}.Build(1000, 3000)
	vxlan := gso.Shape{Tunnel: gso.IPv4, TunnelChecksum: true}.Build(1000, 3000)
	const inner = 20 + 8 + 8 + 14
	with := func(p gso.Packet, at int, value byte) packet.IP {
		ip := slices.Clone(p.IP)
		ip[at] = value
		return ip
	}
	dhcp := with(udp, 22, 0)
	dhcp[23] = 67
	for name, c := range map[string]struct {
		ip      packet.IP
		trailer []byte
		lacks   packet.Offloads
		ok      bool
	}{
		"TCP":                              {ip: tcp.IP, trailer: []byte{3, 232}, ok: true},
		"TCP with any padding":             {ip: tcp.IP, trailer: []byte{3, 232, 1, 1}, ok: true},
		"UDP":                              {ip: udp.IP, trailer: []byte{3, 232, 0, 0}, ok: true},
		"a tunnel":                         {ip: vxlan.IP, trailer: []byte{3, 232, 0, inner}, ok: true},
		"the most padding":                 {ip: vxlan.IP, trailer: append(trailerOf(vxlan.Work), make([]byte, 256)...), ok: true},
		"the most datagrams":               {ip: udp.IP, trailer: []byte{0, 47, 0, 0}, ok: true},
		"too much padding":                 {ip: vxlan.IP, trailer: append(trailerOf(vxlan.Work), make([]byte, 257)...)},
		"too many datagrams":               {ip: udp.IP, trailer: []byte{0, 46, 0, 0}},
		"a single datagram":                {ip: udp.IP, trailer: trailerOf(3000)},
		"empty datagrams":                  {ip: udp.IP, trailer: []byte{0, 0, 0, 0}},
		"one byte":                         {ip: tcp.IP, trailer: []byte{3}},
		"UDP with TCP's trailer":           {ip: udp.IP, trailer: []byte{3, 232}},
		"UDP that was not agreed on":       {ip: udp.IP, trailer: trailerOf(udp.Work), lacks: packet.OffloadUDP},
		"a tunnel that was not":            {ip: vxlan.IP, trailer: trailerOf(vxlan.Work), lacks: packet.OffloadTunnel},
		"DHCP":                             {ip: dhcp, trailer: trailerOf(udp.Work)},
		"a wrong UDP length":               {ip: with(udp, 24, 1), trailer: trailerOf(udp.Work)},
		"a fragment":                       {ip: with(udp, 6, 0x20), trailer: trailerOf(udp.Work)},
		"ICMP":                             {ip: with(udp, 9, 1), trailer: trailerOf(udp.Work)},
		"an inner header in the outer one": {ip: vxlan.IP, trailer: []byte{3, 232, 0, 20}},
		"an inner header past the end":     {ip: vxlan.IP, trailer: []byte{3, 232, 0xff, 0xfe}},
		"a wrong inner length":             {ip: with(vxlan, inner+2, 1), trailer: trailerOf(vxlan.Work)},
		"an inner fragment":                {ip: with(vxlan, inner+6, 0x20), trailer: trailerOf(vxlan.Work)},
		"a short inner TCP header":         {ip: with(vxlan, inner+20+12, 4<<4), trailer: trailerOf(vxlan.Work)},
		"tiny inner segments":              {ip: vxlan.IP, trailer: []byte{0, 7, 0, inner}},
		"a tunnel with only a checksum":    {ip: vxlan.IP, trailer: []byte{0, 1, 0, inner}},
	} {
		if v, ok := tx.ToVirtio(c.ip, c.trailer, allOffloads&^c.lacks); ok != c.ok || ok != (v.GSOSize != 0) {
			t.Errorf("%s: %v, with %+v", name, ok, v)
		}
	}
}

// A trailer that passes gives a header that the packet bears out, and segments that add up to the packet.
func FuzzTrailer(f *testing.F) {
	for _, shape := range gso.Shapes() {
		p := shape.Build(30, 100)
		f.Add([]byte(p.IP), trailerOf(p.Work), uint8(allOffloads))
	}
	f.Fuzz(func(t *testing.T, b, trailer []byte, agreed uint8) {
		ip, err := packet.ParseIP(packet.IPv4, b)
		if err != nil {
			ip, err = packet.ParseIP(packet.IPv6, b)
		}
		if err != nil || len(ip) > tx.MaxMTU {
			return
		}
		v, ok := tx.ToVirtio(ip, trailer, packet.Offloads(agreed))
		if !ok || v == (tuntap.Virtio{}) {
			return
		}
		u, ok := tx.OffloadedBy(&v, ip.Type(), ip)
		if !ok || tx.Virtio(&u) != v || !packet.Offloads(agreed).Has(u.Kinds) {
			t.Fatalf("%+v is read back as %v, %+v", v, ok, tx.Virtio(&u))
		}
		var data []byte
		for n := range u.Segments() {
			s, err := packet.ParseIP(ip.Type(), u.Segment(make([]byte, u.Largest()), n))
			lab.Check(t, err)
			if one, ok := s.Offloaded(u.Offload); !ok || one.Segments() != 1 {
				t.Fatalf("segment %d is not a whole packet: %x", n, s)
			}
			data = append(data, s[u.Data:]...)
		}
		if !bytes.Equal(data, ip[u.Data:]) {
			t.Fatal("the segments do not add up to the packet")
		}
	})
}
