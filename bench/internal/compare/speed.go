package compare

import (
	"cmp"
	"context"
	"strconv"

	"github.com/ipoibd/ipoibd/bench/internal/record"
)

// smallPacket is the bytes of UDP payload in the measure of packets a second.
const smallPacket = 64

// iperf3 sends from the first host to the second.
func (t *trial) iperf3(ctx context.Context, flags ...string) (transfer, error) {
	line := words("iperf3 --json --interval 0 --time %.0f --client %v", t.load.Seconds(), t.addr(1))
	out, err := run(ctx, t.hosts[0], append(line, flags...)...)
	if out == "" {
		return transfer{}, err
	}
	return parseIperf3(out) // which finds the cause of a failure too
}

func (t *trial) iperf3TCP(ctx context.Context, flows int) (transfer, error) {
	return t.iperf3(ctx, "--congestion", t.Congestion, "--parallel", strconv.Itoa(flows))
}

func bulk(flows int) func(context.Context, *trial) (figures, error) {
	return func(ctx context.Context, t *trial) (figures, error) {
		var got transfer
		busy, err := cpuTime(func() (err error) {
			got, err = t.iperf3TCP(ctx, flows)
			return err
		})
		return figures{record.Goodput: got.bitsPerSecond(), record.CPUPerGB: busy / (got.Bytes / 1e9)}, err
	}
}

func smallPackets(ctx context.Context, t *trial) (figures, error) {
	got, err := t.iperf3(ctx, words("--udp --bitrate 0 --length %d --window %d", smallPacket, min(socketBuffer, t.socketLimit))...)
	return figures{record.PacketRate: got.Bytes / smallPacket / got.Seconds}, err
}

func (t *trial) pingPong() []string {
	return words("sockperf ping-pong --tcp --full-rtt --time %.0f --ip %v", t.load.Seconds(), t.addr(1))
}

func requests(ctx context.Context, t *trial) (figures, error) {
	out, err := run(ctx, t.hosts[0], t.pingPong()...)
	if err != nil {
		return nil, err
	}
	return parseSockperf(out)
}

// requestsBesideBulk starts the flow when sockperf has ended its pause. sockperf leaves out
// its first 0.4 s, so all the round trips that it counts are beside the flow.
func requestsBesideBulk(ctx context.Context, t *trial) (figures, error) {
	requester, err := startProcess(t.hosts[0], command(ctx, t.pingPong()...))
	if err != nil {
		return nil, err
	}
	var got transfer
	err = requester.awaitText(ctx, "Starting test")
	if err == nil {
		got, err = t.iperf3TCP(ctx, 1)
	}
	out, ended := requester.wait()
	if err := cmp.Or(err, ended); err != nil {
		return nil, err
	}
	found, err := parseSockperf(out)
	if err != nil {
		return nil, err
	}
	found[record.Goodput] = got.bitsPerSecond()
	return found, nil
}
