package pathd

import (
	"crypto/subtle"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
)

// Key is the service's SM_Key. The zero Key is none. It never prints.
type Key struct{ secret uint64 }

// Format implements [fmt.Formatter].
func (Key) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, "(hidden)") }

// opens compares all 64 bits, in a time that does not depend on them.
func (k Key) opens(offered uint64) bool {
	var a, b [8]byte
	binary.BigEndian.PutUint64(a[:], k.secret)
	binary.BigEndian.PutUint64(b[:], offered)
	return subtle.ConstantTimeCompare(a[:], b[:]) == 1
}

// ReadKey reads a file that holds a key in hex. It refuses one that is open to all users.
func ReadKey(name string) (Key, error) {
	f, err := os.Open(name)
	if err != nil {
		return Key{}, err
	}
	defer func() { _ = f.Close() }()
	info, err := f.Stat()
	if err != nil {
		return Key{}, err
	}
	if !info.IsDir() && info.Mode()&0o006 != 0 {
		return Key{}, fmt.Errorf("%s is open to every user, so its key is no secret: use chmod o-rw", name)
	}
	const longest = 256
	text, err := io.ReadAll(io.LimitReader(f, longest))
	if err != nil {
		return Key{}, err
	}
	digits := strings.ToLower(strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff")))
	secret, err := strconv.ParseUint(strings.TrimPrefix(digits, "0x"), 16, 64)
	if err != nil || secret == 0 || len(text) == longest { // err would quote the key
		return Key{}, fmt.Errorf("%s does not hold a key: it takes up to 16 hex digits, not all 0, as from `openssl rand -hex 8`", name)
	}
	return Key{secret}, nil
}
