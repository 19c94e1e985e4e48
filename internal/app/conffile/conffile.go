// Package conffile reads a TOML config file into keys with their text and their lines.
//
// It gives no value a type. A number stays as it was written, so that 8001 and
// 0x8001 can mean in a file what they mean on the command line.
package conffile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"unicode"

	"github.com/pelletier/go-toml/v2/unstable"
	encoding "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxSize is the size of the largest file, in bytes.
const MaxSize = 1 << 20

// Error is a fault in a file.
type Error struct {
	Path string
	Line int // 0 if no line is to blame
	Err  error
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return fmt.Sprintf("%s: %v", e.Path, e.Err)
	}
	return fmt.Sprintf("%s: line %d: %v", e.Path, e.Line, e.Err)
}

func (e *Error) Unwrap() error { return e.Err }

// Text is a key or a value, in printable characters and without spaces around it.
type Text struct {
	Text string
	Line int
}

// Entry is a key with one value, or a list of them.
type Entry struct {
	Key    Text
	Values []Text
	List   bool
}

// Table is a header and the entries below it.
type Table struct {
	Name    Text
	Entries []Entry
}

// File is the entries before the first header, and then the tables.
type File struct {
	Path   string
	Top    []Entry
	Tables []Table
}

// Errorf returns an [*Error] for a line of f.
func (f *File) Errorf(line int, format string, args ...any) error {
	return &Error{f.Path, line, fmt.Errorf(format, args...)}
}

// Read reads a file, and never waits for a pipe or a device. Its error is an [*Error].
func Read(path string) (*File, error) {
	data, err := readBounded(path)
	if failed, ok := errors.AsType[*os.PathError](err); ok {
		err = failed.Err
	}
	if err != nil {
		return nil, &Error{Path: path, Err: err}
	}
	return Parse(path, data)
}

func readBounded(path string) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, errors.New("not a regular file: name one that can be read again at a reload")
	}
	data, err := io.ReadAll(io.LimitReader(file, MaxSize+1))
	if len(data) > MaxSize {
		return nil, errors.New("too large: a config file may have 1 MiB")
	}
	return data, err
}

// bareWord matches a line like `mode = connected` or `srq-memory = 64 MiB`, whose value lacks the quotes that TOML wants.
var bareWord = regexp.MustCompile(`(?m)^([ \t]*[\w-]+[ \t]*=[ \t]*)([A-Za-z:/][\w.:/%-]*|[0-9][0-9A-Za-z.:/µ-]*(?: ?[A-Za-zµ]+)?)([ \t]*(?:#.*)?\r?)$`)

// Parse reads the contents of a file. Its error is an [*Error].
func Parse(path string, data []byte) (*File, error) {
	r := reader{File: File{Path: path}}
	data, _, err := transform.Bytes(encoding.BOMOverride(encoding.UTF8.NewDecoder()), data)
	if err != nil || bytes.IndexByte(data, 0) >= 0 {
		return nil, r.Errorf(0, "not text: save it as UTF-8")
	}
	data = bytes.ReplaceAll(data, []byte("\u00a0"), []byte(" ")) // as copied from a web page
	typed := data
	data = bareWord.ReplaceAll(data, []byte(`$1"$2"$3`))
	for at, b := range data {
		if b == '\n' {
			r.lineEnds = append(r.lineEnds, uint32(at))
		}
	}
	r.parser.Reset(data)
	for r.err == nil && r.parser.NextExpression() {
		r.expression(r.parser.Expression())
	}
	if bad, ok := errors.AsType[*unstable.ParserError](r.parser.Error()); ok {
		line := r.line(r.parser.Range(bad.Highlight))
		text := bytes.Join(bytes.Fields(bytes.SplitN(typed, []byte("\n"), line+1)[line-1]), []byte(" "))
		r.fail(line, `%#.60q is not TOML (%s): write key = "value", or key = ["one", "two"]`, bytes.Map(printable, text), strings.Map(printable, bad.Message))
	}
	if r.err != nil {
		return nil, r.err
	}
	return &r.File, nil
}

// printable is for [strings.Map]. U+FFFD stands for bytes that were not UTF-8.
func printable(r rune) rune {
	if !unicode.IsGraphic(r) || r == unicode.ReplacementChar {
		return '?'
	}
	return r
}

type reader struct {
	File
	parser   unstable.Parser
	lineEnds []uint32
	inTable  bool  // a header has been read
	err      error // the first
}

func (r *reader) fail(line int, format string, args ...any) {
	if r.err == nil {
		r.err = r.Errorf(line, format, args...)
	}
}

func (r *reader) line(at unstable.Range) int {
	before, _ := slices.BinarySearch(r.lineEnds, at.Offset)
	return before + 1
}

func (r *reader) expression(n *unstable.Node) {
	switch {
	case n.Kind != unstable.KeyValue:
		r.Tables, r.inTable = append(r.Tables, Table{Name: r.key(n)}), true
	case r.inTable:
		last := &r.Tables[len(r.Tables)-1]
		last.Entries = append(last.Entries, r.entry(n))
	case n.Value().Kind == unstable.Array && n.Value().Child() != nil && n.Value().Child().Kind == unstable.InlineTable:
		r.inlineTables(r.key(n), n.Value())
	default:
		r.Top = append(r.Top, r.entry(n))
	}
}

// inlineTables reads `name = [{...}, {...}]`, which is how some programs write `[[name]]`.
func (r *reader) inlineTables(name Text, list *unstable.Node) {
	for n := list.Child(); n != nil; n = n.Next() {
		if n.Kind != unstable.InlineTable {
			r.fail(name.Line, "%q mixes tables and values", name.Text)
			return
		}
		table := Table{Name: Text{name.Text, r.line(n.Raw)}}
		for pair := n.Child(); pair != nil; pair = pair.Next() {
			table.Entries = append(table.Entries, r.entry(pair))
		}
		r.Tables = append(r.Tables, table)
	}
}

func (r *reader) key(n *unstable.Node) Text {
	var parts []string
	var line int
	for part := n.Key(); part.Next(); {
		parts, line = append(parts, string(part.Node().Data)), r.line(part.Node().Raw)
	}
	return r.text(strings.Join(parts, "."), line)
}

func (r *reader) entry(n *unstable.Node) Entry {
	e := Entry{Key: r.key(n), List: n.Value().Kind == unstable.Array}
	if !e.List {
		e.Values = []Text{r.value(e.Key, n.Value())}
		return e
	}
	for item := n.Value().Child(); item != nil; item = item.Next() {
		e.Values = append(e.Values, r.value(e.Key, item))
	}
	return e
}

func (r *reader) value(key Text, n *unstable.Node) Text {
	text := string(n.Data)
	switch n.Kind {
	case unstable.Array, unstable.InlineTable:
		r.fail(key.Line, "%q holds a table or a list within a list: give it plain values", key.Text)
	case unstable.Integer:
		text = strings.TrimPrefix(strings.ReplaceAll(text, "_", ""), "+")
	default:
	}
	return r.text(text, max(key.Line, r.line(n.Raw)))
}

func (r *reader) text(s string, line int) Text {
	s = strings.TrimSpace(s)
	if strings.Map(printable, s) != s {
		r.fail(line, "%+q has a character that is invisible, or is not UTF-8: type it again", s)
	}
	return Text{s, line}
}
