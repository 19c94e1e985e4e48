package report

import (
	"math"
	"strconv"
	"strings"
	"unicode"
)

// The most characters that are shown of a result's own text.
const (
	nameLength    = 40
	headingLength = 200
	noteLength    = 2000
)

// unknown stands for a figure that was not measured.
const unknown = "-"

// plain returns s as one line, with nothing that a terminal would obey or XML forbids.
func plain(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsGraphic(r) {
			return r
		}
		return unicode.ReplacementChar
	}, strings.Join(strings.Fields(s), " "))
}

// clip is [plain], cut to n characters.
func clip(s string, n int) string {
	runes := []rune(plain(s[:min(len(s), 16*n)])) // a huge text may be asked for once in every row
	if len(runes) > n {
		runes = append(runes[:n-1], '…')
	}
	return string(runes)
}

var phraseEnds = strings.NewReplacer(", ", ",\n", ". ", ".\n")

// wrap breaks s into lines that fit: after commas and full stops if it can, or else between words.
func wrap(s string, fits func(line string) bool) []string {
	var pieces, lines []string
	for phrase := range strings.Lines(phraseEnds.Replace(s)) {
		if phrase = strings.TrimSpace(phrase); phrase != "" && fits(phrase) {
			pieces = append(pieces, phrase)
		} else {
			pieces = append(pieces, strings.Fields(phrase)...)
		}
	}
	for _, piece := range pieces {
		if last := len(lines) - 1; last >= 0 && fits(lines[last]+" "+piece) {
			lines[last] += " " + piece
		} else {
			lines = append(lines, piece)
		}
	}
	return lines
}

// number writes v to three significant digits, or whole if it has more. Only zero comes out as 0.
func number(v float64) string {
	size := math.Abs(v)
	switch {
	case v == 0:
		return "0"
	case size >= 1e-4 && size < 1e12:
		digits := max(0, 2-int(math.Floor(math.Log10(size*1.0005)))) // 9.996 is 10.0
		return strconv.FormatFloat(v, 'f', digits, 64)
	}
	return strconv.FormatFloat(v, 'g', 3, 64)
}

// count is [number] for a mean of counts, which needs no zeros after the point.
func count(v float64) string {
	s := number(v)
	if strings.Contains(s, ".") && !strings.Contains(s, "e") {
		s = strings.TrimSuffix(strings.TrimRight(s, "0"), ".")
	}
	return s
}
