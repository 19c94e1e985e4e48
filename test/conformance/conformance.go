// Package conformance tests a provider against the contract of package verbs.
// The same tests run on every provider, so that the code above them can assume
// no more than what is checked here.
package conformance

import (
	"strings"
	"testing"

	"github.com/ipoibd/ipoibd/verbs"
)

// Run runs the suite. Each test calls open for two fresh devices that can reach
// each other, and closes them when it ends. They may share a port, and so a GID.
func Run(t *testing.T, open func(t *testing.T) (a, b verbs.Device)) {
	for _, test := range []struct {
		name string
		run  func(t *testing.T, a, b *host)
	}{
		{"Port", testPort},
		{"Memory", testMemory},
		{"RC/Sizes", testSizes},
		{"RC/Order", testOrder},
		{"RC/PSNWrap", testPSNWrap},
		{"RC/SharedSRQ", testSharedSRQ},
		{"RC/Loopback", testLoopback},
		{"RC/FullQueues", testFullQueues},
		{"RC/InvalidParams", testInvalidParams},
		{"RC/SRQLimit", testSRQLimit},
		{"RC/RNRRecovery", testRNRRecovery},
		{"RC/RNRExhaustion", testRNRExhaustion},
		{"RC/RetryExhaustion", testRetryExhaustion},
		{"RC/TooLong", testMessageTooLong},
		{"RC/CloseUnconnected", testCloseUnconnected},
		{"RC/CloseSender", testCloseSender},
		{"RC/CloseReceiver", testCloseReceiver},
		{"RC/DestroySRQ", testDestroySRQ},
		{"UD/Close", testCloseDatagrams},
		{"UD/Unicast", testUnicast},
		{"UD/WrongQKey", testWrongQKey},
		{"UD/TooLong", testDatagramTooLong},
		{"UD/FullQueues", testDatagramQueues},
		{"UD/Multicast", testMulticast},
		{"Wait/Idle", testWaitIdle},
		{"Wait/Descriptors", testWaitDescriptors},
		{"Wait/Work", testWaitWork},
		{"Wait/Timers", testWaitTimers},
	} {
		t.Run(test.name, func(t *testing.T) {
			a, b := open(t)
			test.run(newHosts(t, closing(t, a), closing(t, b)))
		})
		if strings.HasPrefix(test.name, "UD/") || test.name == "Wait/Work" {
			continue
		}
		t.Run("FurtherQueues/"+test.name, func(t *testing.T) {
			a, b := open(t)
			openQueue(t, closing(t, a))
			test.run(newHosts(t, openQueue(t, a), openQueue(t, closing(t, b))))
		})
	}
}
