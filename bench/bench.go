// Package bench is the command `ipoibd bench`. What it promises to keep is that
// command line and its JSON, so all else is internal.
package bench

// Command is the benchmarks, as a command for github.com/alecthomas/kong. It needs the variable "version".
type Command struct {
	RNR     rnrCommand     `cmd:"" name:"rnr" help:"Measure what receive buffers, RNR timers and retry counts do to traffic."`
	Compare compareCommand `cmd:"" help:"Measure ipoibd beside other tunnels, and under loss and load."`
}
