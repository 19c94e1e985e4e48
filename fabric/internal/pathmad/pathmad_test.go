package pathmad

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
)

// golden is the layout in docs/internals/subnet.md, written out.
var golden, _ = hex.DecodeString(strings.ReplaceAll("01 4f 01 92 0700 0000 1112131415161718 0035 0000 a1a2a3a4"+
	"00 00 00 00 00000000 00000000"+"00 024942"+"0123456789abcdef 0008 0000 000000000000200c"+"ee", " ", ""))

func TestLayout(t *testing.T) {
	m := Message{samad.Message{
		Method: mad.MethodGetTable.Response(), Status: samad.Denied, TID: 0x1112131415161718, Attribute: samad.AttrPath,
		Header: samad.Header{SMKey: 0x0123456789abcdef, Stride: 64, Mask: 0x200c}, Data: []byte{0xee},
	}, 0xa1a2a3a4}
	if got := m.Bytes(); !bytes.Equal(got, golden) {
		t.Errorf("got  %x\nwant %x", got, golden)
	}
	for _, i := range []int{0, 1, 2, 37, 38, 39} {
		other := bytes.Clone(golden)
		other[i]++
		if _, err := Parse(other); err == nil {
			t.Errorf("byte %d is not checked", i)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(golden)
	f.Add(golden[:DataAt-1])
	f.Add(append(golden[:DataAt:DataAt], make([]byte, 2*samad.PathLen)...))
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := Parse(b)
		if err != nil {
			return
		}
		if again, err := Parse(m.Bytes()); err != nil || again.Header != m.Header || again.Token != m.Token || !bytes.Equal(again.Data, m.Data) {
			t.Errorf("%+v became %+v, %v", m, again, err)
		}
		if paths, err := Paths(m.Message); err == nil && len(paths)*m.Stride != len(m.Data) {
			t.Errorf("%d records in %d bytes", len(paths), len(m.Data))
		}
	})
}
