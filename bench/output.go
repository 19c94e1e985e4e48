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

	"github.com/ipoibd/ipoibd/bench/internal/record"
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

type output struct {
	path  string
	write func(io.Writer, record.Result) error
}

func (f *outputFlags) outputs() []output {
	all := []output{{f.JSON, report.JSON}, {f.CSV, report.CSV}, {f.HTML, report.HTML}}
	if !slices.ContainsFunc(all, func(o output) bool { return o.path == stdout }) {
		all = append(all, output{stdout, report.Table})
	}
	return slices.DeleteFunc(all, func(o output) bool { return o.path == "" })
}

// check finds out before a long sweep whether its results, and its capture if it
// has one, can be saved. It changes no file, but makes the directory for plots.
func (f *outputFlags) check(capture string) error {
	outputs, seen := f.outputs(), map[string]bool{}
	if capture != "" {
		outputs = append(outputs, output{path: capture})
	}
	for _, o := range outputs {
		path, err := filepath.Abs(o.path)
		if seen[path] {
			return fmt.Errorf("two outputs would go to %s: give each its own file", o.path)
		}
		if seen[path] = true; err == nil && o.path != stdout {
			err = writable(o.path)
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

// write tries every output, whatever becomes of the others.
func (f *outputFlags) write(r record.Result) (err error) {
	for _, o := range f.outputs() {
		if o.path == stdout {
			err = errors.Join(err, o.write(os.Stdout, r))
		} else {
			err = errors.Join(err, create(o.path, func(file *os.File) error { return o.write(file, r) }))
		}
	}
	if f.Plots != "" {
		err = errors.Join(err, report.Plots(f.Plots, r))
	}
	return err
}

func create(path string, fill func(*os.File) error) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(fill(file), file.Close())
}
