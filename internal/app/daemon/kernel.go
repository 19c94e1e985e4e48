package daemon

import (
	"fmt"
	"log/slog"
	"strings"

	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/internal/sys/arpfilter"
	"github.com/ipoibd/ipoibd/internal/sys/kernelipoib"
	"github.com/ipoibd/ipoibd/internal/sys/namespace"
	"github.com/ipoibd/ipoibd/verbs"
)

// filterARP keeps the interface and the kernel's from answering for each other, if its port puts it on their fabric.
func (i *iface) filterARP(port verbs.Port) (err error) {
	if port.LinkLayer != verbs.InfiniBand {
		i.unfilterARP()
	} else if i.arpFilter == nil {
		i.arpFilter, err = arpfilter.Start(i.home, i.tap.HomeIndex, i.log)
	}
	return err
}

func (i *iface) unfilterARP() {
	if i.arpFilter != nil {
		i.arpFilter.Close()
		i.arpFilter = nil
	}
}

// kernelGroups returns what lists the groups of the kernel's interfaces on an InfiniBand port.
func kernelGroups(port verbs.Port, home *namespace.Namespace, log *slog.Logger) func() sa.KernelGroups {
	const lasting = 3 // listings in a row: one fails if it meets a change of the interfaces
	device, _, _ := strings.Cut(port.Name, ":")
	incomplete := 0
	return func() (k sa.KernelGroups) {
		var hidden int
		err := home.Do(func() (err error) {
			k.Groups, hidden, err = kernelipoib.Groups(device, port.GID)
			return err
		})
		if hidden > 0 {
			err = fmt.Errorf("%d IPoIB interfaces are in another network namespace, or have a GUID of their own", hidden)
		}
		k.Complete = err == nil
		incomplete++
		if k.Complete {
			incomplete = 0
		}
		if incomplete == lasting {
			log.Info("the port stays in multicast groups that the host has left, since the kernel may need them", "device", port.Name, "reason", err)
		}
		return k
	}
}
