package ibv

import (
	"net/netip"
	"os"
	"testing"

	"github.com/ipoibd/ipoibd/internal/sys/underlay"
)

func TestCardTakesTheUDPPort(t *testing.T) {
	const plain, tagged = "203.0.113.1", "2001:db8:7::1"
	for _, test := range []struct {
		name, driver, version, netDevice, addr string
		cure                                   string // none if the engine can run
	}{
		{"ConnectX", "mlx5_core", v2, "ens1", plain, "use --device card0:1, or"},
		{"a VLAN above it", "mlx5_core", v2, "ens1.7", tagged, "use --device card0:1 --gid-index 3, or"},
		{"Broadcom", "bnxt_en", v2, "ens1", plain, "use --device card0:1, or"},
		{"RoCE turned off, which empties the table", "mlx5_core", "", "ens1", plain, ""},
		{"a ConnectX-3 with RoCEv1 alone", "mlx4_core", v1, "ens1", plain, ""},
		{"another interface", "mlx5_core", v2, "ens2", plain, ""},
		{"a container's interface of the same name", "mlx5_core", v2, "ens1", "192.0.2.1", ""},
		{"rxe or siw", "", v2, "ens1", plain, ""},
		{"paravirtual", "vmw_pvrdma", v2, "ens1", plain, ""},
	} {
		t.Run(test.name, func(t *testing.T) {
			h := host(t.TempDir())
			device, port := h.class("infiniband", "card0", "device"), h.class("infiniband", "card0", "ports", "1")
			write(t, port, "link_layer", "Ethernet", "state", "4: ACTIVE")
			if test.driver != "" {
				check(t, os.MkdirAll(string(device), 0o755))
				check(t, os.Symlink("../../../bus/pci/drivers/"+test.driver, string(device.sub("driver"))))
			}
			if test.version != "" {
				writeGID(t, port, 0, "fe80::1", test.version, "ens1")
				writeGID(t, port, 1, plain, v1, "ens1")
				writeGID(t, port, 2, plain, test.version, "ens1")
				writeGID(t, port, 3, tagged, test.version, "ens1.7")
			}
			err := h.checkUDPPort(underlay.Endpoint{Name: test.netDevice, Addr: netip.MustParseAddr(test.addr)})
			if test.cure == "" {
				check(t, err)
			} else {
				wantMessage(t, err, "card0 takes UDP port 4791", test.cure)
			}
		})
	}
}
