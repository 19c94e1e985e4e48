package daemon

import (
	"fmt"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
	"github.com/ipoibd/ipoibd/verbs"
)

// checkSL returns why w's service level cannot be had where its device was found.
func (w *want) checkSL() error {
	sl := w.Interface.QoS.SL
	switch {
	case !sl.Given || w.at.LinkLayer == verbs.InfiniBand:
		return nil
	case sl.Value > verbs.MaxPriority:
		return fmt.Errorf("--sl %d is for InfiniBand, and on %s it is an Ethernet priority: use one from 0 to %d", sl.Value, w.Device, verbs.MaxPriority)
	case w.at.Provider == verbs.IBV && len(w.Peers) == 0: // no packet leaves by a socket
		return nil
	}
	if err := underlay.CheckPriority(sl.Value); err != nil {
		return fmt.Errorf("--sl %d: %w", sl.Value, err)
	}
	return nil
}
