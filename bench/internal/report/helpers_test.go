package report

import (
	"encoding/xml"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

type writer func(io.Writer, record.Result) error

var writers = map[string]writer{"table": Sweep.Table, "CSV": Sweep.CSV, "JSON": Sweep.JSON, "HTML": Sweep.HTML}

func render(t testing.TB, write writer, r record.Result) string {
	t.Helper()
	var out strings.Builder
	if err := write(&out, r); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

// plotTexts returns the pieces of text in each file of the plots, which must be XML that only draws.
func plotTexts(t testing.TB, r record.Result) map[string][]string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "new")
	if err := Sweep.Plots(dir, r); err != nil {
		t.Fatal(err)
	}
	files, err := os.ReadDir(dir)
	if err != nil {
		t.Fatal(err)
	}
	texts := map[string][]string{}
	for _, file := range files {
		data, err := os.ReadFile(filepath.Join(dir, file.Name()))
		if err != nil {
			t.Fatal(err)
		}
		texts[file.Name()] = svgTexts(t, string(data))
	}
	return texts
}

func svgTexts(t testing.TB, svg string) (texts []string) {
	t.Helper()
	for decoder := xml.NewDecoder(strings.NewReader(svg)); ; {
		token, err := decoder.Token()
		if errors.Is(err, io.EOF) {
			return texts
		} else if err != nil {
			t.Fatal(err)
		}
		switch token := token.(type) {
		case xml.CharData:
			if s := strings.TrimSpace(string(token)); s != "" {
				texts = append(texts, s)
			}
		case xml.StartElement:
			if !slices.Contains([]string{"svg", "title", "desc", "g", "path", "text"}, token.Name.Local) {
				t.Errorf("a plot has the element %s", token.Name.Local)
			}
			for _, a := range token.Attr {
				if strings.Contains(a.Value, "NaN") || strings.Contains(a.Value, "Inf") {
					t.Errorf("a plot has %s=%q", a.Name.Local, a.Value)
				}
			}
		}
	}
}

// words returns s with single spaces for its padding and line breaks.
func words(s string) string { return strings.Join(strings.Fields(s), " ") }

func mustHave(t *testing.T, what, text string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(words(text), want) {
			t.Errorf("%s lacks %q:\n%.4000s", what, want, text)
		}
	}
}

func mustLack(t *testing.T, what, text string, unwanted ...string) {
	t.Helper()
	for _, s := range unwanted {
		if strings.Contains(text, s) {
			t.Errorf("%s has %q", what, s)
		}
	}
}
