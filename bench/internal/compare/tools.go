package compare

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"strings"
)

// tool is an outside program.
type tool struct {
	// names are those that it may be installed under.
	names []string
	cure  string
	// versionFlag is empty if it has none, or its version does not matter.
	versionFlag string
}

var (
	iperf3     = &tool{[]string{"iperf3"}, "apt install iperf3", "--version"}
	sockperf   = &tool{[]string{"sockperf"}, "apt install sockperf", "--version"}
	socat      = &tool{[]string{"socat"}, "apt install socat", "-V"}
	ping       = &tool{[]string{"ping"}, "apt install iputils-ping", "-V"}
	nft        = &tool{[]string{"nft"}, "apt install nftables, and put /usr/sbin on the PATH", ""}
	mount      = &tool{[]string{"mount"}, "apt install mount", ""}
	wirefilter = &tool{[]string{"wirefilter"}, "apt install vde-wirefilter", ""}
	vdePlug    = &tool{[]string{"vde_plug"}, "apt install vdeplug", ""}
	wireguard  = &tool{[]string{"wireguard", "wireguard-go"}, "go install golang.zx2c4.com/wireguard@latest, and put it on the PATH", "--version"}
)

func (t *tool) name() string { return t.names[len(t.names)-1] }

func (t *tool) find() (string, error) {
	for _, name := range t.names {
		if file, err := exec.LookPath(name); err == nil {
			return file, nil
		}
	}
	return "", fmt.Errorf("%s is not installed: %s", t.name(), t.cure)
}

var versionNumber = regexp.MustCompile(`\d+(\.\d+)+|\d{8}`)

func (t *tool) version(ctx context.Context) string {
	file, _ := t.find()
	out, _ := command(ctx, file, t.versionFlag).CombinedOutput() // sockperf fails after it has answered
	return strings.TrimSpace(t.name() + " " + versionNumber.FindString(string(out)))
}
