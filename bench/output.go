package bench

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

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

// check finds out before a long sweep whether its results can be saved. It changes no file.
func (f *outputFlags) check() error {
	seen := map[string]bool{}
	for _, o := range f.outputs() {
		path := filepath.Clean(o.path)
		if seen[path] {
			return fmt.Errorf("two outputs would go to %s: give each its own file", o.path)
		}
		if seen[path] = true; path == stdout {
			continue
		}
		_, absent := os.Lstat(path)
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o666)
		if err != nil {
			return fmt.Errorf("the result could not be saved: %w", err)
		}
		if _ = file.Close(); errors.Is(absent, fs.ErrNotExist) {
			_ = os.Remove(path)
		}
	}
	if f.Plots != "" {
		return os.MkdirAll(f.Plots, 0o777)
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
