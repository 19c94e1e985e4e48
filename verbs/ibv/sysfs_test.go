package ibv

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantMessage requires a one-line error that holds each of parts.
func wantMessage(t *testing.T, err error, parts ...string) {
	t.Helper()
	if err == nil || strings.Contains(err.Error(), "\n") {
		t.Fatalf("got %v, want one line with %q", err, parts)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("%q lacks %q", err, part)
		}
	}
}

// write makes files under d from pairs of names and contents.
func write(t *testing.T, d dir, pairs ...string) {
	t.Helper()
	for i := 0; i < len(pairs); i += 2 {
		path := string(d.sub(pairs[i]))
		check(t, os.MkdirAll(filepath.Dir(path), 0o755))
		check(t, os.WriteFile(path, []byte(pairs[i+1]+"\n"), 0o644))
	}
}

func writeGID(t *testing.T, port dir, index int, ip, kind, netDevice string) {
	t.Helper()
	i, gid := strconv.Itoa(index), netip.AddrFrom16(netip.MustParseAddr(ip).As16())
	write(t, port, "gids/"+i, gid.StringExpanded(), "gid_attrs/types/"+i, kind, "gid_attrs/ndevs/"+i, netDevice)
}

const v1, v2 = "IB/RoCE v1", "RoCE v2"

// fakeHost has cards in every state that Open has to tell apart.
func fakeHost(t *testing.T) host {
	h := host(t.TempDir())
	for i, p := range []struct{ device, port, link, state, physical string }{
		{"mlx4_0", "1", "InfiniBand", "4: ACTIVE", "5: LinkUp"},
		{"mlx4_0", "2", "InfiniBand", "4: ACTIVE", "5: LinkUp"},
		{"ibp5s0", "1", "InfiniBand", "1: DOWN", "2: Polling"},
		{"ibp5s0", "2", "InfiniBand", "4: ACTIVE", "5: LinkUp"},
		{"mlx5_0", "1", "Ethernet", "4: ACTIVE", "5: LinkUp"},
		{"mlx5_1", "1", "Ethernet", "1: DOWN", "3: Disabled"},
		{"mlx5_2", "1", "InfiniBand", "2: INIT", "5: LinkUp"},
		{"siw0", "1", "Ethernet", "4: ACTIVE", "5: LinkUp"},
	} {
		write(t, h.class("infiniband", p.device), "node_guid", "0002:c903:000b:6520", "node_type", "1: CA")
		port := h.class("infiniband", p.device, "ports", p.port)
		write(t, port, "link_layer", p.link, "state", p.state, "phys_state", p.physical, "lid", fmt.Sprintf("%#x", 16+i))
		var netDevice string
		if p.link == "Ethernet" {
			netDevice = fmt.Sprint("eth", i)
		}
		writeGID(t, port, 0, fmt.Sprintf("fe80::2:c903:b:%d", 6521+i), v1, netDevice)
	}
	write(t, h.class("infiniband", "siw0"), "node_type", "4: RNIC")

	const address = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0b:65:22"
	write(t, h.class("net", "ib1"), "type", "32", "address", address, "ifindex", "5", "iflink", "5")
	write(t, h.class("net", "ibp3s0d1"), "type", "32", "address", address, "ifindex", "7", "iflink", "7")
	write(t, h.class("net", "ib1.8001"), "type", "32", "address", address, "ifindex", "6", "iflink", "5", "pkey", "0x8001")
	write(t, h.class("net", "eth4"), "type", "1")
	return h
}

func TestIsDevice(t *testing.T) {
	h := fakeHost(t)
	for want, names := range map[bool][]string{
		true:  {"mlx5_0", "mlx5_1", "mlx5_0:1", "mlx5_0/1", "absent:1", "absent/1", "mlx5_0:", "ib1", "ib1.8001", "ibp5s0", "ibp3s0d1"},
		false: {"", "eth4", "absent", "192.0.2.1", "192.0.2.1/24", "2001:db8::1", "fe80::1%eth4", "::1"},
	} {
		for _, name := range names {
			if h.isDevice(name) != want {
				t.Errorf("isDevice(%q) = %t", name, !want)
			}
		}
	}
}

