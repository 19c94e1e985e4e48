package main

import (
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

func TestPathReadsGIDs(t *testing.T) {
	for _, text := range []string{
		"fe80::2:c903:b:6521", " FE80::2:C903:B:6521\r\n", "fe80:0000:0000:0000:0002:c903:000b:6521", "fe80::2:c903:b:6521%ib0",
		"80:00:00:48:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0b:65:21",
	} {
		if c, err := parse("path", text); err != nil || verbs.GID(c.Path.GID).String() != "fe80::2:c903:b:6521" {
			t.Errorf("%q: %v, %v", text, c.Path.GID, err)
		}
	}
	for text, want := range map[string]string{
		"0x0002c903000b6521":        "the port's GUID",
		"node7":                     "not a GID",
		"198.51.100.1":              "IPv4",
		"ff12:401b:ffff::ffff:ffff": "only to ports",
		"::":                        "only to ports",
	} {
		if _, err := parse("path", text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v", text, err)
		}
	}
}
