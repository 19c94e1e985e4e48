package pathquery

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/fabric/pathd"
	"github.com/ipoibd/ipoibd/fabric/sa"
	"github.com/ipoibd/ipoibd/fabric/umad"
	"github.com/ipoibd/ipoibd/internal/base/timer"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
	"github.com/ipoibd/ipoibd/verbs"
)

// maxTurn bounds how late a signal or a change of the port is noticed.
const maxTurn = 250 * time.Millisecond

// machine is a protocol machine that speaks MADs.
type machine interface {
	Receive(time.Time, verbs.Source, []byte) error
	Tick(time.Time)
	Deadline() time.Time
	NextMAD() (sa.Outgoing, bool)
}

func seed() rand.Source { return rand.NewPCG(rand.Uint64(), rand.Uint64()) }

// gsi is a share of QP 1 for the SA's class and the path service's.
type gsi struct {
	agent   *umad.Agent
	port    verbs.PortState
	dropped uint64 // MADs that no machine had a use for
}

// errSend is a MAD that the kernel did not take.
var errSend = errors.New("cannot send")

// openGSI takes the requests to receive in each class.
func openGSI(port umad.Port, fromSA, fromHosts []uint8) (*gsi, error) {
	agent, err := umad.Open(
		umad.Config{Device: port.Device, Port: port.Number, Class: uint8(mad.ClassSA), Version: samad.Version, Methods: fromSA, Timeout: sa.ResponseWindow},
		umad.Config{Class: uint8(pathd.Class), Version: pathd.ClassVersion, OUI: pathd.OUI, Methods: fromHosts, Timeout: sa.ResponseWindow},
	)
	if errors.Is(err, umad.ErrUnavailable) {
		err = fmt.Errorf("%w: it takes the module ib_umad, and usually root", err)
	}
	return &gsi{agent: agent, port: port.State}, err
}

func (q *gsi) close() { _ = q.agent.Close() }

func (q *gsi) flush(m machine) (failure error) {
	for out, ok := m.NextMAD(); ok; out, ok = m.NextMAD() {
		index := max(0, q.port.PKeyIndex(out.To.PKey))
		to := umad.Address{QPN: verbs.GSIQPN, QKey: verbs.GSIQKey, LID: out.To.DLID, SL: out.To.SL, PKeyIndex: uint16(index)}
		if err := q.agent.Send(out.MAD[:], to); err != nil {
			failure = fmt.Errorf("%w: %w", errSend, err)
		}
	}
	return failure
}

// turn sends what the machines have, and gives them the next MAD or timeout. The
// first takes the SA's class, and the last the service's.
func (q *gsi) turn(machines ...machine) (err error) {
	deadline := time.Now().Add(maxTurn)
	for _, m := range machines {
		err = errors.Join(err, q.flush(m))
		deadline = timer.Earliest(deadline, m.Deadline())
	}
	payload, from, recvErr := q.agent.RecvWithin(time.Until(deadline))
	if recvErr != nil {
		return recvErr
	}
	now := time.Now()
	if len(payload) > 1 {
		source, m := verbs.Source{LID: from.LID, QPN: from.QPN, SL: from.SL}, machines[0]
		if int(from.PKeyIndex) < len(q.port.PKeys) {
			source.PKey = q.port.PKeys[from.PKeyIndex]
		}
		if mad.Class(payload[1]) == pathd.Class {
			m = machines[len(machines)-1]
		}
		if m.Receive(now, source, payload) != nil {
			q.dropped++
		}
	}
	for _, m := range machines {
		m.Tick(now)
	}
	return err
}
