package main

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// usualWords gives the ways in which people ask for help and for the version as the parser knows them, and a long flag its second dash.
func usualWords(model *kong.Application, args []string) []string {
	isLong := func(word string) bool {
		name, _, _ := strings.Cut(word, "=")
		return slices.ContainsFunc(model.Leaves(false), func(command *kong.Node) bool {
			return slices.ContainsFunc(command.Flags, func(f *kong.Flag) bool { return "-"+f.Name == name })
		})
	}
	args = slices.Clone(args)
	for n, word := range args {
		if word == "--" {
			break
		}
		switch word = strings.ToLower(word); {
		case word == "-help", word == "-?", word == "--usage", word == "help" && n == 1, word == "help" && n == 2 && args[0] == "bench":
			args[n] = "--help"
		case word == "-v", word == "-version", word == "version" && (n == 0 || n == 1 && args[0] != "help"):
			return []string{"--version"}
		case isLong(args[n]): // or -device would be -d evice
			args[n] = "-" + args[n]
		}
	}
	if len(args) == 0 || strings.EqualFold(args[0], "help") {
		return append(args[min(1, len(args)):], "--help")
	}
	return args
}

// interfaceLike matches a word that is more likely an interface than the rest of a flag's value.
var interfaceLike = regexp.MustCompile(`^[A-Za-z][\w.-]*\d$`)

// checkNamePlace refuses a name that follows a flag, as in "--keep yes", "--peer a b" or "--srq-memory 64 MiB", unless it is plainly meant as one.
func checkNamePlace(parsed *kong.Context) error {
	var last *kong.Flag
	for _, step := range parsed.Path {
		if step.Flag != nil && !step.Resolved {
			last = step.Flag
		}
		if step.Positional == nil || last == nil {
			continue
		}
		word := parsed.Value(step).String()
		hint := "which takes one value"
		switch {
		case last.Name == "peer" && !strings.HasPrefix(word, "ibcm"), last.Name == "device" && !strings.HasPrefix(word, "ib"): // a host, as perftest takes one
			hint = "and hosts are listed as --peer HOST,HOST"
		case interfaceLike.MatchString(word):
			continue
		case last.IsBool():
			hint = "which is a switch and takes no value"
		case last.IsSlice():
			hint = "whose values go between commas"
		}
		return fmt.Errorf("stray word %q after --%s, %s: if it is the interface's name, put it right after run", word, last.Name, hint)
	}
	return nil
}

// ibPort is perftest's way to name a port, apart from its device.
type ibPort struct {
	IBPort portNumber `short:"i" name:"ib-port" placeholder:"N" help:"Port of the RDMA device, if --device names none."`
}

// addTo moves the port into a device's name.
func (p *ibPort) addTo(device *string) error {
	switch {
	case p.IBPort == 0:
		return nil
	case *device == "":
		return errors.New("--ib-port is a port of some device: give --device too")
	case strings.ContainsAny(*device, ":/"):
		return fmt.Errorf("%s names its port already, or is an address: leave out --ib-port", *device)
	}
	*device, p.IBPort = fmt.Sprintf("%s:%d", *device, p.IBPort), 0
	return nil
}
