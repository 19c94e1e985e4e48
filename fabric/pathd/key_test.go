package pathd

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func keyFile(t *testing.T, text string, mode os.FileMode) string {
	name := filepath.Join(t.TempDir(), "key")
	if err := os.WriteFile(name, []byte(text), mode); err != nil {
		t.Fatal(err)
	}
	if err := os.Chmod(name, mode); err != nil {
		t.Fatal(err)
	}
	return name
}

func TestReadKey(t *testing.T) {
	for _, text := range []string{"0123456789abcdef", "123456789abcdef\n", " 0X0123456789ABCDEF\r\n", "\ufeff0x0123456789abcdef"} {
		if got, err := ReadKey(keyFile(t, text, 0o640)); err != nil || got != testKey {
			t.Errorf("%q: got %#x, %v", text, got.secret, err)
		}
	}
	for _, text := range []string{"", "0x0", "f0123456789abcdef", "0123456789abcdeg", "0123456789abcde\n2", "1" + strings.Repeat(" ", 1000) + "2"} {
		if _, err := ReadKey(keyFile(t, text, 0o600)); err == nil || !strings.Contains(err.Error(), "16 hex digits") || strings.Contains(err.Error(), "789abc") {
			t.Errorf("%.20q: got %v", text, err)
		}
	}
	for name, want := range map[string]string{
		keyFile(t, "1", 0o644): "chmod", t.TempDir(): "is a directory", filepath.Join(t.TempDir(), "absent"): "no such file",
	} {
		if _, err := ReadKey(name); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestKeyNeverPrints(t *testing.T) {
	for _, format := range []string{"%v", "%+v", "%#v", "%x", "%d"} {
		if got := fmt.Sprintf(format, ClientConfig{Key: testKey}); !strings.Contains(got, "(hidden)") {
			t.Errorf("%s gives %s", format, got)
		}
	}
}
