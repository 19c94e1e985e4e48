package e2e

import (
	"bytes"
	"crypto/rand"
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// capture is tcpdump on a node's underlay.
type capture struct {
	at, other *node
	tcpdump   *lab.Process
	file      string
}

// startCapture records what at and other send each other.
func startCapture(at, other *node) *capture {
	t := at.t
	t.Helper()
	need.Tools(t, "ethtool", "tcpdump", "tshark")
	// A veth passes a run of packets as one, which no wire would.
	for _, n := range []*node{at, other} {
		n.run("ethtool -K eth0 tx-udp-segmentation off")
	}
	c := &capture{at: at, other: other, file: filepath.Join(t.TempDir(), "eth0.pcap")}
	c.tcpdump = lab.Start(t, at.Host, "tcpdump", "-i", "eth0", "-Z", "root", "-s", "9100", "-B", "32768", "--immediate-mode", "-U", "-w", c.file, "udp")
	c.tcpdump.Await(t, patience, "listening on")
	return c
}

// stop ends the capture once all that was sent so far is in its file.
func (c *capture) stop() {
	t := c.at.t
	t.Helper()
	marker := []byte(rand.Text())
	lab.Eventually(t, patience, func() error {
		if data, _ := os.ReadFile(c.file); bytes.Contains(data, marker) {
			return nil
		}
		conn := c.at.dial("udp", net.JoinHostPort(c.other.outer, "9"))
		_, err := conn.Write(marker)
		return errors.Join(errors.New("the capture lacks its end marker"), err)
	})
	lab.Check(t, c.tcpdump.Stop(syscall.SIGINT))
	contains(t, c.tcpdump.Output(), "\n0 packets dropped by kernel")
}

// record is a packet's fields by tshark's names. A field that occurs in several
// layers has the value of the innermost.
type record map[string]string

// decode returns fields of the RoCEv2 packets that pass a display filter.
func (c *capture) decode(t *testing.T, filter string, fields ...string) (records []record) {
	t.Helper()
	args := []string{"-n", "-r", c.file, "-Y", "udp.dstport == 4791 && (" + filter + ")", "-T", "fields", "-E", "occurrence=l"}
	// These two guess that the later packets of a message are theirs. The first then
	// fails on any last packet of 12 bytes or fewer, and calls it malformed.
	args = append(args, "--disable-protocol", "rpcordma", "--disable-protocol", "infiniband_sdp")
	args = append(args, "-o", "tcp.check_checksum:TRUE")
	for _, f := range fields {
		args = append(args, "-e", f)
	}
	var complaints bytes.Buffer
	tshark := exec.Command("tshark", args...)
	tshark.Stderr = &complaints
	out, err := tshark.Output()
	if err != nil {
		t.Fatalf("tshark: %v: %s", err, &complaints)
	}
	for line := range strings.Lines(string(out)) {
		r := record{}
		for i, value := range strings.Split(strings.TrimSuffix(line, "\n"), "\t") {
			r[fields[i]] = value
		}
		records = append(records, r)
	}
	return records
}

// isSet reads a flag, which tshark's releases print in different ways.
func (r record) isSet(field string) bool { return r[field] == "1" || r[field] == "True" }
