package arpfilter

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/internal/app/host"
	"github.com/ipoibd/ipoibd/internal/sys/namespace"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const patience = 10 * time.Second

type testHost struct {
	*host.Host
	t *testing.T
}

func newHost(t *testing.T) testHost {
	need.Root(t)
	need.Tools(t, "ip", "nft")
	h, err := host.New()
	lab.Check(t, err)
	t.Cleanup(h.Close)
	lab.Check(t, errors.Join(h.Sysctl("ipv4/conf/all/rp_filter", "0"), h.Sysctl("ipv4/conf/default/rp_filter", "0")))
	return testHost{h, t}
}

func (h testHost) run(commands ...string) (out string) {
	h.t.Helper()
	for _, command := range commands {
		out = lab.Run(h.t, h.Host, command)
	}
	return out
}

// filter starts one for the named interface. The log is for after Close.
func (h testHost) filter(name string) (f *Filter, log *bytes.Buffer) {
	log = new(bytes.Buffer)
	index := func() int {
		if l, err := h.Netlink().LinkByName(name); err == nil {
			return l.Attrs().Index
		}
		return 0
	}
	lab.Check(h.t, h.Do(func() error {
		home, err := namespace.Current()
		if err == nil {
			h.t.Cleanup(home.Close)
			f, err = Start(home, index, slog.New(slog.NewTextHandler(log, nil)))
		}
		return err
	}))
	h.t.Cleanup(func() {
		select {
		case <-f.closed:
		default:
			f.Close()
		}
	})
	return f, log
}

func (h testHost) awaitTables(want int) {
	h.t.Helper()
	lab.Eventually(h.t, patience, func() error {
		if out := h.run("nft list ruleset"); strings.Count(out, "table ") != want {
			return fmt.Errorf("want %d tables:\n%s", want, out)
		}
		return nil
	})
}

// cable is the far end of an interface.
type cable struct {
	t        *testing.T
	name     string
	fd       int
	linkType layers.LinkType
	address  []byte
	header   []byte // before an ARP packet
}

// ethernet makes a TAP.
func (h testHost) ethernet(name string, addrs ...string) *cable {
	address := []byte{2, 0, 0, 0, 0, 9}
	c := &cable{linkType: unix.ARPHRD_ETHER, address: address, header: slices.Concat(bytes.Repeat([]byte{0xff}, 6), address, []byte{8, 6})}
	return h.plug(c, name, unix.IFF_TAP|unix.IFF_NO_PI, addrs)
}

// ipoib makes a TUN of InfiniBand's link type, which differs from an interface of ib_ipoib in having no link address.
func (h testHost) ipoib(name string, addrs ...string) *cable {
	c := &cable{linkType: unix.ARPHRD_INFINIBAND, header: []byte{0, 0, 8, 6}}
	return h.plug(c, name, unix.IFF_TUN, addrs)
}

func (h testHost) plug(c *cable, name string, flags uint16, addrs []string) *cable {
	c.t, c.name = h.t, name
	lab.Check(h.t, h.Do(func() (err error) {
		if c.fd, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err != nil {
			return err
		}
		h.t.Cleanup(func() { _ = unix.Close(c.fd) })
		request, _ := unix.NewIfreq(name)
		request.SetUint16(flags)
		return errors.Join(unix.IoctlIfreq(c.fd, unix.TUNSETIFF, request), unix.IoctlSetInt(c.fd, unix.TUNSETLINK, int(c.linkType)))
	}))
	h.run("ip link set " + name + " arp on up")
	for _, addr := range addrs {
		h.run("ip addr add " + addr + " dev " + name)
	}
	return c
}

// next returns the sender's address in the next ARP packet of an operation, or nothing if none comes soon.
func (c *cable) next(operation uint16) string {
	for buffer := make([]byte, 2048); ; {
		n, err := unix.Read(c.fd, buffer)
		if err != nil {
			if ready, err := unix.Poll([]unix.PollFd{{Fd: int32(c.fd), Events: unix.POLLIN}}, 50); ready == 0 && err == nil {
				return ""
			}
			continue
		}
		var p layers.ARP
		at := len(c.header)
		if binary.BigEndian.Uint16(buffer[at-2:]) == unix.ETH_P_ARP && p.DecodeFromBytes(buffer[at:n], gopacket.NilDecodeFeedback) == nil && p.Operation == operation {
			sender, _ := netip.AddrFromSlice(p.SourceProtAddress)
			return sender.String()
		}
	}
}

func (c *cable) answers(from, target string) bool {
	buffer := gopacket.NewSerializeBuffer()
	request := layers.ARP{
		AddrType: c.linkType, Protocol: layers.EthernetTypeIPv4, Operation: layers.ARPRequest,
		SourceHwAddress: c.address, SourceProtAddress: netip.MustParseAddr(from).AsSlice(),
		DstHwAddress: make([]byte, len(c.address)), DstProtAddress: netip.MustParseAddr(target).AsSlice(),
	}
	lab.Check(c.t, request.SerializeTo(buffer, gopacket.SerializeOptions{FixLengths: true}))
	_, err := unix.Write(c.fd, slices.Concat(c.header, buffer.Bytes()))
	lab.Check(c.t, err)
	return c.next(layers.ARPReply) == target
}

const neighbour = "192.0.2.99"

// expect waits until the interface answers for each of some addresses, and for none of others.
func (c *cable) expect(answered, ignored string) {
	c.t.Helper()
	lab.Eventually(c.t, patience, func() error {
		var got []string
		for _, target := range strings.Fields(answered + " " + ignored) {
			if c.answers(neighbour, target) {
				got = append(got, target)
			}
		}
		if !slices.Equal(got, strings.Fields(answered)) {
			return fmt.Errorf("%s answers for %v, want %s", c.name, got, answered)
		}
		return nil
	})
}
