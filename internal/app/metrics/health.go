package metrics

import (
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/ipoibd/ipoibd/internal/app/control"
)

// probe answers 200 if its check passes, and 503 with the reason if not.
type probe func() error

func (check probe) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	if err := check(); err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	_, _ = io.WriteString(w, "ok\n")
}

// readiness has a line for each configured interface that is waiting. A restart would not cure that, so it has no bearing on /livez.
func readiness(report func() (control.Report, error)) error {
	r, err := report()
	for _, s := range r.Interfaces {
		if s.Waiting && s.Parent == "" {
			err = errors.Join(err, fmt.Errorf("%s is waiting: %s", s.Name, s.CarrierReason))
		}
	}
	return err
}
