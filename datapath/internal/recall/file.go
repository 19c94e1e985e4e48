package recall

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
)

// maxLine is the longest line of a record: two IPv6 addresses, a space and the line's end.
const maxLine = 2*39 + 2

// Load reads a record, which has a line "LOCAL REMOTE" for each pair. It returns
// what is whole of one that is damaged, and nothing for one that is missing.
func Load(path string) []Pair {
	f, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer func() { _ = f.Close() }()
	return parse(f)
}

func parse(r io.Reader) (pairs []Pair) {
	for lines := bufio.NewScanner(io.LimitReader(r, MaxPairs*maxLine)); lines.Scan() && len(pairs) < MaxPairs; {
		local, remote, _ := strings.Cut(lines.Text(), " ")
		var p Pair
		p.Local, _ = netip.ParseAddr(local)
		p.Remote, _ = netip.ParseAddr(remote)
		if p.Valid() {
			pairs = append(pairs, p)
		}
	}
	return pairs
}

// Save replaces a record in one step, so that a kill leaves the old one or the new. With no pairs it removes the file.
func Save(path string, pairs []Pair) error {
	if len(pairs) == 0 {
		if err := os.Remove(path); !errors.Is(err, os.ErrNotExist) {
			return err
		}
		return nil
	}
	var text []byte
	for _, p := range pairs[:min(len(pairs), MaxPairs)] {
		text = fmt.Appendln(text, p.Local, p.Remote)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(path, text, 0o600, renameio.WithTempDir(filepath.Dir(path)))
}
