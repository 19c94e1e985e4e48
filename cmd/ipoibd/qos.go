package main

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/ipoibd/ipoibd/datapath"
	"github.com/ipoibd/ipoibd/internal/app/arg"
	"github.com/ipoibd/ipoibd/verbs"
)

type (
	dscp         verbs.Optional
	trafficClass verbs.Optional
	serviceLevel verbs.Optional
)

// qosFlags is the class of an interface's packets.
type qosFlags struct {
	DSCP         dscp         `name:"dscp" placeholder:"N" help:"DSCP of every packet, 0 to 63, or a name such as af31."`
	TrafficClass trafficClass `aliases:"tclass" placeholder:"N" help:"The same as a whole byte, 0 to 255: four times the DSCP."`
	SL           serviceLevel `name:"sl" short:"S" placeholder:"N" help:"Service level: on Ethernet the priority, 0 to 7; on InfiniBand what to ask the subnet for, 0 to 15."`
}

func (f *qosFlags) validate() error {
	if own := verbs.DSCPOf(f.TrafficClass.Value); f.DSCP.Given && f.TrafficClass.Given && own != f.DSCP.Value {
		return fmt.Errorf("--traffic-class %d means DSCP %d, which disagrees with --dscp %d: give only one of them", f.TrafficClass.Value, own, f.DSCP.Value)
	}
	return nil
}

func (f *qosFlags) config() verbs.QoS {
	q := verbs.QoS{TrafficClass: verbs.Optional(f.TrafficClass), SL: verbs.Optional(f.SL)}
	if f.DSCP.Given && !f.TrafficClass.Given {
		q.TrafficClass = verbs.Optional{Value: verbs.TrafficClassOf(f.DSCP.Value, verbs.NotECT), Given: true}
	}
	return q
}

// upTo returns a reader of numbers from 0 to high, which may be in hex as tcpdump and ip print them.
func upTo[T dscp | trafficClass | serviceLevel](high int) func(string) (T, error) {
	return func(text string) (T, error) {
		digits, hex := strings.CutPrefix(strings.ToLower(text), "0x")
		if n, err := strconv.ParseUint(digits, 16, 32); hex && err == nil {
			text = strconv.FormatUint(n, 10)
		}
		n, err := arg.Between[uint8](0, high)(text)
		return T(verbs.Optional{Value: n, Given: true}), err
	}
}

// dscpNames are those of RFC 2474, 2597, 3246 and 8622.
var dscpNames = func() map[string]uint8 {
	names := map[string]uint8{"ef": 46, "le": 1}
	for class := range uint8(8) {
		names[fmt.Sprint("cs", class)] = class << 3
		for drop := uint8(1); drop <= 3 && 1 <= class && class <= 4; drop++ {
			names[fmt.Sprintf("af%d%d", class, drop)] = class<<3 | drop<<1
		}
	}
	return names
}()

func parseDSCP(text string) (dscp, error) {
	if n, named := dscpNames[strings.ToLower(text)]; named {
		return dscp{Value: n, Given: true}, nil
	}
	n, err := upTo[dscp](verbs.MaxDSCP)(text)
	if whole, notByte := upTo[trafficClass](0xff)(text); err != nil && notByte == nil {
		err = fmt.Errorf("%w, or --traffic-class %d if that is the whole byte", err, whole.Value)
	}
	return n, err
}

// describeQoS returns nothing for an interface that has no class and has met no mark.
func describeQoS(s datapath.Status) string {
	var parts []string
	if q := s.QoS; q.DSCP != nil && q.TrafficClass != nil {
		parts = append(parts, fmt.Sprintf("DSCP %d (traffic class %d)", *q.DSCP, *q.TrafficClass))
	}
	if sl := s.QoS.SL; sl != nil {
		parts = append(parts, fmt.Sprintf("SL %d", *sl))
	}
	if marks := s.Counters.CongestionMarks; marks != nil && *marks > 0 {
		parts = append(parts, fmt.Sprintf("%d congestion marks received", *marks))
	}
	return strings.Join(parts, ", ")
}
