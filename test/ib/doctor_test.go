//go:build ib

package ib

import (
	"testing"

	"github.com/ipoibd/ipoibd/test/lab"
)

func TestDoctorAsksForThePath(t *testing.T) {
	s := newSubnet(t)
	a, b := s.a.daemon(""), s.b.daemon("")
	a.reach(b.ip4, small)
	peer := b.status().GID
	await(t, func() error {
		report, err := s.a.try("%s doctor hca0 --peer %v", lab.Binary, peer)
		if err != nil {
			return err
		}
		return contains(report, "the subnet administrator gives one to LID", "whether its daemon answers is not known")
	})
	for args, says := range map[string]string{
		"--peer fe80::1:2:3:4":                  "FAIL  Path:",
		"--pkey 0x8005 --peer " + peer.String(): "P_Key 0x8005 is not in the table",
		"--peer 192.0.2.1":                      "a host is named by its GID",
	} {
		report, err := s.a.try("%s doctor hca0 %s", lab.Binary, args)
		lab.Check(t, contains(report, says))
		if err == nil {
			t.Errorf("%s has passed", args)
		}
	}
	a.reach(b.ip4, large)
}
