// Package loglimit bounds how often the network, or a flapping link, can make the daemon log.
package loglimit

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

const (
	// Each kind of line may come in a burst, and then once in a while.
	burst = 30
	every = 2 * time.Second
	// summaryDelay is how long after a line was left out that is said.
	summaryDelay = 10 * time.Second
	// maxKinds is for interfaces that are renamed without end. Past it, all limits begin anew.
	maxKinds = 4096
)

// kind is what shares a limit, so that a flood of one message hides no other, nor another interface's.
type kind struct{ message, ifc string }

func (k *kind) note(a slog.Attr) bool {
	if a.Key == "interface" {
		k.ifc = a.Value.String()
	}
	return true
}

type quota struct {
	kind
	limit   *rate.Limiter
	leftOut int
	last    time.Time // of those left out
}

type quotas struct {
	summaries slog.Handler

	mu     sync.Mutex
	byKind map[kind]*quota
	timer  *time.Timer // nil unless a summary is due, so an idle daemon sleeps
	closed bool
}

// Handler passes lines on at a limited rate, and says how many it has left out.
type Handler struct {
	slog.Handler
	kind   kind
	quotas *quotas
}

// New returns a Handler that writes to next.
func New(next slog.Handler) Handler {
	return Handler{Handler: next, quotas: &quotas{summaries: next, byKind: map[kind]*quota{}}}
}

// WithAttrs returns a handler with the same limits.
func (h Handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	for _, a := range attrs {
		h.kind.note(a)
	}
	h.Handler = h.Handler.WithAttrs(attrs)
	return h
}

// WithGroup returns a handler with the same limits.
func (h Handler) WithGroup(name string) slog.Handler {
	h.Handler = h.Handler.WithGroup(name)
	return h
}

// Handle writes a line or counts it.
func (h Handler) Handle(ctx context.Context, r slog.Record) error {
	h.kind.message = r.Message
	r.Attrs(h.kind.note)
	qs := h.quotas
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if qs.closed || !qs.allow(h.kind, r.Time) {
		return nil
	}
	return h.Handler.Handle(ctx, r)
}

// Close writes the summaries that are due. Nothing is written after it.
func (h Handler) Close() {
	qs := h.quotas
	qs.mu.Lock()
	defer qs.mu.Unlock()
	qs.summarize()
	qs.closed = true
}

func (qs *quotas) allow(k kind, now time.Time) bool {
	q := qs.byKind[k]
	if q == nil {
		if len(qs.byKind) == maxKinds {
			qs.summarize()
			clear(qs.byKind)
		}
		q = &quota{kind: k, limit: rate.NewLimiter(rate.Every(every), burst)}
		qs.byKind[k] = q
	}
	if q.limit.AllowN(now, 1) {
		return true
	}
	q.leftOut, q.last = q.leftOut+1, now
	if qs.timer == nil {
		qs.timer = time.AfterFunc(summaryDelay, func() {
			qs.mu.Lock()
			defer qs.mu.Unlock()
			qs.summarize()
		})
	}
	return false
}

// summarize keeps the order of the last lines, which tells how a flapping link has settled.
func (qs *quotas) summarize() {
	if qs.timer == nil {
		return
	}
	qs.timer.Stop()
	qs.timer = nil
	for _, q := range slices.SortedFunc(maps.Values(qs.byKind), func(a, b *quota) int { return a.last.Compare(b.last) }) {
		if q.leftOut == 0 {
			continue
		}
		log := slog.New(qs.summaries)
		if q.ifc != "" {
			log = log.With("interface", q.ifc)
		}
		log.Warn("log lines were left out", "like", q.message, "count", q.leftOut, "last", q.last)
		q.leftOut = 0
	}
}
