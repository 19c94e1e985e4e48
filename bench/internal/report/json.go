// Package report shows the result of a sweep: as a table, CSV, JSON, a page and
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

// The limits of [Read]. A row with a full timeline takes about 120 KiB.
const (
	maxBytes = 256 << 20
	maxRows  = 10000
)

// JSON writes r in the form that [Read] takes.
func JSON(w io.Writer, r record.Result) error {
	out := json.NewEncoder(w)
	out.SetIndent("", "  ")
	return out.Encode(r)
}

// Read returns a result that [JSON] wrote. It ignores fields that it does not know.
func Read(r io.Reader) (record.Result, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxBytes+1))
	if err != nil {
		return record.Result{}, err
	}
	if len(data) > maxBytes {
		return record.Result{}, fmt.Errorf("the file is larger than %s, the most that a result may be", units.BytesSize(maxBytes))
	}
	data = bytes.TrimPrefix(data, []byte("\uFEFF"))
	if err := checkHead(data); err != nil {
		return record.Result{}, err
	}
	var result record.Result
	if err := json.Unmarshal(data, &result); err != nil {
		return record.Result{}, fmt.Errorf("the result is damaged: %s", clip(err.Error(), headingLength))
	}
	return result, nil
}

// checkHead refuses a file before its rows take any memory. It judges the
// version first, since a newer one may have changed all the rest.
func checkHead(data []byte) error {
	const cure = "give a file that `ipoibd bench rnr --json` wrote"
	var head struct {
		Version int          `json:"version"`
		Level   record.Level `json:"level"`
		Rows    []struct{}   `json:"rows"`
	}
	err := json.Unmarshal(data, &head) // fills what it can if only types are wrong
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + bytes.Count(data[:syntax.Offset], []byte("\n"))
		return fmt.Errorf("the file is not JSON, or is cut off (line %d: %w): %s", line, err, cure)
	}
	switch {
	case head.Version > record.Version && head.Level != "":
		return fmt.Errorf("the result is of version %d, and this ipoibd reads up to version %d: use a newer ipoibd", head.Version, record.Version)
	case head.Version < 1 || head.Level != record.IP && head.Level != record.Verbs:
		return errors.New("the file is not a result of the RNR harness: " + cure)
	case len(head.Rows) > maxRows:
		return fmt.Errorf("the result has %d rows, and the most is %d", len(head.Rows), maxRows)
	}
	return nil
}
