// Package control lets `ipoibd status` ask the daemons of a network namespace for their state.
//
// Each daemon listens on an abstract Unix socket. Those belong to a network
// namespace and vanish with their process, so daemons never collide and a crash
// leaves no file. A connection gets one JSON report; nothing is read from it, so
// nobody can change anything through it.
//
// Anyone can listen under such a name. trust.go says whom Query believes.
package control

import (
	"sync"
	"time"

	"github.com/ipoibd/ipoibd/datapath"
)

const (
	prefix  = "@ipoibd/"
	timeout = 3 * time.Second

	// After making a report, a daemon rests restFactor times as long as that took, up to maxRest.
	restFactor = 4
	maxRest    = time.Second
)

// Report is the output of `ipoibd status --json`.
type Report struct {
	Interfaces []datapath.Status `json:"interfaces"`
}

// answer is what a connection gets.
type answer struct {
	Report
	Busy bool `json:"busy,omitempty"`
}

// Pace returns f for any number of callers at any rate. Those that wait together
// share one result, which they must not change, and none gets one older than its call.
func Pace[T any](f func() (T, error)) func() (T, error) {
	var (
		turn          sync.Mutex
		began, rested time.Time
		result        T
		err           error
	)
	return func() (T, error) {
		asked := time.Now()
		turn.Lock()
		defer turn.Unlock()
		if !began.After(asked) {
			time.Sleep(time.Until(rested))
			began = time.Now()
			result, err = f()
			rested = time.Now().Add(min(restFactor*time.Since(began), maxRest))
		}
		return result, err
	}
}
