package ibv

// Find returns the port that Open takes for a name, and the entry of its GID
// table that is the default. It needs no library. If only the entry is lacking,
// it returns the port with the error.
func Find(name string) (PortInfo, GIDEntry, error) {
	p, err := thisHost.choosePort(name)
	if err != nil {
		return PortInfo{}, GIDEntry{}, err
	}
	p.GIDs = thisHost.port(p).gids()
	gid, err := chooseGID(p, nil, interfaceAddrs)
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
