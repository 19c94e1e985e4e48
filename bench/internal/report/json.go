// Package report shows the result of a sweep or a comparison: as a table, CSV, JSON, a page and
// plots. A result may come from a file, so none of its text or numbers is trusted.
package report

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// The limits of a sweep that is read. A row with a full timeline takes about 120 KiB.
const (
	maxBytes = 256 << 20
	maxRows  = 10000
)

// saved is what has a JSON.
type saved interface {
	record.Result | record.Comparison
}

// advised is a sweep as it is saved. Its advice is never read back, since the rows say it all.
type advised struct {
	record.Result
	Advice []record.Advice `json:"advice"`
}

func sweepJSON(w io.Writer, r record.Result) error { return encode(w, advised{r, adviceOf(r)}) }

func encode[R advised | record.Comparison](w io.Writer, r R) error {
	out := json.NewEncoder(w)
	out.SetIndent("", "  ")
	return out.Encode(r)
}

// readSweep returns a result that sweepJSON wrote. It ignores fields that it does not know.
func readSweep(r io.Reader) (record.Result, error) {
	return decode[record.Result](r, maxBytes, "rnr", func(h fileHead) error {
		switch {
		case h.Version > record.Version && h.Level != "":
			return h.tooNew()
		case h.Version < 1 || h.Level != record.IP && h.Level != record.Verbs:
			return errors.New("the file is not a result of the RNR harness: " + cure("rnr"))
		case len(h.Rows) > maxRows:
			return fmt.Errorf("the result has %d rows, and the most is %d", len(h.Rows), maxRows)
		}
		return nil
	})
}

// fileHead is enough of a file to refuse it before its rows take any memory.
// Its version is judged first, since a newer one may have changed all the rest.
type fileHead struct {
	Version   int               `json:"version"`
	Level     record.Level      `json:"level"`
	Rows      []struct{}        `json:"rows"`
	Benchmark string            `json:"benchmark"`
	Targets   []struct{}        `json:"targets"`
	Warnings  []json.RawMessage `json:"warnings"`
	Measures  []struct {
		Paths []struct{} `json:"paths"`
	} `json:"measures"`
}

func (h fileHead) tooNew() error {
	return fmt.Errorf("the result is of version %d, and this ipoibd reads up to version %d: use a newer ipoibd", h.Version, record.Version)
}

func cure(command string) string {
	return "give a file that `ipoibd bench " + command + " --json` wrote"
}

func decode[R saved](r io.Reader, limit int, command string, check func(fileHead) error) (R, error) {
	var none, result R
	data, err := io.ReadAll(io.LimitReader(r, int64(limit)+1))
	if err != nil {
		return none, err
	}
	if len(data) > limit {
		return none, fmt.Errorf("the file is larger than %s, the most that a result may be", units.BytesSize(float64(limit)))
	}
	data = bytes.TrimPrefix(data, []byte("\uFEFF"))
	var head fileHead
	err = json.Unmarshal(data, &head) // fills what it can if only types are wrong
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + bytes.Count(data[:syntax.Offset], []byte("\n"))
		return none, fmt.Errorf("the file is not JSON, or is cut off (line %d: %w): %s", line, err, cure(command))
	}
	if err := check(head); err != nil {
		return none, err
	}
	if err := json.Unmarshal(data, &result); err != nil {
		return none, fmt.Errorf("the result is damaged: %s", clip(err.Error(), headingLength))
	}
	return result, nil
}
