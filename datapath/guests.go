package datapath

import (
	"net/netip"

	"github.com/ipoibd/ipoibd/internal/packet"
)

// guests is the table of the stations behind an interface's TAP.
type guests struct{}

// GuestStatus is an IP address behind the interface, as on a bridge.
type GuestStatus struct {
	IP  netip.Addr `json:"ip"`
	MAC packet.MAC `json:"mac"`
}

func (*Interface) guestStatus() []GuestStatus { return []GuestStatus{} }
