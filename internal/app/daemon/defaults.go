package daemon

import "github.com/ipoibd/ipoibd/verbs"

// The default timer and counts. docs/reference/performance.md has the measurements behind them.
const (
	DefaultRNRTimer verbs.RNRTimer = 20 // 10.24 ms
	DefaultRNRRetry verbs.Retries  = 6
	DefaultRetry    verbs.Retries  = 6
)
