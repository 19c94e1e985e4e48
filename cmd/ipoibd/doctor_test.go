package main

import (
	"strings"
	"testing"
)

func TestDoctorRefuses(t *testing.T) {
	for args, says := range map[string]string{
		"--peer=":                        "has no address",
		"--peer 192.0.2.0/24":            "has no address",
		"--peer 192.0.2.256":             "has no address",
		"--peer 224.0.0.1":               "not one host",
		"--peer ::":                      "not one host",
		"--peer a,b":                     "one host at a time",
		"--peer a --peer b":              "one host at a time",
		"--pkey 0x8001":                  "name that with --peer",
		"--peer a --pkey 0":              "--pkey",
		"eth0 --config /etc/ipoibd.toml": "cannot go with --config",
	} {
		_, err := newParser(&commands{}).Parse(strings.Fields("doctor " + args))
		if err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s: got %v, want the words %q", args, err, says)
		}
	}
}

func TestDoctorTakesALinkAddress(t *testing.T) {
	var c commands
	_, err := newParser(&c).Parse([]string{"doctor", "--peer", "80:00:00:48:FE:80:00:00:00:00:00:00:00:02:C9:03:00:0B:65:21"})
	if err != nil || *c.Doctor.Peer != "fe80::2:c903:b:6521" {
		t.Errorf("got %v and %v", c.Doctor.Peer, err)
	}
}
