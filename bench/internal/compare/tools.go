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
	// server is the arguments of its server, if it has one, and ready what that writes once it listens.
	server, ready string
}

var (
	iperf3     = &tool{names: []string{"iperf3"}, cure: "apt install iperf3", versionFlag: "--version", server: "--server --forceflush --interval 0", ready: "listening"}
	sockperf   = &tool{names: []string{"sockperf"}, cure: "apt install sockperf", versionFlag: "--version", server: "server --tcp", ready: "to block on socket"}
	socat      = &tool{names: []string{"socat"}, cure: "apt install socat", versionFlag: "-V"}
	ping       = &tool{names: []string{"ping"}, cure: "apt install iputils-ping", versionFlag: "-V"}
	nft        = &tool{names: []string{"nft"}, cure: "apt install nftables, and put /usr/sbin on the PATH"}
	mount      = &tool{names: []string{"mount"}, cure: "apt install mount"}
	wirefilter = &tool{names: []string{"wirefilter"}, cure: "apt install vde-wirefilter"}
	vdePlug    = &tool{names: []string{"vde_plug"}, cure: "apt install vdeplug"}
	wireguard  = &tool{names: []string{"wireguard", "wireguard-go"}, cure: "go install golang.zx2c4.com/wireguard@latest, and put it on the PATH", versionFlag: "--version"}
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
