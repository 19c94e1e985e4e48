package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

// scrape returns the metrics at port 9791 of n.
func (n *node) scrape() string {
	n.t.Helper()
	var conn net.Conn
	lab.Check(n.t, n.Do(func() (err error) { conn, err = net.Dial("tcp", "127.0.0.1:9791"); return err }))
	defer func() { _ = conn.Close() }()
	_, err := io.WriteString(conn, "GET /metrics HTTP/1.0\r\n\r\n")
	lab.Check(n.t, err)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	lab.Check(n.t, err)
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	lab.Check(n.t, err)
	return string(text)
}

func TestMetricsCountWhatPingSent(t *testing.T) {
	t.Parallel()
	need.Tools(t, "promtool")
	a, b := jumbo.pair(t, "", "--metrics 127.0.0.1:9791")
	a.ping("-s 59972 " + b.v4)
	var text string
	const received = `ipoibd_receive_bytes_total{interface="ibcm0",transport="rc"} (\d+)`
	before := numbers(t, received, b.scrape())[0]
	_, _ = a.try("ping -n -c 3 -i 0.02 -W 0.1 -s 59972 " + b.v4) // the replies may be late
	lab.Eventually(t, patience, func() error {
		text = b.scrape()
		if got := numbers(t, received, text)[0] - before; got < 3*60000 || got%60000 != 0 { // one may be sent twice
			return fmt.Errorf("%d bytes for three packets of 60000", got)
		}
		return nil
	})
	contains(t, text, `ipoibd_carrier{interface="ibcm0"} 1`, `ipoibd_port_retransmits_total{device="eth0",gid="::ffff:192.0.2.2"}`)
	check := exec.Command("promtool", "check", "metrics")
	check.Stdin = strings.NewReader(text)
	if out, err := check.CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, out)
	}
}
