package credit

import (
	"encoding/binary"

	"github.com/ipoibd/ipoibd/internal/wire/packet"
	"github.com/ipoibd/ipoibd/verbs"
)

// A credit message is an IPoIB header and a count of 32 bits. From the receiver it is a grant, and from the sender a return.
const (
	header     = uint32(packet.Credits) << 16
	messageLen = 8

	// MessagesMemory is what [NewMessages] allocates.
	MessagesMemory = (Max + 1) * messageLen
)

// Parse returns the count of a credit message, and reports whether it is one.
func Parse(message []byte) (n int, ok bool) {
	if len(message) != messageLen || binary.BigEndian.Uint32(message) != header {
		return 0, false
	}
	return int(min(binary.BigEndian.Uint32(message[4:]), Max+1)), true
}

// Messages holds every credit message that there can be. So sending one takes no buffer, for which it might have to wait.
type Messages struct{ all verbs.Buffer }

// NewMessages makes them in memory that lasts as long as the queue. It is a set-up call.
func NewMessages(q verbs.Queue) (Messages, error) {
	region, err := q.Alloc(MessagesMemory)
	if err != nil {
		return Messages{}, err
	}
	m := Messages{region.Buffer()}
	for n := range Max + 1 {
		binary.BigEndian.PutUint64(m.Of(n).Data, uint64(header)<<32|uint64(n))
	}
	return m, nil
}

// Of returns the message with a count of up to Max.
func (m Messages) Of(n int) verbs.Buffer { return m.all.Slice(n*messageLen, (n+1)*messageLen) }
