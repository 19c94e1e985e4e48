package main

import (
	"fmt"
	"net"

	"github.com/alecthomas/kong"
	"github.com/posener/complete"
	"github.com/willabides/kongplete"

	"github.com/ipoibd/ipoibd/verbs/ibv"
)

// completeIfAsked answers a shell that has set COMP_LINE, and exits. Flags name their choices in a predictor tag.
func completeIfAsked(parser *kong.Kong) {
	kongplete.Complete(parser, kongplete.WithPredictors(map[string]complete.Predictor{
		"file":       complete.PredictFiles("*"),
		"device":     complete.PredictFunc(deviceNames),
		"mode":       complete.PredictSet("connected", "datagram"),
		"srq-policy": complete.PredictSet("credits", "windows", "clamp", "fixed"),
		"cm":         complete.PredictSet("auto", "qp1", "in-band"),
		"log-format": complete.PredictSet("text", "json"),
		"log-level":  complete.PredictSet("debug", "info", "warn", "error"),
	}))
}

func deviceNames(complete.Args) (names []string) {
	links, _ := net.Interfaces()
	for _, link := range links {
		names = append(names, link.Name)
	}
	for _, port := range ibv.Ports() {
		names = append(names, fmt.Sprintf("%s/%d", port.Device, port.Number)) // bash breaks words at a colon
	}
	return names
}
