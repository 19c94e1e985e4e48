package daemon

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"

	"github.com/ipoibd/ipoibd/verbs"
)

// recordPath returns where an interface keeps its neighbours for its next run, or
// nothing on the embedded engine, whose address outlasts a restart.
func recordPath(port verbs.Port, pkey verbs.PKey) string {
	if port.Provider == verbs.Soft {
		return ""
	}
	dir := cmp.Or(os.Getenv("RUNTIME_DIRECTORY"), "/run/ipoibd")
	return filepath.Join(dir, fmt.Sprintf("neighbors-%x-%04x", port.GID[:], uint16(pkey.Full())))
}
