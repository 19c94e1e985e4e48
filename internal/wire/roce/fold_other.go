//go:build !amd64

package roce

// sum returns the CRC of the head and data.
func (c *ICRC) sum(data []byte) uint32 { return c.sumPlainly(data) }
