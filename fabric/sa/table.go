package sa

import (
	"errors"
	"time"

	"github.com/ipoibd/ipoibd/fabric/internal/rmpp"
	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/internal/wire/samad"
)

// newTables returns what receives the answers to GetTable. The SA sends them by RMPP,
// and repeats even one of a single MAD until it is acknowledged.
func newTables() *rmpp.Endpoint[struct{}] {
	const largest = 64 << 10 // an SA may answer with a record for each member of a group
	return rmpp.New[struct{}](rmpp.Limits{Message: largest, Transfers: maxInFlight, Bytes: 4 * largest})
}

// receiveSegment takes a MAD of a table, which parses as m. Only the first record of a table is used.
func (c *Client) receiveSegment(now time.Time, m samad.Message, payload []byte) error {
	whole, err := c.tables.Receive(now, struct{}{}, payload)
	c.sendAcks()
	switch {
	case errors.Is(err, rmpp.ErrUnsegmented):
		return c.answered(now, m)
	case errors.Is(err, rmpp.ErrStray):
		return ErrStray
	case err != nil:
		return ErrMalformed
	case whole == nil:
		return nil
	}
	m, err = samad.Parse(whole[:min(len(whole), mad.Len)])
	if err != nil {
		return ErrMalformed
	}
	return c.answered(now, m)
}

func (c *Client) sendAcks() {
	for _, m, ok := c.tables.NextMAD(); ok; _, m, ok = c.tables.NextMAD() {
		c.sendMAD(m)
	}
}
