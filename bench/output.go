package bench

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/bench/internal/report"
)

// stdout is the name of a file that is no file.
const stdout = "-"

type outputFlags struct {
	JSON  string `placeholder:"FILE" help:"Save the whole result. A FILE of - is standard output, in place of the table."`
	CSV   string `placeholder:"FILE" help:"Save the rows for a spreadsheet."`
	HTML  string `placeholder:"FILE" help:"Save one offline page, with plots."`
	Plots string `placeholder:"DIR" help:"Save each plot as SVG."`
}

// paths returns where the JSON, the CSV, the page and the table go. It is empty for one that is not wanted.
func (f *outputFlags) paths() []string {
	paths := []string{f.JSON, f.CSV, f.HTML}
	if slices.Contains(paths, stdout) {
		return paths
	}
	return append(paths, stdout)
}

// check finds out before a long run whether its results, and its capture if it
// has one, can be saved. It changes no file, but makes the directory for plots.
func (f *outputFlags) check(capture string) error {
	seen := map[string]bool{}
	for _, given := range append(f.paths(), capture) {
		if given == "" {
			continue
		}
		path, err := filepath.Abs(given)
		if seen[path] {
			return fmt.Errorf("two outputs would go to %s: give each its own file", given)
		}
		if seen[path] = true; err == nil && given != stdout {
			err = writable(given)
		}
		if err != nil {
			return fmt.Errorf("the result could not be saved: %w", err)
		}
	}
	if f.Plots == "" {
		return nil
	}
	if err := cmp.Or(os.MkdirAll(f.Plots, 0o777), unix.Access(f.Plots, unix.W_OK)); err != nil {
		return fmt.Errorf("the plots could not be saved in %s: %w", f.Plots, err)
	}
	return nil
}

func writable(path string) error {
	if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeNamedPipe {
		return nil // its reader would take a trial for the whole
	}
	_, absent := os.Lstat(path)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	if _ = file.Close(); errors.Is(absent, fs.ErrNotExist) {
		_ = os.Remove(path)
	}
	return nil
}

// save tries every output, whatever becomes of the others.
func save[R any](f *outputFlags, formats report.Formats[R], r R) (err error) {
	writers := []func(io.Writer, R) error{formats.JSON, formats.CSV, formats.HTML, formats.Table}
	for i, path := range f.paths() {
		if path == stdout {
			err = errors.Join(err, writers[i](os.Stdout, r))
		} else if path != "" {
			err = errors.Join(err, create(path, func(file *os.File) error { return writers[i](file, r) }))
		}
	}
	if f.Plots != "" {
		err = errors.Join(err, formats.Plots(f.Plots, r))
	}
	return err
}

// redraw shows and returns a result that was saved.
func redraw[R any](f *outputFlags, formats report.Formats[R], path string) (r R, err error) {
	file, err := os.Open(path)
	if err != nil {
		return r, err
	}
	defer func() { _ = file.Close() }()
	if r, err = formats.Read(file); err != nil {
		return r, fmt.Errorf("%s: %w", path, err)
	}
	if err := f.check(""); err != nil {
		return r, err
	}
	return r, save(f, formats, r)
}

func create(path string, fill func(*os.File) error) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(fill(file), file.Close())
}
