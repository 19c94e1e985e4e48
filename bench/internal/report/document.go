package report

// document is a result as people read it. It becomes text for a terminal, a page, or files of plots.
type document struct {
	origin
	Legend   string
	Sections []section
	Terms    []term
}

type section struct {
	Heading string // may be empty
	// Lead stands before the tables, and Notes after them.
	Lead   string
	Blocks []block
	Notes  []string
	// charts has those of one kind together. They are made only if they are to be drawn.
	charts func() [][]chart
}

type term struct{ Name, Meaning string }
