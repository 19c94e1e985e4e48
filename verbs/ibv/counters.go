package ibv

import "github.com/ipoibd/ipoibd/verbs"

// counter follows one of a port's hardware counters from when it was found.
type counter struct {
	file        dir // empty if the driver keeps no such count
	last, total uint64
}

// counters are the nearest that a card has to [verbs.Counters]. Verbs reports
// nothing of an RNR NAK or a timeout that a retry cured.
type counters struct {
	rnrSent, rnrReceived, retransmits counter
}

func findCounters(port dir) counters {
	find := func(names ...string) counter {
		for _, name := range names {
			file := port.sub("hw_counters", name)
			if n, ok := file.number(); ok {
				return counter{file: file, last: n}
			}
		}
		return counter{}
	}
	// The first name of each is mlx5's, and the second rxe's.
	return counters{
		rnrSent:     find("out_of_buffer", "send_rnr_err"),
		rnrReceived: find("rnr_nak_retry_err", "rcvd_rnr_err"),
		retransmits: find("local_ack_timeout_err", "completer_retry_err"),
	}
}

func (c *counter) read() *uint64 {
	if c.file == "" {
		return nil
	}
	n, ok := c.file.number()
	if !ok {
		return nil
	}
	if n < c.last { // reset, or wrapped at 32 bits
		c.last = 0
	}
	c.total += n - c.last
	c.last = n
	return new(c.total)
}

func (c *counters) read() verbs.Counters {
	return verbs.Counters{
		RNRNaksSent:     c.rnrSent.read(),
		RNRNaksReceived: c.rnrReceived.read(),
		Retransmits:     c.retransmits.read(),
		PortWide:        true,
	}
}
