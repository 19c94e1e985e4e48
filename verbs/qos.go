package verbs

// ECN is the low two bits of an IP traffic class (RFC 3168). The rest is the DSCP.
type ECN uint8

// Its values.
const (
	NotECT ECN = iota
	ECT1
	ECT0
	CE // congestion experienced
)

const (
	ecnBits = 2

	// MaxDSCP is the largest DSCP.
	MaxDSCP = 0xff >> ecnBits
	// MaxSL is the largest service level on InfiniBand.
	MaxSL = 15
	// MaxPriority is the largest on Ethernet.
	MaxPriority = 7
)

// ECNOf returns the ECN field of a traffic class.
func ECNOf(trafficClass uint8) ECN { return ECN(trafficClass) & CE }

// DSCPOf returns the rest of it.
func DSCPOf(trafficClass uint8) uint8 { return trafficClass >> ecnBits }

// TrafficClassOf puts them together again.
func TrafficClassOf(dscp uint8, ecn ECN) uint8 { return dscp<<ecnBits | uint8(ecn) }

// Optional is a field of a path that may be left to the fabric, as its zero value does.
type Optional struct {
	Value uint8
	Given bool
}

// Or returns the value, or other if none is given.
func (o Optional) Or(other uint8) uint8 {
	if o.Given {
		return o.Value
	}
	return other
}

// QoS is the class that an operator wants for an interface's packets.
type QoS struct {
	TrafficClass, SL Optional
}

// On returns the part that a sender may put in a path by itself. On Ethernet the ECN field belongs to the
// transport, which has to answer the marks. On InfiniBand the SL has to come from the subnet
// administrator, since its routing may need certain SLs to stay free of deadlock.
func (q QoS) On(link LinkLayer) QoS {
	if link == InfiniBand {
		q.SL = Optional{}
	} else {
		q.TrafficClass.Value = TrafficClassOf(DSCPOf(q.TrafficClass.Value), NotECT)
	}
	return q
}

// Apply returns p with what q gives.
func (q QoS) Apply(p Path) Path {
	p.TrafficClass, p.SL = q.TrafficClass.Or(p.TrafficClass), q.SL.Or(p.SL)
	return p
}
