package verbs

// Elastic is a [Queue] that keeps packets in memory of its own, and whose regions have no pages until they are used.
// A card is none: it has no such memory, and pins what it registers.
type Elastic interface {
	// MaxMemory is the most that it has use for, beside its regions.
	MaxMemory() int64
	// LimitMemory has it take no more than so many bytes from now on.
	LimitMemory(bytes int64)
	// KeepResident gives the start of a region its pages, for as long as the region lasts.
	KeepResident(Buffer)
}
