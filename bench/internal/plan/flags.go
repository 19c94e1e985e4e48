// Package plan turns the harness's flags into the cases of a sweep, and refuses one that cannot run.
package plan

// list is an axis as it was typed: values between commas, in one flag or in several.
type list []string

// Flags says what to sweep.
type Flags struct {
	Profile list `group:"Receiver" sep:"none" placeholder:"LIST" help:"credits, windows, clamp, kernel, infinite, smallest (kernel,infinite,windows,credits)."`

	SRQPolicy  list `group:"Receiver" sep:"none" placeholder:"LIST" help:"credits, windows, clamp or fixed, in place of a profile."`
	SRQSize    list `group:"Receiver" sep:"none" placeholder:"LIST" short:"r" aliases:"rx-depth" help:"Buffers: the fixed count, or the floor (256)."`
	SRQMemory  list `group:"Receiver" sep:"none" placeholder:"LIST" help:"Most memory for them (256MiB, or what --srq-size takes)."`
	RNRTimer   list `group:"Receiver" sep:"none" placeholder:"LIST" help:"Times, or codes; code 0 is 655ms (the profile's)."`
	RNRRetry   list `group:"Receiver" sep:"none" placeholder:"LIST" help:"0 to 6, or forever (the profile's)."`
	AckTimeout list `group:"Receiver" sep:"none" placeholder:"LIST" short:"u" aliases:"qp-timeout" help:"Times, or codes (what suits the device)."`
	Retry      list `group:"Receiver" sep:"none" placeholder:"LIST" help:"Resends after loss, 0 to 6 (6)."`
	Stall      list `group:"Receiver" sep:"none" placeholder:"LIST" help:"How long it stands still each time; 0 for never (50ms)."`
	StallGap   list `group:"Receiver" sep:"none" placeholder:"LIST" help:"How long it runs between stalls (400ms)."`

	Traffic    list `group:"Load" sep:"none" placeholder:"LIST" help:"bulk, small (200-byte writes), udp, request (and reply, beside bulk) or mixed, which is all of them at once (bulk)."`
	Senders    list `group:"Load" sep:"none" placeholder:"LIST" help:"Sending hosts, 1 to 32 (8)."`
	Flows      list `group:"Load" sep:"none" placeholder:"LIST" short:"q" aliases:"qp" help:"Connections of each sender; between two hosts, QPs (1)."`
	Congestion list `group:"Load" sep:"none" placeholder:"LIST" help:"TCP congestion control (cubic)."`
	MSS        list `group:"Load" sep:"none" placeholder:"LIST" help:"TCP segment size (65480). Giving one turns TCP offloads off, so that segments cross at that size."`
	Rate       list `group:"Load" sep:"none" placeholder:"LIST" help:"Rate of the receiver's link, like 500Mbit; or unlimited (the default)."`
	PathMTU    list `group:"Load" sep:"none" placeholder:"LIST" short:"m" help:"256 to 4096 (what the device carries)."`
	Duration   list `group:"Load" sep:"none" placeholder:"LIST" short:"D" help:"Length of a burst of load; a bare number is seconds (2s)."`
	Pause      list `group:"Load" sep:"none" placeholder:"LIST" help:"Time without load after each burst (0)."`
	Bursts     list `group:"Load" sep:"none" placeholder:"LIST" help:"Bursts in a run (1; with --pause, 2)."`
	Between    list `group:"Load" sep:"none" placeholder:"LIST" help:"What becomes of connections in a pause: close or open (close)."`

	Size    list `group:"Two hosts" sep:"none" placeholder:"LIST" short:"s" help:"Bytes in a message, up to 65536 (65524)."`
	TxDepth list `group:"Two hosts" sep:"none" placeholder:"LIST" short:"t" help:"Messages in flight on each QP (128)."`
	Iters   list `group:"Two hosts" sep:"none" placeholder:"LIST" short:"n" help:"Messages for each QP, in place of --duration."`

	Repeats list `sep:"none" placeholder:"N" help:"Runs of each case (3; in the default set, fewer)."`
}
