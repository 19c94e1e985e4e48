//go:build !amd64

package packet

func sumBlocks(b []byte) (uint64, []byte) { return sumBlocksPlainly(b) }
