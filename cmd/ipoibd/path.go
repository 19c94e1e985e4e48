package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/app/pathquery"
	"github.com/ipoibd/ipoibd/verbs"
)

type pathCommand struct {
	GID    portGID      `arg:"" name:"gid" help:"The far port, like fe80::2:c903:b:6521, or an IPoIB interface's 20-byte address."`
	Device string       `short:"d" aliases:"ib-dev" placeholder:"DEV" predictor:"device" help:"The port to ask from, like mlx5_0:1 (the first active InfiniBand port)."`
	Port   ibPort       `embed:""`
	PKey   verbs.PKey   `name:"pkey" default:"0xffff" placeholder:"KEY" help:"Partition, like 0x8001 (${default})."`
	SL     serviceLevel `name:"sl" short:"S" placeholder:"N" help:"Ask for this service level, as run --sl does."`
	Pathd  portGID      `placeholder:"GID" help:"Ask the path cache service on this port first."`
	JSON   bool         `help:"Print JSON."`
}

func (*pathCommand) Help() string {
	return `It needs libibumad and the right to open the port's umad device, but no daemon.

Examples:

	ipoibd path fe80::2:c903:b:6521
	ipoibd path fe80::2:c903:b:6521 --pkey 0x8001 --json | jq .dlid`
}

// portGID is the GID of an InfiniBand port.
type portGID verbs.GID

// UnmarshalText also takes the GID from a link address, as `ip neighbour` shows it.
func (g *portGID) UnmarshalText(text []byte) error {
	const linkAddressLen = 20
	s := strings.TrimSpace(string(text))
	a, _ := netip.ParseAddr(s)
	if link, _ := net.ParseMAC(s); len(link) == linkAddressLen {
		a, _ = netip.AddrFromSlice(link[linkAddressLen-len(g):])
	}
	switch {
	case !a.IsValid():
		return fmt.Errorf("%q is not a GID: write it like fe80::2:c903:b:6521, the subnet's prefix and then the port's GUID", s)
	case a.Unmap().Is4():
		return fmt.Errorf("%s is an IPv4 address, not an InfiniBand GID: ipoibd status shows the GIDs of peers", s)
	case a.IsMulticast() || a.IsUnspecified():
		return fmt.Errorf("%s is not the GID of a port, and paths lead only to ports", s)
	}
	*g = a.As16()
	return nil
}

type pathReport struct {
	Device       string        `json:"device"`
	DGID         verbs.GID     `json:"dgid"`
	SGID         verbs.GID     `json:"sgid"`
	DLID         verbs.LID     `json:"dlid"`
	SLID         verbs.LID     `json:"slid"`
	SL           uint8         `json:"sl"`
	MTU          int           `json:"mtu"`
	PKey         verbs.PKey    `json:"pkey"`
	HopLimit     uint8         `json:"hop_limit"`
	TrafficClass uint8         `json:"traffic_class"`
	FlowLabel    uint32        `json:"flow_label"`
	Rate         uint8         `json:"rate"`
	PacketLife   verbs.Timeout `json:"packet_life"`
	AnsweredBy   string        `json:"answered_by"`
}

func (c *pathCommand) Validate() error { return c.Port.addTo(&c.Device) }

func (c *pathCommand) Run(ctx context.Context) error {
	a, err := pathquery.Ask(ctx, c.Device, sa.PathKey{DGID: verbs.GID(c.GID), PKey: c.PKey, SL: verbs.Optional(c.SL)}, verbs.GID(c.Pathd))
	if err != nil {
		return err
	}
	if a.Bypassed != nil {
		fmt.Fprintln(os.Stderr, "ipoibd:", a.Bypassed)
	}
	if !c.JSON {
		return printPath(os.Stdout, a)
	}
	r := pathReport{
		Device: a.Device, DGID: a.DGID, SGID: a.Port.GID, DLID: a.DLID, SLID: a.SLID, SL: a.SL, MTU: a.MTU.Bytes(), PKey: a.PKey,
		HopLimit: a.HopLimit, TrafficClass: a.TrafficClass, FlowLabel: a.FlowLabel, Rate: a.Rate, PacketLife: a.PacketLife, AnsweredBy: "sa",
	}
	if a.Supplied {
		r.AnsweredBy = "pathd"
	}
	out := json.NewEncoder(os.Stdout)
	out.SetIndent("", "  ")
	return out.Encode(r)
}

func printPath(out io.Writer, a pathquery.Answer) error {
	via, by := "", fmt.Sprintf("the subnet administrator at LID %d", a.Port.SMLID)
	if a.Global {
		via = " (a router)"
	}
	if a.Supplied {
		by = "pathd"
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	line := func(label, format string, values ...any) {
		_, _ = fmt.Fprintf(table, label+"\t"+format+"\n", values...)
	}
	line("to", "%v, LID %d%s", a.DGID, a.DLID, via)
	line("from", "%v, LID %d (%s)", a.Port.GID, a.SLID, a.Device)
	line("path", "MTU %v, SL %d, P_Key %v, rate code %d, packet life %v", a.MTU, a.SL, a.PKey, a.Rate, a.PacketLife)
	line("GRH", "hop limit %d, traffic class %d, flow label %d", a.HopLimit, a.TrafficClass, a.FlowLabel)
	line("answered by", "%s", by)
	return table.Flush()
}
