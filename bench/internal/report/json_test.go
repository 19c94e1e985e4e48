package report

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"
	"testing"
)

// testdata/version1.json is a real run of `ipoibd bench rnr`. It is never to be
// replaced: users keep files like it, and all that they hold must still be read.
func TestVersion1OpensWhole(t *testing.T) {
	saved, err := os.ReadFile("testdata/version1.json")
	if err != nil {
		t.Fatal(err)
	}
	r, err := Sweep.Read(bytes.NewReader(saved))
	if err != nil {
		t.Fatal(err)
	}
	var before, after any
	if json.Unmarshal(saved, &before) != nil || json.Unmarshal([]byte(render(t, Sweep.JSON, r)), &after) != nil {
		t.Fatal("not JSON")
	}
	mustKeep(t, "", before, after)
	mustHave(t, "the table", render(t, Sweep.Table, r), "2 infinite fixed 256 12 (640µs) forever 1.10 0.915..1.28", "2 infinite 1011 647 0 0 - 2102")
	if plots, inPage := len(plotTexts(t, r)), strings.Count(render(t, Sweep.HTML, r), "<svg "); plots != 13 || inPage != plots {
		t.Errorf("%d plots as files and %d in the page, want 13", plots, inPage)
	}
}

// mustKeep checks that after has all of before. It may have more fields.
func mustKeep(t *testing.T, path string, before, after any) {
	switch before := before.(type) {
	case map[string]any:
		after, _ := after.(map[string]any)
		for key, value := range before {
			if _, ok := after[key]; !ok {
				t.Fatalf("%s.%s is gone", path, key)
			}
			mustKeep(t, path+"."+key, value, after[key])
		}
	case []any:
		after, _ := after.([]any)
		if len(after) != len(before) {
			t.Fatalf("%s has %d items, want %d", path, len(after), len(before))
		}
		for i := range before {
			mustKeep(t, fmt.Sprintf("%s[%d]", path, i), before[i], after[i])
		}
	default:
		if before != after {
			t.Fatalf("%s is %v, want %v", path, after, before)
		}
	}
}

func TestReadTakes(t *testing.T) {
	want := resultOf(profileRows()...)
	clean := render(t, Sweep.JSON, want)
	for name, text := range map[string]string{
		"clean":          clean,
		"BOM and CRLF":   "\uFEFF" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"unknown fields": strings.ReplaceAll(clean, `"profile":`, `"later": [{}], "profile":`),
	} {
		if got, err := Sweep.Read(strings.NewReader(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: the result has changed, or: %v", name, err)
		}
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestReadRefuses(t *testing.T) {
	const head = `{"version": 1, "level": "ip",` + "\n"
	for _, test := range []struct {
		in   io.Reader
		want string
	}{
		{strings.NewReader(""), "not JSON"},
		{strings.NewReader("emulated,group\n"), "--json"},
		{strings.NewReader(head + `"rows": [`), "cut off (line 2"},
		{strings.NewReader(`[1]`), "not a result"},
		{strings.NewReader(`{"version": 1, "interfaces": []}`), "not a result"},
		{strings.NewReader(`{"version": 3, "name": "another program's"}`), "not a result"},
		{strings.NewReader(`{"rows": {}, "version": 2, "level": "new"}`), "version 2, and this ipoibd reads up to version 1: use a newer"},
		{strings.NewReader(head + `"rows": [{"settings": {"senders": "many"}}]}`), "settings.senders"},
		{strings.NewReader(head + `"rows": [{}` + strings.Repeat(",{}", maxRows) + "]}"), "10001 rows"},
		{endless{}, "larger than 256MiB"},
	} {
		if _, err := Sweep.Read(test.in); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v, want %q", err, test.want)
		}
	}
}
