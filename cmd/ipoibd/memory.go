package main

import (
	"fmt"
	"os"

	"github.com/ipoibd/ipoibd/internal/base/budget"
	"github.com/ipoibd/ipoibd/internal/sys/memory"
)

// notFlusher is why the daemon is no I/O flusher, or nil. It is settled as the package is initialised, which is on the main thread.
var notFlusher = func() error {
	if len(os.Args) > 1 && os.Args[1] == "run" {
		memory.ShunHugePages()
		return memory.BecomeFlusher()
	}
	return nil
}()

// offPath are the large packages that neither carry a packet nor make a connection: those of benchmarks, flags and metrics.
var offPath = []string{
	"github.com/ipoibd/ipoibd/bench", "github.com/gopacket/", "gonum.org/", "codeberg.org/", "golang.org/x/image/", "image",
	"github.com/alecthomas/", "text/template", "html",
	"github.com/prometheus/client_golang/", "google.golang.org/", "net/http", "crypto/tls", "crypto/x509",
}

func describeMemory(m budget.Status) string {
	text := fmt.Sprintf("%s held, of a budget of %s set by %s", size(m.HeldBytes), size(m.BudgetBytes), m.Source)
	if m.Limiting {
		text += "; memory is what limits it"
	}
	return text
}

// claimMemory makes the process safe for storage to be written back through, as far as it can. It returns its budget, and what it lacks.
func claimMemory() (_ *budget.Budget, lacks []string, _ error) {
	memory.ShunOOMKiller()
	program, unlocked := memory.Lock(offPath...)
	b, err := memory.NewBudget(program)
	if err != nil {
		return nil, nil, fmt.Errorf("the memory that is available cannot be read: mount /proc: %w", err)
	}
	if unlocked == nil && 2*b.Total() < memory.ProgramSpare {
		unlocked = fmt.Errorf("its code may be evicted until there is %s to spare", size(memory.ProgramSpare))
	}
	for _, err := range []error{notFlusher, unlocked} {
		if err != nil {
			lacks = append(lacks, err.Error())
		}
	}
	return b, lacks, nil
}
