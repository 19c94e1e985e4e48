package tuntap

import (
	"errors"

	"golang.org/x/sys/unix"
)

// CheckDriver returns why this process cannot reach the TAP driver, with the
// cure, or nil. It makes no device, and says nothing of the right to make one.
func CheckDriver() error {
	// The driver refuses a request that is for neither a TUN nor a TAP.
	fd, err := claim("", 0)
	switch {
	case err == nil:
		return unix.Close(fd)
	case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EPERM):
		return nil
	}
	return err
}
