package tx

// Traffic is what has been carried since the start.
type Traffic struct {
	Sent     Volume `json:"sent"`
	Received Volume `json:"received"`
}

// Volume counts messages, and their bytes after the IPoIB header.
type Volume struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}

// Count counts one message.
func (v *Volume) Count(bytes int) { v.Packets, v.Bytes = v.Packets+1, v.Bytes+uint64(bytes) }

// Add adds other to t.
func (t *Traffic) Add(other Traffic) {
	t.Sent = Volume{t.Sent.Packets + other.Sent.Packets, t.Sent.Bytes + other.Sent.Bytes}
	t.Received = Volume{t.Received.Packets + other.Received.Packets, t.Received.Bytes + other.Received.Bytes}
}
