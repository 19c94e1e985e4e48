package main

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/conffile"
	"github.com/ipoibd/ipoibd/internal/app/daemon"
)

const (
	maxInterfaces = daemon.MaxInterfaces
	maxListed     = 4096 // values of one key
)

// settings is what a config file, or a command line, means.
type settings struct {
	daemon     daemonFlags
	interfaces []interfaceFlags
	file       *conffile.File // that a daemon has them from, if any
}

func (s *settings) configs() []daemon.Config {
	configs := make([]daemon.Config, len(s.interfaces))
	for i := range s.interfaces {
		configs[i] = s.interfaces[i].config()
	}
	return configs
}

// locate adds the line and the interface to a fault that only the system shows. The
// result is no [*conffile.Error], since the same file may work at the next start.
func (s *settings) locate(err error) error {
	bad, ok := errors.AsType[*daemon.ConfigError](err)
	if !ok || s.file == nil {
		return err
	}
	return fmt.Errorf("%s: line %d: interface %s: %w", s.file.Path, lineOf(s.file.Tables[bad.Index], bad.Setting), s.interfaces[bad.Index].Name, err)
}

// readSettings reads a config file. It looks at no device, and its error is a [*conffile.Error].
func readSettings(path string) (*settings, error) {
	file, err := conffile.Read(path)
	if err != nil {
		return nil, err
	}
	return interpret(file)
}

// interpreter gives a file's keys to the flags of the same names.
type interpreter struct {
	*conffile.File
	settings
	current               interfaceFlags // the table that is being read
	ofDaemon, ofInterface keys
	lines                 map[*kong.Value]int // where the daemon's keys, and the current table's, were set
}

func interpret(file *conffile.File) (*settings, error) {
	in := &interpreter{File: file, lines: map[*kong.Value]int{}}
	in.ofDaemon, in.ofInterface = keysOf(&in.daemon), keysOf(&in.current)
	in.ofDaemon.reset()
	for _, e := range file.Top {
		if key := in.ofInterface.find(e.Key.Text); key != nil {
			return nil, in.Errorf(e.Key.Line, "%s belongs to an interface: put the line [[interface]] above it", key.Name)
		}
		if err := in.entry(e); err != nil {
			return nil, err
		}
	}
	for _, table := range file.Tables {
		if err := in.table(table); err != nil {
			return nil, err
		}
	}
	// An empty file is more often one that is half written than a wish to remove everything.
	if len(in.interfaces) == 0 {
		return nil, in.Errorf(0, `no interface: add the lines [[interface]] and device = "eth0"`)
	}
	if bad, ok := errors.AsType[*daemon.ConfigError](daemon.Check(in.configs())); ok {
		return nil, in.blame(file.Tables[bad.Index], bad.Setting, bad)
	}
	slices.Sort(in.daemon.Metrics)
	in.daemon.Metrics = slices.Compact(in.daemon.Metrics)
	return &in.settings, nil
}

func (in *interpreter) table(t conffile.Table) error {
	switch {
	case fold(t.Name.Text) != "interface":
		return in.Errorf(t.Name.Line, "unknown table %.40q: the only one is [[interface]], and the daemon's keys stand above the first", t.Name.Text)
	case len(in.interfaces) == maxInterfaces:
		return in.Errorf(t.Name.Line, "too many interfaces: a daemon runs up to %d", maxInterfaces)
	}
	in.ofInterface.reset()
	for _, key := range in.ofInterface {
		delete(in.lines, key)
	}
	for _, e := range t.Entries {
		if err := in.entry(e); err != nil {
			return err
		}
	}
	if err := in.current.validate(); err != nil {
		return in.blame(t, strings.TrimPrefix(flagName.FindString(err.Error()), "--"), err)
	}
	in.current.fill()
	in.interfaces = append(in.interfaces, in.current)
	return nil
}

// fill sets the defaults that follow from other flags, so that writing one out is no change.
func (r *interfaceFlags) fill() {
	c := r.config()
	r.Peer, r.Tuning.SRQSize = c.Peers, bufferCount(c.Interface.SRQ.Size)
	if len(r.Peer) == 0 {
		r.Peer = nil
	}
	if r.MTU == 0 && r.Tuning.Mode == datapath.Connected {
		r.MTU = datapath.MaxMTU
	}
}

// entry sets a key. One of the daemon's may stand in any table, since that is where a line added at the end of a file lands.
func (in *interpreter) entry(e conffile.Entry) error {
	all := slices.Concat(in.ofInterface, in.ofDaemon)
	key := all.find(e.Key.Text)
	if key == nil {
		return in.Errorf(e.Key.Line, "unknown key %.40q: %s", e.Key.Text, all.suggest(e.Key.Text))
	}
	earlier, before := in.lines[key], key.Target.Interface()
	switch {
	case earlier != 0 && !slices.Contains(in.ofDaemon, key):
		return in.Errorf(e.Key.Line, "%s is set in line %d already: keep one, or begin another interface with [[interface]]", key.Name, earlier)
	case e.List && !key.IsSlice():
		return in.Errorf(e.Key.Line, "%s takes one value: leave out the brackets", key.Name)
	}
	for _, text := range e.Values {
		if err := set(key, text.Text); err != nil {
			return in.Errorf(text.Line, "%s: %s", key.Name, all.reword(err))
		}
		if key.IsSlice() && key.Target.Len() > maxListed {
			return in.Errorf(text.Line, "%s has too many values: list up to %d", key.Name, maxListed)
		}
	}
	if earlier != 0 && !key.IsSlice() && !reflect.DeepEqual(before, key.Target.Interface()) {
		return in.Errorf(e.Key.Line, "%s is the whole daemon's, and line %d gives it another value: keep one", key.Name, earlier)
	}
	in.lines[key] = e.Key.Line
	return nil
}

// blame puts an error at a key of a table.
func (in *interpreter) blame(t conffile.Table, key string, err error) error {
	return in.Errorf(lineOf(t, key), "%s", in.ofInterface.reword(err))
}

// lineOf returns the line of a table's key, or of its header if the key is not there.
func lineOf(t conffile.Table, key string) int {
	if at := slices.IndexFunc(t.Entries, func(e conffile.Entry) bool { return fold(e.Key.Text) == fold(key) }); at >= 0 {
		return t.Entries[at].Key.Line
	}
	return t.Name.Line
}
