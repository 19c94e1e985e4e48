package tuntap

import (
	"errors"
	"testing"
)

func TestDefaultsYieldToWhatWasChosen(t *testing.T) {
	const chosen = "02:00:00:00:00:77"
	for _, tc := range []struct {
		name, prepare string
		mtu           int
		defaultMAC    bool
	}{
		{"untouched", "", 65520, true},
		{"MTU chosen", "link set tap0 mtu 9000", 9000, true},
		{"MAC chosen", "link set tap0 address " + chosen, 65520, false},
		{"in a bridge", "link set tap0 master br0", 1500, false},
	} {
		t.Run(tc.name, func(t *testing.T) {
			h, c := newHost(t), Config{Name: "tap0", DefaultMAC: hostMAC, DefaultMTU: 65520}
			ip(t, h, "link add br0 type bridge")
			ip(t, h, "tuntap add tap0 mode tap")
			if tc.prepare != "" {
				ip(t, h, tc.prepare)
			}
			// A start that fails does not count as one.
			must(t, h.Sysctl("ipv6/conf/tap0/disable_ipv6", "1"))
			refused(t, h, Config{Name: "tap0", Addrs: config().Addrs}, nil, "IPv6 is switched off")
			openWithSysfs := func() (link Link) {
				must(t, h.Do(func() error {
					if err := mountOver("/sys", "sysfs"); err != nil {
						return err
					}
					d, err := Open(c)
					if err != nil {
						return err
					}
					link, err = d.Watcher().Next()
					return errors.Join(err, d.Close())
				}))
				return link
			}
			if link := openWithSysfs(); link.MTU != tc.mtu || (link.MAC == hostMAC) != tc.defaultMAC {
				t.Errorf("got %+v", link)
			}
			ip(t, h, "link set tap0 nomaster mtu 1500 address "+chosen)
			if link := openWithSysfs(); link.MTU != 1500 || link.MAC.String() != chosen {
				t.Errorf("after a restart: %+v", link)
			}
		})
	}
}

func TestNoCarrierFromTheStart(t *testing.T) {
	h, c := newHost(t), config()
	c.NoCarrier = true
	d := open(t, h, c)
	wantAll(t, ip(t, h, "address show tap0 -tentative"), "NO-CARRIER", "2001:db8::1/64")
	must(t, d.SetCarrier(true))
	await(t, d.Watcher(), Link{Name: "tap0", MAC: hostMAC, MTU: c.MTU, Up: true, Carrier: true})
	echo(t, h, d, 100)
}