func TestChoosePort(t *testing.T) {
	h := fakeHost(t)
	for name, want := range map[string]string{
		"mlx4_0:1": "mlx4_0:1",
		"mlx4_0/2": "mlx4_0:2",
		"mlx5_0":   "mlx5_0:1",
		"ibp5s0":   "ibp5s0:2",
		"ibp5s0:1": "ibp5s0:1", // down, and
		"mlx5_2":   "mlx5_2:1", // without a subnet manager, which are waited for
		"ib1":      "mlx4_0:2",
		"ibp3s0d1": "mlx4_0:2",
	} {
		if p, err := h.choosePort(name); err != nil || p.Name() != want {
			t.Errorf("%q gives %s, %v; want %s", name, p.Name(), err, want)
		}
	}
	for name, want := range map[string][]string{
		"":         {"5 RDMA ports are active", "mlx5_0:1 (RoCE on eth4, ACTIVE)"},
		"mlx4_0":   {"2 RDMA ports are active", "mlx4_0:1 (InfiniBand, ACTIVE), mlx4_0:2"},
		"mlx5_9:1": {`no RDMA port "mlx5_9:1"`, "mlx5_0:1", "mlx5_1:1 (RoCE on eth5, DOWN)"},
		"mlx4_0:0": {"no RDMA port", "mlx4_0:1"},
		"mlx4_0:x": {"no RDMA port", "mlx4_0:1"},
		"mlx5_1":   {"DOWN", "bring eth5 up"},
		"ib1.8001": {"--device mlx4_0:2 --pkey 0x8001"},
		"siw0":     {"iWARP"},
	} {
		_, err := h.choosePort(name)
		wantMessage(t, err, want...)
	}
	_, err := host(t.TempDir()).choosePort("mlx5_0:1")
	wantMessage(t, err, "nor any other", "driver")
}

func TestNoPortOfSeveralIsActive(t *testing.T) {
	h := fakeHost(t)
	write(t, h.class("infiniband", "ibp5s0", "ports", "2"), "state", "1: DOWN")
	_, err := h.choosePort("ibp5s0")
	wantMessage(t, err, "ibp5s0:1 (InfiniBand, DOWN), ibp5s0:2", "cable", "Polling")
}

func TestPortState(t *testing.T) {
	port := fakeHost(t).class("infiniband", "mlx4_0", "ports", "2")
	write(t, port, "sm_lid", "0x101", "sm_sl", "3", "pkeys/0", "0x7fff", "pkeys/1", "0x0000", "pkeys/2", "0x8001")
	want := verbs.PortState{Active: true, GID: port.gids()[0].GID, LID: 17, SMLID: 257, SMSL: 3, PKeys: []verbs.PKey{0x7fff, 0, 0x8001}}
	got := port.state(0)
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
	for key, want := range map[verbs.PKey]int{0xffff: 0, 0x7fff: 0, 0x8001: 2, 0x0001: 2, 0x8002: -1} {
		if index := got.PKeyIndex(key); index != want {
			t.Errorf("%v is at %d, want %d", key, index, want)
		}
	}
}

func TestPortInfo(t *testing.T) {
	h := fakeHost(t)
	write(t, h.class("infiniband_verbs"), "abi_version", "6", "uverbs0/ibdev", "mlx5_0", "uverbs1/ibdev", "mlx4_0")
	write(t, h.class("infiniband_mad"), "issm1/ibdev", "mlx4_0", "issm1/port", "2",
		"umad0/ibdev", "mlx4_0", "umad0/port", "1", "umad1/ibdev", "mlx4_0", "umad1/port", "2")
	write(t, h.class("infiniband"), "mlx4_0/ports/2/cm_rx_msgs/req", "0")
	nodes := dir(h).sub("dev", "infiniband")
	write(t, nodes, "uverbs1", "", "umad1", "")

	got, err := h.choosePort("mlx4_0:2")
	check(t, err)
	want := PortInfo{
		Device: "mlx4_0", Number: 2, State: "ACTIVE", PhysicalState: "LinkUp",
		LinkLayer: verbs.InfiniBand, GUID: 0x0002c903000b6520, LID: 17, KernelCM: true,
		Verbs: Node{Path: string(nodes.sub("uverbs1"))}, UMAD: Node{Path: string(nodes.sub("umad1"))},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}

	got, err = h.choosePort("mlx5_0")
	check(t, err)
	wantMessage(t, got.Verbs.Err, "uverbs0 is missing", "container")
	wantMessage(t, got.UMAD.Err, "mlx5_0:1", "modprobe ib_umad")
}

