// Package metrics serves a daemon's report to Prometheus, and its health to probes.
package metrics

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/ipoibd/ipoibd/internal/app/control"
)

const (
	// Connections past maxClients wait in the kernel's queue. None is kept after its answer.
	maxClients   = 32
	maxHeader    = 16 << 10
	readTimeout  = 3 * time.Second
	writeTimeout = 10 * time.Second
)

// Server answers GET /metrics, /livez and /readyz.
type Server struct {
	listener net.Listener
	http     *http.Server
}

// Listen opens HOST:PORT in the calling thread's network namespace.
func Listen(address string) (*Server, error) {
	l, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("serve metrics: %w", err)
	}
	s := &Server{netutil.LimitListener(l, maxClients), &http.Server{
		ReadTimeout: readTimeout, WriteTimeout: writeTimeout, MaxHeaderBytes: maxHeader,
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError), // clients must not fill the log
	}}
	s.http.SetKeepAlivesEnabled(false)
	return s, nil
}

// Serve answers until Close. ping is to return once each of the daemon's loops has had a turn.
func (s *Server) Serve(report func() (control.Report, error), ping func() error) {
	report = control.Pace(report)
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(report), buildInfo(),
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.Handle("GET /livez", probe(ping))
	mux.Handle("GET /readyz", probe(func() error { return readiness(report) }))
	mux.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	s.http.Handler = mux
	_ = s.http.Serve(s.listener) // it waits out a want of descriptors, and so ends only at Close
}

// Close ends Serve and every scrape. Further calls do nothing.
func (s *Server) Close() {
	_ = s.http.Close()
	_ = s.listener.Close() // Serve may not have begun
}
