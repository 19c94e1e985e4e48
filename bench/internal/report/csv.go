package report

import (
	"encoding/csv"
	"fmt"
	"io"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// sweepCSV writes a line for each row, which also says where it came from. Columns
// have the JSON's names and units. A figure that is not known is empty.
func sweepCSV(w io.Writer, r record.Result) error {
	lines := [][]string{csvLineOf(r, record.Row{}).names}
	for _, row := range r.Rows {
		lines = append(lines, csvLineOf(r, row).values)
	}
	return csv.NewWriter(w).WriteAll(lines)
}

type csvLine struct{ names, values []string }

func csvLineOf(r record.Result, row record.Row) csvLine {
	var l csvLine
	l.add("emulated", strconv.FormatBool(emulated(r)))
	l.addFields("", reflect.ValueOf(row.Case))
	for _, f := range record.Figures {
		var mean, low, high string
		if s := row.Figures[f]; s != nil {
			mean, low, high = exact(s.Mean), exact(s.Min), exact(s.Max)
		}
		l.add(string(f)+"_mean", mean)
		l.add(string(f)+"_min", low)
		l.add(string(f)+"_max", high)
	}
	l.add("note", escapeFormula(row.Note))
	l.addFields("sender_", reflect.ValueOf(r.Sender))
	l.addFields("receiver_", reflect.ValueOf(r.Receiver))
	l.add("version", strconv.Itoa(r.Version))
	l.add("level", escapeFormula(string(r.Level)))
	l.add("started", r.Started.Format(time.RFC3339))
	l.add("program", escapeFormula(r.Program))
	l.add("planned", strconv.Itoa(r.Planned))
	return l
}

func (l *csvLine) add(name, value string) {
	l.names, l.values = append(l.names, name), append(l.values, value)
}

// addFields adds the fields of a flat struct.
func (l *csvLine) addFields(prefix string, v reflect.Value) {
	for field, value := range v.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case value.Kind() == reflect.String:
			l.add(prefix+name, escapeFormula(value.String()))
		case value.CanFloat():
			l.add(prefix+name, exact(value.Float()))
		case value.CanUint(): // a code, without what its String method adds
			l.add(prefix+name, strconv.FormatUint(value.Uint(), 10))
		default:
			l.add(prefix+name, fmt.Sprint(value))
		}
	}
}

func exact(v float64) string { return strconv.FormatFloat(v, 'f', -1, 64) }

// formula finds where a spreadsheet would start one. In many countries, cells end at semicolons.
var formula = regexp.MustCompile(`(^|;)([ "]*[-=+@])`)

// escapeFormula returns s so that a spreadsheet takes it as text.
func escapeFormula(s string) string { return formula.ReplaceAllString(clip(s, noteLength), "$1'$2") }
