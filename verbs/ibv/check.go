package ibv

import "github.com/ipoibd/ipoibd/verbs"

// Find returns the port that Open takes for a name, and the entry of its GID
// table that is the default. It needs no library. If only the entry is lacking,
// it returns the port with the error.
func Find(name string) (PortInfo, GIDEntry, error) { return find(name, nil) }

// Locate returns the port that Open would open, and the GID that it would have.
func Locate(c Config) (PortInfo, verbs.GID, error) {
	p, entry, err := find(c.Device, c.GIDIndex)
	return p, entry.GID, err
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