func TestChooseGID(t *testing.T) {
	port := dir(t.TempDir())
	p := PortInfo{Device: "mlx5_0", Number: 1, LinkLayer: verbs.Ethernet, NetDevice: "eth0"}
	choose := func(index *int) (GIDEntry, error) {
		p.GIDs = port.gids()
		return chooseGID(p, index, func(netDevice string) []netip.Addr {
			if netDevice != "eth0" {
				return nil
			}
			return []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")}
		})
	}

	writeGID(t, port, 0, "fe80::1", v1, "eth0")
	writeGID(t, port, 1, "::", "", "")
	_, err := choose(nil)
	wantMessage(t, err, "no RoCEv2 GID", "give eth0 an IP address", "0 (fe80::1, RoCEv1)")

	// Each is preferred to those before it, and to its own RoCEv1 twin.
	for i, e := range []struct{ ip, netDevice string }{
		{"fe80::1", "eth0"},
		{"2001:db8::", "eth0"},
		{"198.51.100.1", "eth0.7"},
		{"192.0.2.2", "eth0"},
		{"192.0.2.1", "eth0"},
	} {
		index := 3 + 4*i
		writeGID(t, port, index-1, e.ip, v1, e.netDevice)
		writeGID(t, port, index, e.ip, v2, e.netDevice)
		if got, err := choose(nil); err != nil || got.Index != index || got.GID.Addr().String() != e.ip {
			t.Errorf("got %+v, %v; want %s at %d", got, err, e.ip, index)
		}
	}

	if got, err := choose(new(2)); err != nil || got.Index != 2 {
		t.Errorf("index 2 gives %+v, %v", got, err)
	}
	for _, index := range []int{-1, 1, 300} {
		_, err = choose(&index)
		wantMessage(t, err, fmt.Sprint("no GID at index ", index), "19 (192.0.2.1, RoCEv2)")
	}
}

func TestInfiniBandUsesFirstGID(t *testing.T) {
	port := dir(t.TempDir())
	writeGID(t, port, 0, "fe80::2:c903:b:6521", v1, "")
	writeGID(t, port, 1, "fe80::", v1, "")
	writeGID(t, port, 2, "fe80::9", v1, "")
	p := PortInfo{LinkLayer: verbs.InfiniBand, GIDs: port.gids()}
	if got, err := chooseGID(p, nil, nil); err != nil || got.Index != 0 || len(p.GIDs) != 2 {
		t.Errorf("got %+v, %v from %+v", got, err, p.GIDs)
	}
}

func TestFindGIDAfterItMoves(t *testing.T) {
	port := dir(t.TempDir())
	writeGID(t, port, 3, "192.0.2.1", v2, "eth0")
	ours := port.gids()[0]

	writeGID(t, port, 3, "192.0.2.1", v1, "eth0")
	_, err := port.findGID(ours)
	wantMessage(t, err, "no longer has", "192.0.2.1")

	writeGID(t, port, 5, "192.0.2.1", v2, "eth0")
	if index, err := port.findGID(ours); index != 5 || err != nil {
		t.Errorf("got index %d, %v", index, err)
	}
}

func TestPKeyIndex(t *testing.T) {
	port := dir(t.TempDir())
	write(t, port.sub("pkeys"), "0", "0x7fff", "1", "0x0000", "2", "0x0001", "3", "0x8001", "4", "0x8000")
	for key, want := range map[verbs.PKey]uint16{0xffff: 0, 0x7fff: 0, 0x0001: 2, 0x8001: 3} {
		if got, err := port.pkeyIndex(key); got != want || err != nil {
			t.Errorf("%v is at %d, %v; want %d", key, got, err, want)
		}
	}
	for _, key := range []verbs.PKey{0x8002, 0, 0x8000} {
		_, err := port.pkeyIndex(key)
		wantMessage(t, err, key.String(), "[0x7fff 0x0001 0x8001]")
	}
}

func TestCounters(t *testing.T) {
	for driver, names := range map[string][3]string{
		"mlx5": {"out_of_buffer", "rnr_nak_retry_err", "local_ack_timeout_err"},
		"rxe":  {"send_rnr_err", "rcvd_rnr_err", "completer_retry_err"},
	} {
		port := dir(t.TempDir())
		set := func(a, b, c string) { write(t, port.sub("hw_counters"), names[0], a, names[1], b, names[2], c) }
		set("10", "20", "30")
		counters := findCounters(port)
		expect := func(want [3]uint64) {
			t.Helper()
			c := counters.read()
			if got := [3]uint64{*c.RNRNaksSent, *c.RNRNaksReceived, *c.Retransmits}; got != want || !c.PortWide {
				t.Errorf("%s: got %v, port-wide %t; want %v", driver, got, c.PortWide, want)
			}
		}
		expect([3]uint64{0, 0, 0})
		set("11", "22", "33")
		expect([3]uint64{1, 2, 3})
		set("4", "22", "34") // the first has started again
		expect([3]uint64{5, 2, 4})
	}

	counters := findCounters(dir(t.TempDir()))
	if c := counters.read(); c.RNRNaksSent != nil || c.RNRNaksReceived != nil || c.Retransmits != nil {
		t.Errorf("a port with no counters reports %+v", c)
	}
}
