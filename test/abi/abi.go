// Package abi lets a test hold Go's copies of C structures and constants to the
// headers that define them, by having the C compiler check each one.
package abi

import (
	"fmt"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/test/need"
)

// Header collects claims about one C header.
type Header struct {
	Name   string // as in #include
	claims strings.Builder
}

// Equal claims that a C expression has a value.
func (h *Header) Equal(expr string, value uint64) { h.claim("(%s) == %d", expr, value) }

func (h *Header) claim(format string, args ...any) {
	claim := fmt.Sprintf(format, args...)
	fmt.Fprintf(&h.claims, "_Static_assert(%s, %q);\n", claim, claim)
}

// Fields claims that each field of T has the offset and size of the member that
// its `c` tag names. Only blank fields may lack a tag.
func Fields[T any](h *Header, ctype string) {
	for field := range reflect.TypeFor[T]().Fields() {
		if field.Name != "_" {
			member := field.Tag.Get("c")
			h.claim("offsetof(%s, %s) == %d", ctype, member, field.Offset)
			h.claim("sizeof(((%s *)0)->%s) == %d", ctype, member, field.Type.Size())
		}
	}
}

// Struct claims what Fields does, and that the sizes of the two types are equal.
func Struct[T any](h *Header, ctype string) {
	Fields[T](h, ctype)
	h.claim("sizeof(%s) == %d", ctype, reflect.TypeFor[T]().Size())
}

// Room claims what Fields does, and that T can hold the C type, which grows
// from one release to the next.
func Room[T any](h *Header, ctype string) {
	Fields[T](h, ctype)
	h.claim("sizeof(%s) <= %d", ctype, reflect.TypeFor[T]().Size())
}

// Check fails the test for each claim that is false.
func (h *Header) Check(t *testing.T) {
	t.Helper()
	need.Tools(t, "cc")
	compile := func(body string) ([]byte, error) {
		cc := exec.Command("cc", "-fsyntax-only", "-x", "c", "-")
		cc.Stdin = strings.NewReader("#include <stddef.h>\n#include <" + h.Name + ">\n" + body)
		return cc.CombinedOutput()
	}
	if _, err := compile(""); err != nil {
		need.Missing(t, h.Name)
	}
	if out, err := compile(h.claims.String()); err != nil {
		t.Fatalf("%s disagrees:\n%s", h.Name, out)
	}
}
