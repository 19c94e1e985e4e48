package e2e

import (
	"encoding/json"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
)

// ipoibd returns the command that runs the binary with args.
func ipoibd(args string) string { return lab.Binary + " " + args }

func TestVersionAndHelp(t *testing.T) {
	t.Parallel()
	for args, parts := range map[string][]string{
		"--version":   {"ipoibd ", "(go1."},
		"":            {"Usage:", "Examples:", "run ", "status ", "demo "},
		"--help":      {"Usage:", "Examples:", "--version"},
		"help status": {"Examples:", "--json"},
		"demo -h":     {"Examples:", "--stall", "--congestion"},
		"run --help": {
			"Examples:", "--device", "--addr", "--peer", "--keep", "--mode", "--mtu", "--path-mtu", "--pkey",
			"--srq-policy", "--srq-size", "--srq-memory", "--rnr-timer", "--rnr-retry", "--ack-timeout", "--retry",
		},
	} {
		out, err := exec.Command(lab.Binary, strings.Fields(args)...).Output()
		if err != nil {
			t.Errorf("ipoibd %s: %v", args, err)
		}
		contains(t, string(out), parts...)
	}
}

func TestValuesAsPeopleTypeThem(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1].start("--pkey 0x80ab")
	a.daemon = lab.Start(t, a.Host, lab.Binary, "run", "--device", " eth0\r\n", "--addr", "198.51.100.1/24, 2001:DB8:1B::1/64\r",
		"--mode", "Connected", "--pkey", "0X80AB ", "--srq-policy", "FIXED", "--srq-memory", "64 mb", "--peer", " 192.0.2.2 ")
	a.daemon.Await(t, patience, "msg=ready")
	a.ping(b.v4)
	a.ping(b.v6)
	contains(t, a.run(ipoibd("status")), "fixed", "of 64MiB")
}

func TestExitLeavesNothing(t *testing.T) {
	t.Parallel()
	n := jumbo.hosts(t, 1)[0]
	before := n.belongings()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGKILL} {
		n.start("")
		contains(t, n.run("ip addr show ibcm0"), "LOWER_UP", "mtu 65520", n.v4+"/24", n.v6+"/64")
		if err := n.daemon.Stop(signal); err != nil && signal != syscall.SIGKILL {
			t.Errorf("%v: %v", signal, err)
		}
		if after := n.belongings(); after != before {
			t.Errorf("%v: the host had\n%s\nand has\n%s", signal, before, after)
		}
	}

	n.start("")
	n.run("ip link delete ibcm0")
	n.daemon.Await(t, patience, "the interface was deleted")
	lab.Check(t, n.daemon.Wait())
}

func TestKeepLeavesAddressesAndRoutes(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "--keep", "")
	b.run("ip addr add 203.0.113.1/32 dev lo")
	a.run("ip route add 203.0.113.0/24 via " + b.v4)
	a.stop()
	contains(t, a.run("ip addr show ibcm0"), "NO-CARRIER", a.v4, a.v6)
	a.daemon = lab.Daemon(t, a.Host, "--device eth0 --keep")
	a.ping("203.0.113.1")
	a.ping(b.v6)
}

func TestStatus(t *testing.T) {
	t.Parallel()
	nodes := jumbo.hosts(t, 2)
	a, b := nodes[0], nodes[1].start("")
	a.refuses([]string{lab.Binary, "status"}, "no daemon runs in this network namespace", "ipoibd run")
	a.start("")
	a.ping("-s 60000 " + b.v4)
	contains(t, a.run(ipoibd("status")), "ibcm0", "Active", "eth0", "connected, MTU 65520", a.mac(), b.mac(), b.outer)
	a.refuses([]string{lab.Binary, "status", "ibcm7"}, "ibcm7", "ask for ibcm0")

	a.run("ip addr add 192.0.2.101/24 dev eth0")
	lab.Daemon(t, a.Host, "storage --device 192.0.2.101 --pkey 0x8001")
	contains(t, a.run(ipoibd("status")), "'ibcm0'", "'storage'")
	if s := lab.ParseStatus(t, a.run(ipoibd("status storage --json"))); s.Name != "storage" || s.PKey != 0x8001 || s.Carrier {
		t.Errorf("want storage, which is down, in partition 0x8001: %+v", s)
	}
}

// Other programs depend on these names and types, so they are spelt out here, and not taken from the code.
func TestStatusJSON(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	a.ping("-s 60000 " + b.v4)
	text := json.RawMessage(a.run(ipoibd("status --json")))
	const number = `\d+`
	for path, pattern := range map[string]string{
		"name": `"ibcm0"`, "provider": `"soft"`, "device": `"eth0"`, "mac": `"` + a.mac() + `"`,
		"address": `"80(:[0-9a-f]{2}){3}(:00){10}:ff:ff:c0:00:02:01"`, "gid": `"::ffff:192.0.2.1"`,
		"qpn": number, "pkey": "65535", "mode": `"connected"`, "mtu": "65520", "carrier": "true",

		"srq.policy": `"credits"`, "srq.posted": number, "srq.target": number, "srq.granted": number, "srq.open_window_bytes": "0",
		"srq.uncovered_bytes": "0", "srq.memory_bytes": number, "srq.memory_limit_bytes": "268435456",

		"counters.rnr_naks_sent": "0", "counters.rnr_naks_received": "0", "counters.rnr_retry_exceeded": "0",
		"counters.retry_exceeded": number, "counters.retransmits": number, "counters.reconnects": number,
		"drops.bad_pkey": "0",

		"peers.mac": `"` + b.mac() + `"`, "peers.gid": `"::ffff:192.0.2.2"`, "peers.qpn": number,
		"peers.transport": `"rc"`, "peers.state": `"connected"`, "peers.path_mtu": "4096", "peers.mtu": "65520",
		"peers.outbound.credits": "true",
	} {
		if got := lookUp(t, text, "interfaces."+path); !regexp.MustCompile("^" + pattern + "$").Match(got) {
			t.Errorf("%s is %q, want %s", path, got, pattern)
		}
	}
}

// lookUp follows names with dots between them, through objects and lists of one object.
func lookUp(t *testing.T, value json.RawMessage, path string) json.RawMessage {
	t.Helper()
	for name := range strings.SplitSeq(path, ".") {
		var list []json.RawMessage
		if json.Unmarshal(value, &list) == nil && len(list) == 1 {
			value = list[0]
		}
		var object map[string]json.RawMessage
		lab.Check(t, json.Unmarshal(value, &object))
		value = object[name]
	}
	return value
}
