package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/test/lab"
)

// learnsMTU requires that large packets to addr are refused with ICMP, and that the host's route then has mtu.
func (n *node) learnsMTU(addr string, mtu int) {
	n.t.Helper()
	lab.Eventually(n.t, patience, func() error {
		out, _ := n.try("ping -n -c 1 -W 1 -M do -s 30000 " + addr)
		if route := n.run("ip route get " + addr); !strings.Contains(route, fmt.Sprintf(" mtu %d ", mtu)) {
			return fmt.Errorf("want MTU %d on the route %s%s", mtu, route, out)
		}
		return nil
	})
}

func TestDatagramMode(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		underlay     underlay
		mtu, ipv6MTU int // IPv6 allows none below 1280, so there the daemon makes fragments
	}{{jumbo, 4092, 4092}, {plain, 1020, 1280}} {
		t.Run("one side, "+c.underlay.name, func(t *testing.T) {
			t.Parallel()
			a, b := c.underlay.pair(t, "", "--mode datagram")
			a.ping("-M dont -s 30000 " + b.v4) // the host does not know the limit yet, so these fragments are the daemon's
			a.learnsMTU(b.v4, c.mtu)
			a.learnsMTU(b.v6, c.ipv6MTU)
			a.ping(fmt.Sprintf("-M do -s %d %s", c.mtu-28, b.v4))
			a.ping(fmt.Sprintf("-M do -s %d %s", c.ipv6MTU-48, b.v6))
			a.ping("-s 30000 " + b.v6)
			transfer(a, b, b.v4, bulk()/8)
			transfer(b, a, a.v6, bulk()/8)
			if p := a.peer(b); p.Transport != datapath.UD || p.MTU != c.mtu {
				t.Errorf("want UD with MTU %d: %+v", c.mtu, p)
			}
		})
		t.Run("both sides, "+c.underlay.name, func(t *testing.T) {
			t.Parallel()
			a, b := c.underlay.pair(t, "--mode datagram", "--mode datagram")
			contains(t, a.run("ip link show ibcm0"), fmt.Sprintf(" mtu %d ", c.ipv6MTU))
			transfer(a, b, b.v4, bulk()/8)
			transfer(b, a, a.v6, bulk()/8)
			a.ping("-s 30000 " + b.v4)
			a.ping("-s 30000 " + b.v6)
			if s := a.status(); s.Mode != datapath.Datagram || s.SRQ.Posted != 0 || a.peer(b).Transport != datapath.UD {
				t.Errorf("want UD and no SRQ: %+v", s)
			}
		})
	}
}

func TestPeerChangesItsMode(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "")
	a.ping("-M do -s 65492 " + b.v4)
	b.kill()
	b.start("--mode datagram")
	a.ping("-M dont -s 30000 " + b.v4)
	a.learnsMTU(b.v4, 4092)
	a.learnsMTU(b.v6, 4092)
	b.kill()
	b.start("")
	b.ping(a.v4) // its ARP has the new flags
	// These leave the host only once it has forgotten what it learned.
	a.ping("-M do -s 65492 " + b.v4)
	a.ping("-M do -s 65472 " + b.v6)
}

func TestDifferentMTUs(t *testing.T) {
	t.Parallel()
	a, b := jumbo.pair(t, "", "--mtu 9000")
	a.ping("-M do -s 8972 " + b.v4)
	a.ping("-M dont -s 30000 " + b.v4)
	a.learnsMTU(b.v4, 9000)
	a.learnsMTU(b.v6, 9000)
	transfer(a, b, b.v6, bulk()/4)
	transfer(b, a, a.v4, bulk()/4)
	for _, p := range []datapath.PeerStatus{a.peer(b), b.peer(a)} {
		if p.Transport != datapath.RC || p.MTU != 9000 {
			t.Errorf("want RC with MTU 9000: %+v", p)
		}
	}
}

func TestPathMTUIsRefusedWithASuggestion(t *testing.T) {
	t.Parallel()
	const flags = "--path-mtu 1024"
	a, b := jumbo.pair(t, "", flags)
	c := startCapture(a, b)
	a.ping("-M do -s 65492 " + b.v4)
	c.stop()
	if p := a.peer(b); p.PathMTU != 1024 {
		t.Errorf("want path MTU 1024: %+v", p)
	}

	const id, mtu, reason = "infiniband.mad.transactionid", "infiniband.cm.req.pppmtu", "infiniband.cm.rej.reason"
	var story []string
	seen := map[string]bool{} // a slow answer draws a second copy of a request, and so of its answer
	for _, r := range c.decode(t, fmt.Sprintf("ip.src == %s && %s || %s", a.outer, mtu, reason), id, mtu, reason) {
		var event string
		if code, err := strconv.ParseUint(r[mtu], 0, 8); err == nil {
			event = fmt.Sprint("REQ ", 128<<code)
		} else {
			code, err = strconv.ParseUint(r[reason], 0, 16)
			lab.Check(t, err)
			event = fmt.Sprint("REJ ", code)
		}
		if key := r[id] + event; !seen[key] {
			seen[key], story = true, append(story, event)
		}
	}
	t.Log(story)
	if want := []string{"REQ 4096", "REJ 26", "REQ 1024"}; !strings.Contains(strings.Join(story, " "), strings.Join(want, " ")) {
		t.Errorf("want %v", want)
	}
}
