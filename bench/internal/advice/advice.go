// Package advice finds the settings that a sweep's rows recommend. The rows may come from a file, so none is trusted.
package advice

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/docker/go-units"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/srq"
	"github.com/ipoibd/ipoibd/verbs"
)

// For returns the advice for each load, in the order in which they first appear. It leaves their names to the caller.
func For(rows []record.Row) []record.Advice {
	var order []record.Case
	byLoad := map[record.Case][]row{}
	for i, r := range rows {
		load := r.Case.Load()
		if byLoad[load] == nil {
			order = append(order, load)
		}
		byLoad[load] = append(byLoad[load], row{r, i + 1})
	}
	all := []record.Advice{}
	for _, load := range order {
		all = append(all, advise(byLoad[load]))
	}
	return all
}

// advise takes the rows of one load.
func advise(rows []row) record.Advice {
	a := record.Advice{Flags: []string{}}
	var fit []row
	for _, r := range rows {
		a.Rows = append(a.Rows, r.number)
		if r.drewNone() && r.carriedLoad() && r.runnable() {
			fit = append(fit, r)
		}
	}
	if len(fit) == 0 {
		a.Text = whatToTry(rows)
		return a
	}
	// The queue is chosen first, or else the noise in its peak would choose the timers.
	least := slices.MinFunc(fit, func(a, b row) int { return cmp.Compare(a.memory(), b.memory()) })
	best := slices.MinFunc(fit, func(a, b row) int {
		return cmp.Or(
			prefer(a.queue() == least.queue(), b.queue() == least.queue()),
			cmp.Compare(a.timer().Duration(), b.timer().Duration()),
			cmp.Compare(a.Case.AckTimeout, b.Case.AckTimeout),
			prefer(a.Case.RNRRetry != verbs.RetryForever, b.Case.RNRRetry != verbs.RetryForever),
			cmp.Compare(b.Case.RNRRetry, a.Case.RNRRetry), // retries cost nothing until they are needed
			cmp.Compare(b.Case.Retry, a.Case.Retry),
		)
	})
	a.Row, a.Flags, a.MemoryBytes, a.Text = &best.number, best.flags(), new(best.memory()), explain(best, rows)
	return a
}

// prefer orders true before false.
func prefer(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

func explain(best row, rows []row) string {
	text := []string{fmt.Sprintf("Row %d drew no NAK in %s.", best.number, size(best.memory()))}
	if best.Case.RNRRetry == verbs.RetryForever {
		text = append(text, "Its RNR retry, forever, is left out: run refuses it, and no retry was needed.")
	}
	if i := slices.IndexFunc(rows, func(r row) bool { return r.queue() == best.queue() && r.drewSome() }); i >= 0 {
		text = append(text, fmt.Sprintf("The same queue drew NAKs in row %d, so it has nothing to spare.", rows[i].number))
	}
	if i := slices.IndexFunc(rows, func(r row) bool { return r.Case.Policy == srq.Credits && r.drewNone() }); i >= 0 && best.Case.Policy != srq.Credits {
		text = append(text, fmt.Sprintf("The default policy, credits, drew none in %s (row %d), and need not be sized for the load.", size(rows[i].memory()), rows[i].number))
	}
	return strings.Join(text, " ")
}

// whatToTry is for a load none of whose rows can be advised.
func whatToTry(rows []row) string {
	if i := slices.IndexFunc(rows, row.drewNone); i >= 0 {
		if r := rows[i]; !r.carriedLoad() {
			return fmt.Sprintf("Row %d drew no NAK, but lost QPs or carried nothing. Try a longer --ack-timeout, and look for loss on the link.", r.number)
		}
		return fmt.Sprintf("Row %d drew no NAK, but run has no such settings. Try --profile credits.", rows[i].number)
	}
	if !slices.ContainsFunc(rows, row.drewSome) {
		return "RNR NAKs were not counted, so no row is known to draw none. Try ports that count them, or the embedded engine."
	}
	text := "Every row drew RNR NAKs. Try --profile credits,smallest, with more --srq-memory if need be."
	if slices.ContainsFunc(rows, func(r row) bool { return r.Case.Policy == srq.Credits }) {
		text = "Every row drew RNR NAKs. Try a larger --srq-size and more --srq-memory."
	}
	if i := slices.IndexFunc(rows, func(r row) bool { return r.carriedLoad() && r.runnable() && r.Case.RNRRetry != verbs.RetryForever }); i >= 0 {
		text += fmt.Sprintf(" Row %d waited its NAKs out, and lost no QP.", rows[i].number)
	}
	return text
}

func size(bytes int64) string { return units.BytesSize(float64(bytes)) }
