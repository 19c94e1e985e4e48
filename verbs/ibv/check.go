package ibv

import "github.com/ipoibd/ipoibd/verbs"

// Find returns the port that Open takes for a name, and the entry of its GID
// table that is the default. It needs no library. If only the entry is lacking,
// it returns the port with the error.
func Find(name string) (PortInfo, GIDEntry, error) { return find(name, nil) }

// Locate returns the name and the GID that [verbs.Port] would have after Open.
func Locate(c Config) (string, verbs.GID, error) {
	p, entry, err := find(c.Device, c.GIDIndex)
	return p.Name(), entry.GID, err
}

func find(name string, gidIndex *int) (PortInfo, GIDEntry, error) {
	p, err := thisHost.choosePort(name)
	if err != nil {
		return PortInfo{}, GIDEntry{}, err
	}
	p.GIDs = thisHost.port(p).gids()
	gid, err := chooseGID(p, gidIndex, interfaceAddrs)
	return p, gid, err
}

// CheckMemory returns why this process may not lock what Open needs for a
// [Config].Memory on the largest of cards, with the cure, or nil.
func CheckMemory(memory int) error {
	if exemptFromMemlock() {
		return nil
	}
	return checkMemlock(memory + maxCompletions*entryBytes)
}

// CheckTotalMemory is CheckMemory for all the ports of a process, given the
// [Config].Memory of each. Some may be open already.
func CheckTotalMemory(ports []int) error {
	total := 0
	for _, memory := range ports {
		total += memory + maxCompletions*entryBytes
	}
	if exemptFromMemlock() {
		return nil
	}
	return checkMemlock(max(total-pinned(), 0))
}
