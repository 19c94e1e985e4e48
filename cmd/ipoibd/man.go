package main

import (
	_ "embed"
	"os"
	"regexp"
	"strings"
	"text/template"

	"github.com/alecthomas/kong"
)

//go:embed man.tmpl
var manPage string

type manCommand struct{}

func (manCommand) Run(parser *kong.Kong) error {
	page := template.Must(template.New("").Funcs(template.FuncMap{"roff": roff, "version": version}).Parse(manPage))
	return page.Execute(os.Stdout, parser.Model)
}

var (
	roffEscapes = strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, "`", `\(ga`, "^", `\(ha`, "~", `\(ti`, "\n.", "\n\\&.", "\n\n", "\n.PP\n")
	examples    = regexp.MustCompile(`(?m)(^\t.*\n?)+`)
)

// roff sets help text, in which a blank line ends a paragraph and a tab begins an example.
func roff(help string) string {
	text := examples.ReplaceAllStringFunc(roffEscapes.Replace(help), func(lines string) string {
		return ".RS 4\n.EX\n" + strings.TrimSpace(strings.ReplaceAll(lines, "\t", "")) + "\n.EE\n.RE\n"
	})
	return strings.TrimSpace(text)
}
