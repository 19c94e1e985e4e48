package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/lab"
	"github.com/ipoibd/ipoibd/test/need"
)

const vrrpInstance = `
vrrp_instance v%[1]d {
	interface ibcm0
	virtual_router_id %[1]d
	priority %d
	advert_int 0.2
	%s
	virtual_ipaddress {
		%s
	}
}
`

// keepalived runs VRRP for both addresses of floating.
func (n *node) keepalived(floating *node, priority int, option string) *lab.Process {
	dir := n.t.TempDir()
	config := "global_defs {\n\tvrrp_version 3\n}\n" +
		fmt.Sprintf(vrrpInstance, 4, priority, option, floating.v4+"/24") +
		fmt.Sprintf(vrrpInstance, 6, priority, option, floating.v6+"/64")
	lab.Check(n.t, os.WriteFile(filepath.Join(dir, "conf"), []byte(config), 0o600))
	p := lab.Start(n.t, n.Host, "env", "TMPDIR="+dir, "keepalived", "--dont-fork", "--log-console", "--no-syslog", "--vrrp", "--dont-respawn",
		"--use-file", dir+"/conf", "--pid", dir+"/pid", "--vrrp_pid", dir+"/vrrp.pid")
	n.t.Cleanup(func() { _ = p.Stop(syscall.SIGTERM) }) // so that it ends its child
	return p
}

func TestKeepalivedMovesAnAddress(t *testing.T) {
	t.Parallel()
	need.Tools(t, "keepalived")
	for _, option := range []string{"", "use_vmac"} {
		t.Run("with "+option, func(t *testing.T) {
			t.Parallel()
			nodes := bridging(t, 3, 0, "")
			first, second, third := nodes[0], nodes[1], nodes[2]
			floating := &node{v4: "198.51.100.100", v6: "2001:db8:1b::100"}
			follow := func(owner *node, event string) {
				t.Helper()
				began, mac := time.Now(), owner.mac()
				for _, ip := range []string{floating.v4, floating.v6} {
					lab.Eventually(t, patience, func() error {
						_, err := third.try("ping -n -c 1 -W 0.05 " + ip)
						if entry := third.run("ip neigh show " + ip); !strings.Contains(entry, mac) {
							return fmt.Errorf("not at %s: %s", mac, entry)
						}
						return err
					})
				}
				t.Logf("%s: both addresses answer from their owner after %v", event, time.Since(began).Round(time.Millisecond))
				transfer(third, owner, floating.v4, 1<<16)
				transfer(third, owner, floating.v6, 1<<16)
			}
			second.keepalived(floating, 100, option)
			follow(second, "start")
			master := first.keepalived(floating, 200, option)
			follow(first, "a host of higher priority starts")
			lab.Check(t, master.Cmd.Process.Signal(syscall.SIGTERM))
			follow(second, "its keepalived stops")
			_ = master.Wait()
			first.keepalived(floating, 200, option)
			follow(first, "it starts again")
			first.kill()
			follow(second, "its daemon is killed")
		})
	}
}
