//go:build !amd64

package roce

// sum returns the CRC of the head, the headers that follow the BTH, and data.
func (c *ICRC) sum(extended, data []byte) uint32 { return c.sumPlainly(extended, data) }
