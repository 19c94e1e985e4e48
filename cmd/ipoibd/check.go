package main

import (
	"cmp"
	"fmt"
	"log/slog"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/verbs"
)

type checkCommand struct {
	File  string `arg:"" predictor:"file" help:"A file for run --config."`
	Quiet bool   `help:"Print nothing unless the file is bad."`
}

func (*checkCommand) Help() string {
	return `It prints every key, with the defaults filled in, as a config file that means the same. It needs no privilege
and looks at no device. For a bad file it names the line, and exits with 1.

Examples:

	ipoibd check /etc/ipoibd/ipoibd.toml`
}

func (c *checkCommand) Run() error {
	s, err := readSettings(c.File)
	if err == nil && !c.Quiet {
		_, err = fmt.Print(s)
	}
	return err
}

// String returns a config file that means s.
func (s *settings) String() string {
	var current interfaceFlags
	text, ofInterface := keysOf(&s.daemon).String(), keysOf(&current)
	for _, current = range s.interfaces {
		text += "\n[[interface]]\n" + ofInterface.String()
	}
	return text
}

// whenUnset matches the end of a flag's help, which tells what holds without the flag.
var whenUnset = regexp.MustCompile(` \(.*\)\.$`)

func (k keys) String() string {
	var text strings.Builder
	for _, key := range k {
		switch {
		case key.IsSlice():
			items := make([]string, key.Target.Len())
			for i := range items {
				items[i] = strconv.Quote(kong.JoinEscaped([]string{fmt.Sprint(key.Target.Index(i))}, key.Tag.Sep))
			}
			fmt.Fprintf(&text, "%s = [%s]\n", key.Name, strings.Join(items, ", "))
		case key.HasDefault || key.IsBool() || !key.Target.IsZero():
			fmt.Fprintf(&text, "%s = %s\n", key.Name, spell(reflect.Indirect(key.Target)))
		default:
			fmt.Fprintf(&text, "# %s is not set%s\n", key.Name, strings.TrimSuffix(whenUnset.FindString(key.Help), "."))
		}
	}
	return text.String()
}

// spell writes a flag's value in TOML, as its reader takes it.
func spell(value reflect.Value) string {
	text := fmt.Sprint(value)
	switch v := value.Interface().(type) {
	case verbs.RNRTimer:
		return fmt.Sprintf("%d # %v", v.Code(), v.Duration())
	case verbs.Timeout:
		return fmt.Sprintf("%d # %v", v, v.Duration().Round(time.Microsecond))
	case byteSize:
		unit := 0
		for ; v%1024 == 0 && unit < 3; unit++ {
			v /= 1024
		}
		text = fmt.Sprint(int64(v), [...]string{"B", "KiB", "MiB", "GiB"}[unit])
	case portGID:
		text = verbs.GID(v).String()
	case datapath.CMTransport:
		text = cmp.Or(text, "auto")
	case slog.Level:
		text = strings.ToLower(text)
	}
	if _, err := strconv.Atoi(text); value.Kind() == reflect.Bool || err == nil && value.Kind() != reflect.String {
		return text
	}
	return strconv.Quote(text)
}
