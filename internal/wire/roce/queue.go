package roce

import "github.com/ipoibd/ipoibd/verbs"

// FirstRCQPN divides the embedded engine's QPNs: UD QPs, whose numbers must be repeatable, have those below.
const FirstRCQPN = 0x800000

// QueueOf returns which of an embedded engine's queues has a QP. RC QPs say so in their low bits.
func QueueOf(qpn verbs.QPN) int {
	if qpn < FirstRCQPN || qpn == verbs.MulticastQPN {
		return 0
	}
	return int(qpn % verbs.MaxQueues)
}
