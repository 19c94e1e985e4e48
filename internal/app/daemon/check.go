package daemon

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/tuntap"
)

// ConfigError is the fault of one config among several.
type ConfigError struct {
	// Index is the config's place in the list. Of two that conflict, it is the later.
	Index int
	// Setting is "name", or a flag of `ipoibd run` without its dashes, or empty if no one setting is at fault.
	Setting string
	Err     error
}

func (e *ConfigError) Error() string { return e.Err.Error() }
func (e *ConfigError) Unwrap() error { return e.Err }

// inSetting blames a setting for err, unless that is nil. The index is added later.
func inSetting(setting string, err error) error {
	if err == nil {
		return nil
	}
	return &ConfigError{Setting: setting, Err: err}
}

// Check finds what is wrong with configs, alone or together, without a look at the
// system. So it does not know that two spellings of a device can mean one port.
// An error about one of them is a [*ConfigError].
func Check(configs []Config) error {
	if len(configs) == 0 {
		return errors.New("there is no interface to run: describe at least one")
	}
	for n, c := range configs {
		if setting, err := c.check(); err != nil {
			return &ConfigError{n, setting, err}
		}
		var sharing []*Config
		for _, earlier := range configs[:n] {
			if c.Name == earlier.Name {
				return &ConfigError{n, "name", fmt.Errorf("two interfaces are named %s: give each a name of its own", c.Name)}
			}
			if c.spelling() == earlier.spelling() {
				sharing = append(sharing, &earlier)
			}
		}
		if setting, err := c.checkSharing(sharing); err != nil {
			return &ConfigError{n, setting, err}
		}
	}
	return nil
}

func (c *Config) check() (setting string, _ error) {
	tap := tuntap.Config{Name: c.Name}
	if err := tap.Check(); err != nil {
		return "name", err
	}
	if tap.MTU = c.MTU; tap.Check() != nil {
		return "mtu", tap.Check()
	}
	for _, peer := range c.Peers {
		if err := CheckPeer(peer); err != nil {
			return "peer", err
		}
	}
	tap.Addrs = c.Addrs
	return "addr", tap.Check()
}

// checkSharing returns why c cannot be on one port with others.
func (c *Config) checkSharing(others []*Config) (setting string, _ error) {
	for _, other := range others {
		if setting, err := c.checkPair(other); err != nil {
			return setting, err
		}
	}
	return "", nil
}

func (c *Config) checkPair(other *Config) (setting string, _ error) {
	switch {
	case c.Interface.PKey.Full() == other.Interface.PKey.Full():
		return "pkey", fmt.Errorf("%s and %s are both in partition %v of %s: give one another pkey or another device",
			other.Name, c.Name, c.Interface.PKey.Full(), c.Device)
	case c.NoOffload != other.NoOffload:
		setting = "no-udp-offload"
	case c.CM != other.CM:
		setting = "cm"
	case c.Pathd != other.Pathd:
		setting = "pathd"
	case c.PathdKeyFile != other.PathdKeyFile:
		setting = "pathd-key-file"
	default:
		return "", nil
	}
	return setting, fmt.Errorf("%s and %s share %s and differ in %s, which holds for a whole port: give both the same", other.Name, c.Name, c.Device, setting)
}

// spelling is how a config names its port.
type spelling struct {
	device   string
	gidIndex int
}

func (c *Config) spelling() spelling {
	s := spelling{strings.TrimSpace(c.Device), -1}
	if addr, err := netip.ParseAddr(s.device); err == nil {
		s.device = addr.Unmap().String()
	} else {
		s.device = strings.ReplaceAll(s.device, "/", ":")
	}
	if c.GIDIndex != nil {
		s.gidIndex = *c.GIDIndex
	}
	return s
}

// sameQueues reports whether one datapath interface can go from a to b.
func sameQueues(a, b datapath.Config) bool {
	return a.Mode == b.Mode && a.Workers == b.Workers && a.NoOffload == b.NoOffload && a.PKey == b.PKey && a.SRQ.Policy == b.SRQ.Policy && a.SRQ.Size == b.SRQ.Size && a.SRQ.MemoryLimit == b.SRQ.MemoryLimit
}
