//go:build fabric

package pathquery_test

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/ibsim"
	"github.com/ipoibd/ipoibd/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const host1, host2 = "fe80::2:c903:0:11", "fe80::2:c903:0:21"

var saqueryField = regexp.MustCompile(`(\w+)\.{2,}(\S+)`)

// saquery returns that program's path, under the names of our JSON.
func saquery(t *testing.T, s *ibsim.Subnet, gid, pkey string) map[string]any {
	out := s.Run("host1", "saquery", "--sgid-to-dgid", host1+"-"+gid, "--pkey", pkey)
	text := map[string]string{}
	for _, match := range saqueryField.FindAllStringSubmatch(out, -1) {
		text[match[1]] = match[2]
	}
	number := func(name string) uint64 {
		n, err := strconv.ParseUint(text[name], 0, 32)
		if err != nil {
			t.Fatalf("no %s in %s", name, out)
		}
		return n
	}
	return map[string]any{
		"dgid": text["dgid"], "sgid": text["sgid"], "dlid": number("dlid"), "slid": number("slid"), "sl": number("sl"),
		"mtu": 128 << (number("mtu") & 0x3f), "pkey": number("pkey"), "hop_limit": number("hop_flow_raw") & 0xff,
		"traffic_class": number("tclass"), "rate": number("rate") & 0x3f, "packet_life": number("pkt_life") & 0x3f,
	}
}

func TestPathAgreesWithSaquery(t *testing.T) {
	s := ibsim.Start(t)
	for _, c := range []struct{ name, gid, pkey, shows string }{
		{"local", host2, "0xffff", "MTU 2048"},
		{"second partition", host2, "0x8001", "P_Key 0x8001"},
		{"1K", "fe80::2:c903:0:4001", "0xffff", "MTU 1024"},
		{"routed", "fec0:0:0:2::77", "0xffff", "(a router)"},
		{"loopback", host1, "0xffff", "packet life 0"},
	} {
		var got map[string]any
		out := s.Run("host1", lab.Binary, "path", c.gid, "--pkey", c.pkey, "--json")
		lab.Check(t, json.Unmarshal([]byte(out), &got))
		for name, want := range saquery(t, s, c.gid, c.pkey) {
			if fmt.Sprint(got[name]) != fmt.Sprint(want) {
				t.Errorf("%s: %s is %v, and saquery says %v", c.name, name, got[name], want)
			}
		}
		text := s.Run("host1", lab.Binary, "path", c.gid, "--pkey", c.pkey, "--device", got["device"].(string))
		if got["answered_by"] != "sa" || !strings.Contains(text, c.shows) || !strings.Contains(text, "subnet administrator") {
			t.Errorf("%s: got %s%s", c.name, out, text)
		}
		t.Logf("%s:\n%s", c.name, text)
	}
}

func TestPathSaysWhatIsWrong(t *testing.T) {
	s := ibsim.Start(t)
	fails := func(want string, args ...string) {
		t.Helper()
		cmd := s.Command("host1", lab.Binary, append([]string{"path"}, args...)...)
		if out, _ := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != 1 || !strings.Contains(string(out), want) {
			t.Errorf("%v: %v: %s", args, cmd.ProcessState, out)
		}
	}
	fails("no path (status 0x0300, no records)", "fe80::2:c903:0:999")
	fails("no path", "fec0:0:0:9::1")
	fails("P_Key 0x8002 is not in the table", host2, "--pkey", "0x8002")
	fails(`no RDMA port "absent"`, host2, "--device", "absent")
	fails("write it like mlx5_0", host2, "--device", "ibsim0:x")
	s.StopSM()
	fails("does not answer", host2)
	s.Console(`Clear "host1"`)
	fails("is not active", host2)
}

func TestPathAsksForAServiceLevel(t *testing.T) {
	s := ibsim.Start(t)
	if out := s.Run("host1", lab.Binary, "path", host2, "--sl", "5"); !strings.Contains(out, "SL 5,") {
		t.Errorf("OpenSM has not granted SL 5:\n%s", out)
	}
}
