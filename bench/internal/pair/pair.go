// Package pair is the RNR harness between two real hosts, at the verbs level.
//
// The client sends and the server receives, on RC QPs that share one SRQ. A TCP
// connection carries the settings, the QPs' numbers and the receiver's figures.
// The SRQ is fixed, or is the daemon's own with its credits. An SRQ lasts as long as its device, so each trial opens the device afresh.
//
// All that opens a socket happens on the caller's goroutine, and so in its
// thread's network namespace.
package pair

import (
	"cmp"
	"strconv"
	"time"

	"github.com/ipoibd/ipoibd/bench/internal/record"
	"github.com/ipoibd/ipoibd/internal/app/provider"
)

const (
	defaultPort = 18515 // perftest's
	// defaultSilence is how long a host may say nothing before it counts as gone.
	defaultSilence = 10 * time.Second
)

// Config says where one end runs.
type Config struct {
	// Device is a network interface or a local address, for the embedded engine, or an RDMA port.
	Device   string
	GIDIndex *int
	// Port is the server's TCP port, or 0 for 18515.
	Port uint16

	silence time.Duration
}

func (c Config) port() string { return strconv.Itoa(int(cmp.Or(c.Port, defaultPort))) }

func (c Config) timeout() time.Duration { return cmp.Or(c.silence, defaultSilence) }

// describe tries the device, and returns what the other end must know of it.
func (c Config) describe() (hello, error) {
	device, err := provider.Open(provider.Config{Device: c.Device, GIDIndex: c.GIDIndex})
	if err != nil {
		return hello{}, err
	}
	port := device.Port()
	return hello{
		Machine: record.ThisMachine(port.Provider, port.Name, provider.Emulated(port)),
		Port:    port,
		Global:  c.GIDIndex != nil,
		Credits: true,
	}, device.Close()
}
