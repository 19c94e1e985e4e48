package pathmtu

import (
	"bytes"
	"testing"

	"github.com/ipoibd/ipoibd/fabric/mad"
)

// FuzzParse requires that what is taken is written as it came, and is no MAD.
func FuzzParse(f *testing.F) {
	m := mad.New(mad.Header{Class: mad.ClassCM})
	for _, seed := range [][]byte{nil, {0x80}, {0x80, 5, 0, 0}, {0x81, 1}, {0x81, 6}, m[:]} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, payload []byte) {
		m, ok := parse(payload)
		if _, err := mad.Parse(payload); ok && (err == nil || m.mtu.Bytes() == 0 || !bytes.HasPrefix(payload, m.encode())) {
			t.Errorf("% x is taken for %+v", payload, m)
		}
	})
}
