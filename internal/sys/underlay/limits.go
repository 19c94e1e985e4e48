package underlay

const (
	// WantedBuffer is what net.core.rmem_max and wmem_max must allow, for a
	// process without privilege to get all the socket memory that it asks for.
	WantedBuffer = unicastBuffer
	// FullBurst is the Burst of a UDP link that got it.
	FullBurst = 2 * unicastBuffer / bufferPerPayload
)
