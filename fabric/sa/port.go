package sa

import "github.com/ipoibd/ipoibd/verbs"

// Port is what the subnet manager has made of a port.
type Port struct {
	Active bool
	GID    verbs.GID
	LID    verbs.LID
	MTU    verbs.MTU
	SMLID  verbs.LID
	SMSL   uint8
	// PKeys is the port's table. Empty entries may be left in or out.
	PKeys []verbs.PKey
}

// PKey returns the table's key for the partition of want: the full member's if it has both.
func (p Port) PKey(want verbs.PKey) (key verbs.PKey, ok bool) {
	for _, k := range p.PKeys {
		if k.Admits(want.Full()) {
			key = max(key, k)
		}
	}
	return key, key != 0
}

// managed reports whether there is an SA to talk to.
func (p Port) managed() bool { return p.Active && isUnicast(p.LID) && isUnicast(p.SMLID) }

const firstMulticastLID = 0xc000

func isUnicast(lid verbs.LID) bool { return lid != 0 && lid < firstMulticastLID }

func isMulticast(lid verbs.LID) bool { return lid >= firstMulticastLID && lid != verbs.PermissiveLID }
