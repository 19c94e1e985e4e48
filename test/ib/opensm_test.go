//go:build ib

package ib

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/verbs"
)

// defaultPartition is what OpenSM has without a file. Its broadcast group's MTU is 2048.
const defaultPartition = "Default=0x7fff, ipoib : ALL=full;"

// startSM starts OpenSM with its defaults and these lines as its partitions.conf, or else
// the default partition. It returns when the subnet is up. LIDs last from one start to the next.
func (s *subnet) startSM(partitions ...string) {
	s.t.Helper()
	s.sm = s.b.start(`cd %s; echo $$ >opensm.pid; echo '%s' >partitions.conf; echo '%s' >opensm.conf
		OSM_CACHE_DIR=. OSM_TMP_DIR=. exec opensm --config opensm.conf --Pconfig partitions.conf --log_file opensm.log`,
		scratch, partitionsConf(partitions), s.smConfig)
	// Without a manager, ib_ipoib takes many seconds to leave its groups.
	sm := s.sm
	s.t.Cleanup(func() {
		if !sm.Ended() {
			s.onBoth("[ ! -e /sys/module/ib_ipoib ] || " + unload)
		}
	})
	s.sm.Await(s.t, rig.Patience, "Entering MASTER state")
	s.awaitPorts("ACTIVE")
}

func partitionsConf(lines []string) string {
	if len(lines) == 0 {
		return defaultPartition
	}
	return strings.Join(lines, "\n")
}

func (s *subnet) stopSM() {
	s.t.Helper()
	lab.Check(s.t, s.sm.Stop(syscall.SIGTERM))
}

// sweep has OpenSM look at the subnet now. With no switch to send it a trap, it would wait for its timer.
func (s *subnet) sweep() {
	s.t.Helper()
	s.b.run("read pid <%s/opensm.pid; kill -HUP $pid", scratch)
}

// repartition gives the running OpenSM another partitions.conf. It does not wait for the effect.
func (s *subnet) repartition(partitions ...string) {
	s.t.Helper()
	s.b.write("partitions.conf", partitionsConf(partitions))
	s.sweep()
}

// moveLIDs restarts OpenSM, which gives the ports these LIDs.
func (s *subnet) moveLIDs(a, b verbs.LID) {
	s.t.Helper()
	s.stopSM()
	const entry = "%s 0x%04x 0x%04[2]x\n\n"
	s.b.write("guid2lid", fmt.Sprintf(entry, s.a.guid, uint16(a))+fmt.Sprintf(entry, s.b.guid, uint16(b)))
	s.startSM()
	for g, lid := range map[*guest]verbs.LID{s.a: a, s.b: b} {
		await(s.t, func() error { return equal(g.run("cat %s/lid", port), fmt.Sprintf("%#x\n", uint16(lid))) })
	}
}

// The join states of a MCMemberRecord, as saquery prints them.
const notJoined, joinedFully, joinedToSend = "", "0x1", "0x4"

// awaitJoinState waits until saquery says this of a port's membership of a group.
func (s *subnet) awaitJoinState(g *guest, mgid, want string) {
	s.t.Helper()
	gid := strings.TrimSpace(g.run("cat %s/gids/0", port))
	await(s.t, func() error {
		out, err := s.b.try("saquery --smkey 1 MCMR --mgid %s --gid %s", mgid, gid)
		if err != nil {
			return err
		}
		got := notJoined
		if m := regexp.MustCompile(`JoinState\.+(\S+)`).FindStringSubmatch(out); m != nil {
			got = m[1]
		}
		if got != want {
			return fmt.Errorf("OpenSM has %s in %s with the state %q, not %q", gid, mgid, got, want)
		}
		return nil
	})
}
