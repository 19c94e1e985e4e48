package main

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/alecthomas/kong"
)

// keys is the flags of a struct, as the keys of a config file. Each writes to its field.
type keys []*kong.Value

func keysOf[T any](flags *T) keys {
	model := newParser(flags).Model
	all := slices.Clone(model.Positional)
	for _, flag := range model.Flags {
		if flag != model.HelpFlag {
			all = append(all, flag.Value)
		}
	}
	return all
}

var wordBreaks = strings.NewReplacer("-", "", "_", "")

// fold makes srq-size, SRQ_SIZE and SRQSize the same.
func fold(name string) string { return wordBreaks.Replace(strings.ToLower(name)) }

func (k keys) find(name string) *kong.Value {
	name = fold(name)
	if at := slices.IndexFunc(k, func(key *kong.Value) bool { return fold(key.Name) == name }); at >= 0 {
		return k[at]
	}
	return nil
}

// reset gives every key its default.
func (k keys) reset() {
	for _, key := range k {
		if err := key.Reset(); err != nil {
			panic(err) // a default of our own
		}
	}
}

// suggest says what to write in place of a name that is no key.
func (k keys) suggest(name string) string {
	const longest, typos = 32, 2
	name = fold(name[:min(len(name), longest)])
	distance := func(key *kong.Value) int {
		d := levenshtein.ComputeDistance(name, fold(key.Name))
		if len(name) > typos && (strings.Contains(name, fold(key.Name)) || strings.Contains(fold(key.Name), name)) {
			return min(d, typos) // "address", "memory"
		}
		return d
	}
	if near := slices.MinFunc(k, func(a, b *kong.Value) int { return cmp.Compare(distance(a), distance(b)) }); distance(near) <= typos {
		return fmt.Sprintf("did you mean %q?", near.Name)
	}
	return "the keys are the flags of `ipoibd run --help`, and name"
}

var flagName = regexp.MustCompile(`--[a-z][a-z-]*`)

// reword returns a message about flags as one about keys.
func (k keys) reword(err error) string {
	return flagName.ReplaceAllStringFunc(err.Error(), func(flag string) string {
		if key := k.find(flag); key != nil {
			return key.Name
		}
		return flag
	})
}

// set reads text as the value of key's flag. A list grows by it.
func set(key *kong.Value, text string) error {
	return errors.Unwrap(key.Parse(kong.ScanFromTokens(kong.Token{Type: kong.FlagValueToken, Value: text}), key.Target))
}
