package daemon

import (
	"fmt"
	"os"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/srq"
)

// hostFlight returns the most that a TCP socket of the calling thread's network
// namespace has in flight unless it sets its own buffer, or 0 if that is unknown.
func hostFlight() int {
	text, err := os.ReadFile("/proc/sys/net/ipv4/tcp_wmem")
	if err != nil {
		return 0
	}
	var least, initial, most int
	if _, err := fmt.Sscan(string(text), &least, &initial, &most); err != nil {
		return 0
	}
	// Linux begins a segment while there is any room in the buffer, and then fills it.
	return min(max(initial, most), srq.MaxFlight) + datapath.MaxMTU
}
