// Package daemon assembles providers, the datapath and TAPs into running interfaces.
package daemon

import (
	"log/slog"
	"net/netip"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/internal/app/provider"
	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/verbs"
)

// Config describes one interface and the port beneath it.
type Config struct {
	Name  string
	Addrs []netip.Prefix
	MTU   int // 0 for what suits the mode
	Keep  bool
	Up    bool // even without Addrs

	Device    string
	GIDIndex  *int           // cards only
	Peers     []string       // on Ethernet only
	Allow     []netip.Prefix // embedded engine only
	NoOffload bool           // embedded engine only
	CM        datapath.CMTransport
	// Pathd is the GID of a path cache service, or zero. The file, if named, holds its key.
	Pathd        verbs.GID
	PathdKeyFile string
	pathdKey     pathd.Key

	parent *Config // of a child, whose TAP somebody else has made

	Interface datapath.Config
	// Budget is the memory of the process. Nil limits nothing.
	Budget *budget.Budget
	// Log is for Start. A group has one of its own.
	Log *slog.Logger
	// NoCensus is for a host that has had no TCP connection yet, and so needs none.
	NoCensus bool
	// Wrap, if set, stands between the datapath and the provider, to inject faults.
	Wrap func(verbs.Device) verbs.Device
	// Open, if set, gives the device in the provider's place.
	Open func(provider.Config) (verbs.Device, error)
}

// Daemon is a [Group] that starts with one interface. Status and Last are of that, until Apply replaces it.
type Daemon struct {
	*Group
	only *attachment
}

// Start is [StartGroup] for one interface, which may not wait.
func Start(c Config) (*Daemon, error) {
	g, err := StartGroup([]Config{c}, c.Log)
	if err != nil {
		return nil, err
	}
	only := g.ifaces[0]
	if only.attached() == nil {
		g.shutDown()
		g.release()
		return nil, only.why
	}
	return &Daemon{g, only.attached()}, nil
}

// Status returns a snapshot of the interface. It is for any goroutine, while Run runs.
func (d *Daemon) Status() (datapath.Status, error) { return d.only.status() }

// Last returns the interface as it was at the end. Run must have returned.
func (d *Daemon) Last() datapath.Status { return d.only.ifc.Last() }
