package main

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/ipoibd/ipoibd/internal/app/daemon"
	"github.com/ipoibd/ipoibd/internal/app/metrics"
	"github.com/ipoibd/ipoibd/internal/base/budget"
)

// service is the running daemon, with what it owes to a service manager and to Prometheus.
type service struct {
	log      *logger
	group    *daemon.Group
	settings *settings
	budget   *budget.Budget
	metrics  map[listenAddress]*metrics.Server
}

// serve runs s until ctx ends, and calls hungUp for each of hangups.
func serve(ctx context.Context, s *settings, log *logger, hangups <-chan os.Signal, hungUp func(*service)) (err error) {
	waiting, giveUp := context.WithTimeout(ctx, s.daemon.Wait)
	defer giveUp()

	// The listeners come first, as an interface that is kept cannot be undone.
	v := &service{log: log, settings: s, metrics: map[listenAddress]*metrics.Server{}}
	defer v.closeMetricsBut(nil)
	var lacks []string
	v.budget, lacks, err = claimMemory()
	if err != nil {
		return err
	}
	opened, err := v.listen(s.daemon.Metrics)
	if err != nil {
		return err
	}
	v.group, err = daemon.StartGroup(v.configs(s), log.Logger)
	if err != nil {
		return s.locate(err)
	}
	if len(lacks) > 0 {
		log.Info("storage over this daemon can hang when memory is short", "reason", strings.Join(lacks, "; "))
	}
	v.serveMetrics(opened)

	running, stop := context.WithCancel(ctx)
	var helpers sync.WaitGroup
	helpers.Go(func() { v.feedWatchdog(running, v.group.Ping) })
	helpers.Go(func() {
		awaitInterfaces(waiting, s, v.group)
		for running.Err() == nil {
			v.notify(systemd.SdNotifyReady)
			select {
			case <-running.Done():
			case <-hangups:
				v.notify(systemd.SdNotifyReloading + "\n" + systemd.SdNotifyMonotonicUsec())
				hungUp(v)
			}
		}
		v.notify(systemd.SdNotifyStopping)
	})
	err = v.group.Run(ctx)
	stop()
	giveUp()
	helpers.Wait()
	return err
}

func (v *service) configs(s *settings) []daemon.Config {
	configs := s.configs()
	for i := range configs {
		configs[i].Budget = v.budget
	}
	return configs
}

// reload brings the daemon to the settings that load returns.
func (v *service) reload(load func() (*settings, error)) error {
	s, err := load()
	if err != nil {
		return err
	}
	opened, err := v.listen(s.daemon.Metrics)
	v.serveMetrics(opened)
	if err == nil {
		err = s.locate(v.group.Apply(v.configs(s)))
	}
	if err != nil {
		opened, lost := v.listen(v.settings.daemon.Metrics)
		v.serveMetrics(opened)
		return errors.Join(err, lost)
	}
	v.settings = s
	v.log.set(s.daemon.Log)
	return nil
}

// listen holds these addresses and no others, and returns the servers that are new.
// It closes first, since a new address may overlap an old one.
func (v *service) listen(addresses []listenAddress) (opened []*metrics.Server, err error) {
	v.closeMetricsBut(addresses)
	for _, address := range addresses {
		if v.metrics[address] != nil {
			continue
		}
		server, err := metrics.Listen(string(address))
		if err != nil {
			return opened, err
		}
		v.metrics[address], opened = server, append(opened, server)
	}
	return opened, nil
}

func (v *service) serveMetrics(servers []*metrics.Server) {
	for _, server := range servers {
		go server.Serve(v.group.Report, v.group.Ping)
	}
}

func (v *service) closeMetricsBut(kept []listenAddress) {
	for address, server := range v.metrics {
		if !slices.Contains(kept, address) {
			server.Close()
			delete(v.metrics, address)
		}
	}
}

// feedWatchdog tells the service manager that the daemon lives, for as long as ping passes.
func (v *service) feedWatchdog(ctx context.Context, ping func() error) {
	const feedsPerLimit = 4
	limit, _ := systemd.SdWatchdogEnabled(false) // 0 unless it was asked for
	for tick := time.Tick(limit / feedsPerLimit); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		if ping() == nil {
			v.notify(systemd.SdNotifyWatchdog)
		}
	}
}

func (v *service) notify(state string) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		v.log.Warn("the service manager cannot be reached", "reason", err)
	}
}
